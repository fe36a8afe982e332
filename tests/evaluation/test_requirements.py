import numpy as np
import pytest
from scipy.stats import norm

from fairray.data.groups import Groups
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.requirements import holding_requirements
from fairray.evaluation.rules import Threshold
from fairray.evaluation.tasks import task_for
from tests.evaluation.pairs import MENDED, compared, pair, unchanged
from tests.support import FROZEN, predictions, train_briefly

CENTRES = np.array([0.6, 1.0, 1.6])


def held_out(seed, subjects=1500, rows_each=1):
    """Three clinics, whose cases score about their `CENTRES`. A subject's rows nearly agree."""
    random, subject = np.random.default_rng(seed), np.repeat(np.arange(subjects), rows_each)
    clinic, sex, ill = (random.integers(count, size=subjects)[subject] for count in (3, 2, 2))
    noise = 0.95 * random.normal(size=subjects)[subject] + (1 - 0.95**2) ** 0.5 * random.normal(
        size=len(subject)
    )
    return Predictions(
        subjects=subject,
        attributes={"clinic": Groups(clinic, list("abc")), "sex": Groups(sex, list("fm"))},
        labels=ill,
        scores=noise + np.where(ill, CENTRES[clinic], -CENTRES[clinic]),
        task=task_for(["no", "yes"]),
    )


@pytest.mark.parametrize("rows_each", [1, 4])
@pytest.mark.parametrize("rate", ["sensitivity", "specificity"])
def test_a_least_rate_holds_for_new_patients_in_95_of_100_studies_without_much_to_spare(
    make_job, rate, rows_each
):
    job, sign = make_job(f"requirements.{rate}=0.9"), 1 if rate == "sensitivity" else -1
    rules = (
        holding_requirements(job, Threshold(0), held_out(seed, rows_each=rows_each)) for seed in range(100)
    )
    lowest = np.array([norm.sf(sign * rule.threshold - CENTRES).min() for rule in rules])
    assert (lowest >= 0.9).sum() >= 95 and np.median(lowest) < 0.95


def test_a_threshold_that_is_stated_or_holds_already_stays(make_job):
    stated = make_job("requirements.sensitivity=0.9", "evaluation.threshold=0.5")
    assert holding_requirements(stated, Threshold(0.5), held_out(0)).threshold == 0.5
    assert (
        holding_requirements(make_job("requirements.sensitivity=0.5"), Threshold(0), held_out(0)).threshold
        == 0
    )


@pytest.mark.parametrize("method", ["training", "refit", "group_thresholds"])
def test_a_run_fits_its_threshold_to_the_requirement_and_reports_on_it(make_job, tmp_path, method):
    settings = *FROZEN, "train.epochs=0", f"fairness.method={method}", "requirements.sensitivity=0.7"
    run = train_briefly(make_job(*settings, "requirements.confidence=0.8"), tmp_path)
    cases = predictions(run).query("split == 'validation' and label == 'yes'")
    assert (cases.score > run.summary().threshold).groupby(cases.sex).mean().min() > 0.75


def test_each_requirement_is_met_missed_or_not_shown():
    def status(**requirements):
        (found,) = compared(pair(0, MENDED), requirements=requirements).requirements
        return found.control, found.status, found.groups

    assert status(sensitivity=0.8) == ("missed", "met", [])
    assert status(sensitivity=0.9) == ("missed", "missed", ["group: A", "group: B"])
    assert status(specificity=0.79)[1:] == ("not shown", ["group: A"])
    assert status(gap=0.1) == ("missed", "met", [])


def test_a_few_cases_that_are_all_found_do_not_show_a_least_rate():
    tables = pair(0, {"A": unchanged(4000, 0.99, 0.8), "B": unchanged(30, 0.9999, 0.8)})
    (found,) = compared(tables, requirements={"sensitivity": 0.9}).requirements
    assert (found.status, found.groups) == ("not shown", ["group: B"])


def test_a_control_within_the_tolerance_is_fair_enough_already():
    tables = pair(0, {"A": unchanged(5000, 0.85, 0.8), "B": unchanged(5000, 0.84, 0.8)})
    assert compared(tables).verdict == "inconclusive"
    assert compared(tables, requirements={"gap": 0.08}).verdict == "fair enough already"
    assert compared(tables, requirements={"gap": 0.08, "sensitivity": 0.9}).verdict == "inconclusive"
