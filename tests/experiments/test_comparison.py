import json

import pandas as pd
import pytest

from fairray.errors import UserError
from fairray.experiments.comparison import compare_runs
from fairray.storage.folder import RunFolder
from tests.evaluation.folders import write_arm
from tests.evaluation.simulation import Cohort, Method
from tests.experiments.test_search import UNCONVERGED_REFIT


@pytest.fixture
def write(tmp_path):
    cohort = Cohort(0, subjects=200)

    def write(name, seeds=(0,), overrides=(), **summary):
        return write_arm(tmp_path / name, cohort, Method(), seeds, overrides, **summary)

    return write


def test_runs_are_paired_by_seed_on_the_jobs_terms(write):
    terms = {"comparison.gap": "dpd", "comparison.margin": 0.05}
    control, candidate = write("a", [1, 2, 3], terms), write("b", [1, 2, 3], terms)
    result = compare_runs(control, candidate)
    assert result == compare_runs(control[::-1], candidate)
    assert (result.gap, result.margin, result.seeds, result.split) == (
        "dpd",
        0.05,
        [1, 2, 3],
        "test",
    )
    assert result.control.thresholds == [run.summary().threshold for run in control]
    assert "The job planned 5 seeds, and 3 are compared." in result.caveats
    json.dumps(result.to_dict(), allow_nan=False)


def test_an_unopened_test_split_points_to_validation_which_is_marked(write):
    arms = [write(name, overrides={"evaluation.test": False}) for name in "ab"]
    with pytest.raises(UserError, match="use the validation split"):
        compare_runs(*arms)
    result = compare_runs(*arms, split="validation")
    assert result.split == "validation" and result.reason.startswith("On the validation split, the")


def test_only_an_untouched_control_stands_against_several_seeds(write):
    candidate = write("b", [0, 1])
    assert compare_runs(write("untouched", overrides={"train.epochs": 0}), candidate).control.runs == 1
    with pytest.raises(UserError, match="same seeds"):
        compare_runs(write("trained"), candidate)


def test_unconverged_steps_and_simulated_data_are_reported(write):
    result = compare_runs(write("a"), write("b", unconverged_steps=3, simulated=True))
    assert result.simulated and result.candidate.unconverged_steps == 3
    assert any("did not converge in 3 of the candidate's" in caveat for caveat in result.caveats)


def test_a_head_that_did_not_converge_is_reported(write):
    result = compare_runs(write("a"), write("b", refit=UNCONVERGED_REFIT))
    assert any("did not converge in 1 of the candidate's 1 refits" in caveat for caveat in result.caveats)


@pytest.mark.parametrize(
    ("key", "value"), [("comparison.gap", "dpd"), ("comparison.margin", 0.1), ("evaluation.threshold", 0.5)]
)
def test_arms_judged_by_different_rules_are_refused(write, key, value):
    with pytest.raises(UserError, match=f"same {key}"):
        compare_runs(write("a"), write("b", overrides={key: value}))


@pytest.mark.parametrize(
    ("column", "message"), [("image", "rows"), ("subject", "rows"), ("label", "labels"), ("age", "groups")]
)
def test_runs_on_different_data_are_refused(write, column, message):
    control, candidate = write("a"), write("b")
    frame = pd.read_parquet(candidate[0].predictions_file)
    last = len(frame) - 1
    frame.loc[last, column] = next(value for value in frame[column] if value != frame.loc[last, column])
    frame.to_parquet(candidate[0].predictions_file)
    with pytest.raises(UserError, match=f"different {message} in the test split"):
        compare_runs(control, candidate)


def test_runs_that_do_not_make_two_arms_are_refused(write, tmp_path):
    control, other = write("a", [0, 1]), write("b", [0, 2])
    mixed = [other[0], *write("c", [1], {"fairness.lambda": 9})]
    for candidate, message in [
        (control, "given twice"),
        (other, "same seeds"),
        ([other[0], *write("d")], "each seed once"),
        (mixed, "differ in fairness.lambda"),
        (write("e", status="interrupted"), "not finished"),
        ([RunFolder(tmp_path / "nothing")], "not a run's folder"),
        ([], "no candidate run"),
    ]:
        with pytest.raises(UserError, match=message):
            compare_runs(control, candidate)
