"""What format 1 stored of refits, findings, folds, arms and a transformers model, opened by public names.

If one of these fails, write a migration; never a new sample.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import fairray
from fairray.storage.migrations import job_with_defaults_of
from fairray.tracking.client import import_mlflow
from tests.formats.samples import read, unpack, work_in
from tests.support import predictions

each_run = pytest.mark.parametrize("name", ["frozen", "trained", "thresholds", "findings"])


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return unpack("refits-1.tar.xz", tmp_path_factory.mktemp("refits"))


@pytest.fixture(autouse=True)
def sample(unpacked, monkeypatch):
    """It is shared, so a test changes only a copy, or a folder that no other test reads."""
    return work_in(unpacked, monkeypatch)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def judged_rows(name):
    """Only the test rows' scores are the exported model's. Thresholds by group take one group at a time."""
    return predictions(name).query("split == 'test' and site == 'b'").reset_index(drop=True)


def assert_same_scores(found, stored, tolerance):
    columns = stored.filter(regex="^score").columns
    assert len(columns)
    pd.testing.assert_frame_equal(found[columns], stored[columns], atol=tolerance, check_dtype=False)


@each_run
def test_the_summary_metrics_and_job_are_read(name):
    run, stored = fairray.RunFolder(Path(name)), read(f"{name}/run.json")
    summary = run.summary()
    assert summary.status == "finished"
    assert (summary.threshold, summary.fingerprint) == (stored["threshold"], stored["fingerprint"])
    assert summary.strengths == [
        of["strength"] for of in (stored.get("refits") or {"": stored["refit"]}).values()
    ]
    for split, audit in read(f"{name}/metrics.json").items():
        found = run.metrics()[split]
        assert (found.auc, found.count) == (audit["auc"], audit["count"])
        assert found.attributes["site"].eodds == audit["attributes"]["site"]["eodds"]
        assert list(found.findings or {}) == list(audit.get("findings", {}))
    assert run.job() == job_with_defaults_of(run.path, fairray.load_job(f"{name}.yaml"))


@each_run
def test_a_finished_run_is_recognised_and_left_untouched(name):
    before = contents(name)
    assert fairray.train(f"{name}.yaml", name, local=True).finished
    assert contents(name) == before


def test_a_key_that_was_stated_then_and_is_left_out_now_makes_another_job():
    with pytest.raises(fairray.UserError, match=r"holds another job: its fairness\.max_loss is 0\.01"):
        fairray.train(
            fairray.load_job("frozen.yaml", ["fairness={method: refit, lambda: 1, epsilon: 1}"]),
            "frozen",
            local=True,
        )


@each_run
def test_the_model_gives_its_stored_scores_directly_and_through_mlflow(name):
    stored, group = judged_rows(name), "b" if name == "thresholds" else None
    assert_same_scores(fairray.predict(name, stored.image, group=group), stored, 1e-4)
    rows = pd.DataFrame({"image": [Path(image).read_bytes() for image in stored.image]})
    served = import_mlflow().pyfunc.load_model("models:/sample/1" if name == "frozen" else f"{name}/model")
    assert_same_scores(served.predict(rows.assign(group=group) if group else rows), stored, 1e-4)


def test_the_model_is_evaluated_with_its_head_and_its_origin(tmp_path):
    evaluated = fairray.evaluate("trained", "trained.yaml", tmp_path)
    assert_same_scores(judged_rows(evaluated), judged_rows("trained"), 1e-4)
    assert evaluated.summary().origin.fairness["lambda"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trained", "findings", "study"])
def test_it_is_exported_for_a_paper(name, tmp_path):
    stored = (
        read("study/comparison.json")["candidate"]
        if name == "study"
        else read(f"{name}/metrics.json")["test"]
    )
    tables = fairray.export_report(name, tmp_path / "paper").rglob("*.csv")
    assert any(str(stored["auc"])[:10] in table.read_text() for table in tables)


def test_stored_runs_are_compared_and_reported(tmp_path):
    compared = fairray.compare("thresholds", "frozen", out=tmp_path)
    assert compared.control.auc == pytest.approx(read("thresholds/metrics.json")["test"]["auc"])
    assert compared.candidate.auc == pytest.approx(read("frozen/metrics.json")["test"]["auc"])
    assert compared.verdict in Path(compared.report).read_text().lower()


def test_a_half_finished_run_ends_as_it_would_have():
    assert fairray.show_run("interrupted")["status"] == "interrupted"
    resumed, finished = (
        fairray.train("trained.yaml", "interrupted", local=True),
        fairray.RunFolder(Path("trained")),
    )
    assert any(
        event.startswith(f"Resuming at step {finished.summary().steps // 2} ") for event in resumed.events()
    )
    found, stored = (
        [of.metrics["loss"] for of in run.history() if of.kind == "step"] for run in (resumed, finished)
    )
    np.testing.assert_allclose(found, stored, rtol=1e-3)
    ours, theirs = (load_file(next(run.checkpoint_folder.glob("epoch-*"))) for run in (resumed, finished))
    assert ours.keys() == theirs.keys()
    np.testing.assert_allclose(predictions(resumed).similarity, predictions(finished).similarity, atol=1e-4)
    # On 48 rows, rounding alone moves where a head's optimiser stops, and so a single score by 2e-3.
    assert (predictions(resumed).score - predictions(finished).score).abs().mean() < 1e-3
    assert resumed.summary().strengths == [1]
    assert fairray.show_run("interrupted")["status"] == "finished"


def assert_is_the_stored_comparison(comparison):
    stored = read("study/comparison.json")
    for found, own in (comparison, stored), (comparison.arms["balanced"], stored["arms"]["balanced"]):
        assert (found.verdict, found.folds) == (own["verdict"], 2)
        assert found.change.gap == pytest.approx(own["change"]["gap"])
        assert found.candidate.auc == pytest.approx(own["candidate"]["auc"], abs=1e-3)


def test_the_studys_comparison_is_read():
    comparison = fairray.RunFolder(Path("study")).comparison()
    assert_is_the_stored_comparison(comparison)
    assert comparison.reason == read("study/comparison.json")["reason"]


def test_the_study_goes_on_with_only_what_it_lacks():
    lost = Path(shutil.copytree("study", "again"), "candidate/seed-0-fold-1")
    shutil.rmtree(lost)
    # tracking.json only notes what MLflow has been sent, and a migrated summary is sent again.
    kept = {
        path: content
        for path, content in contents("again").items()
        if len(path.parts) > 2 and path.name != "tracking.json"
    }
    assert_is_the_stored_comparison(fairray.study("study.yaml", "again", local=True))
    assert_same_scores(predictions(lost), predictions("study/candidate/seed-0-fold-1"), 1e-3)
    assert {path: path.read_bytes() for path in kept} == kept


def test_the_records_are_read_and_take_another_model():
    assert {"frozen", "trained", "thresholds", "findings", "study"} <= set(fairray.list_runs().name)
    stored = read("findings/metrics.json")["test"]["findings"]["red"]["auc"]
    assert fairray.show_run("findings")["test/findings/red/auc"] == stored
    assert fairray.show_run("trained")["refit/strength"] == 1
    assert (
        fairray.show_run("study")["comparison/test/change/gap"]
        == read("study/comparison.json")["change"]["gap"]
    )
    assert fairray.register("findings", "sample") == "models:/sample/2"
