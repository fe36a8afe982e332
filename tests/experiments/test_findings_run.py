import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import fairray
from fairray.tracking.client import import_mlflow
from tests.report.pages import Page
from tests.support import FROZEN, edited_manifest, predictions, train_briefly, with_findings

RECIPE = ("train.epochs=0", "fairness.method=refit", "fairness.epsilon=1", "fairness.lambda=3")
FINDINGS = ["lesion", "<b>tint"]


@pytest.fixture(scope="module")
def make(make_job, manifest, tmp_path_factory):
    settings = with_findings(manifest, tmp_path_factory.mktemp("findings"))
    return lambda *overrides: make_job(*settings, *overrides)


@pytest.fixture(scope="module", params=["training", "refit"])
def run(request, make, tmp_path_factory):
    trained = ("train.label_loss=3", "fairness.lambda=0.1", "train.epochs=6", "evaluation.probe=true")
    job = make(*(RECIPE if request.param == "refit" else trained))
    return fairray.train(job, tmp_path_factory.mktemp("runs") / "run", local=True)


def test_each_finding_is_learnt_and_has_its_own_threshold_and_metrics(run):
    rows, found = predictions(run).query("split == 'test'"), run.metrics()["test"]
    assert len(set(run.summary().threshold.values())) == 2 and rows["label_lesion"].isna().any()
    for name in FINDINGS:
        known = rows.dropna(subset=f"label_{name}")
        labels, scores = known[f"label_{name}"] == "positive", known[f"score_{name}"]
        assert found.findings[name].auc == pytest.approx(roc_auc_score(labels, scores))
        assert found.findings[name].auc > 0.7
        decided = scores > run.summary().threshold[name]
        assert found.findings[name].balanced_accuracy == pytest.approx(
            balanced_accuracy_score(labels, decided)
        )
    again = fairray.audit(run.path, label="label", score="score", attributes=["sex"], resamples=0)
    assert again.attributes["sex"].eodds == found.attributes["sex"].eodds
    options = {"attributes": ["sex"], "resamples": 0}
    named = fairray.audit(run.path, label="label_{finding}", score="score_{finding}", **options)
    one = fairray.audit(run.path, label="label_lesion", score="score_lesion", **options)
    assert named.threshold == found.threshold and one.threshold == found.threshold["lesion"]


def test_predict_and_mlflow_serve_what_was_judged(run, manifest):
    rows = predictions(run).query("split == 'test'")
    files, columns = [manifest.parent / name for name in rows.image], [f"score_{name}" for name in FINDINGS]
    present = rows[columns].to_numpy() > [run.summary().threshold[name] for name in FINDINGS]
    by_mlflow = import_mlflow().pyfunc.load_model(str(run.model_folder))
    contents = pd.DataFrame({"image": [file.read_bytes() for file in files]})
    for served in (fairray.predict(run.path, files), by_mlflow.predict(contents)):
        np.testing.assert_allclose(served[columns], rows[columns], atol=1e-4)
        assert served.prediction.tolist() == ["|".join(np.array(FINDINGS)[row]) for row in present]


def test_the_records_show_every_finding(run):
    record, found, page = fairray.show_run(str(run.path)), run.metrics()["test"], Page(run.report_file)
    assert record["test/findings/lesion/sex/eodds"] == found.findings["lesion"].attributes["sex"].eodds
    assert record["test/threshold/lesion"] == run.summary().threshold["lesion"]
    assert "Each finding, on the test split" in page.text and "<b>tint" in page.text and "b" not in page.tags
    assert f"{100 * found.findings['lesion'].auc:.1f}" in page.text
    assert f"lesion {run.summary().threshold['lesion']}" in (run.model_folder / "README.md").read_text()


def test_at_another_site_the_model_keeps_its_thresholds(run, make, tmp_path):
    again = fairray.evaluate(run.path, make(), tmp_path / "again")
    assert again.summary().threshold == run.summary().threshold
    assert again.metrics()["test"].auc == pytest.approx(run.metrics()["test"].auc, abs=1e-3)


def test_the_penalty_is_given_each_findings_label(make, tmp_path):
    """The tint is the clinic: its scores differ by clinic, but given its label no groups are left."""
    settings = (*FROZEN, "train.epochs=1", "fairness.attributes=clinic", "data.findings={tint: tint}")
    given, plain = (
        train_briefly(make(*settings, *more), tmp_path / str(len(more))).history()[0].metrics["penalty"]
        for more in ((), ("fairness.given_label=false",))
    )
    assert plain > 0.01 and given == pytest.approx(0, abs=1e-6)


def test_a_study_with_folds_judges_the_stated_finding_and_shows_all(make, tmp_path, command):
    job = make(
        *RECIPE, "fairness.method=group_thresholds", "comparison={findings: lesion, folds: 2, seeds: 1}"
    )
    found = fairray.study(job, tmp_path / "study", local=True)
    assert found.judged == ["lesion"] and list(found.findings) == FINDINGS and found.count == 400
    assert found.change.gap == found.findings["lesion"].change.gap and 'finding "lesion"' in found.reason
    page = Page(tmp_path / "study/report.html")
    assert "Each finding" in page.text and "b" not in page.tags


def test_a_finding_gets_the_same_refit_whether_or_not_its_whole_trade_off_is_drawn(make, tmp_path):
    settings = (
        *RECIPE,
        "fairness.attributes=clinic",
        "fairness.max_loss=0",
        "data.findings={lesion: , tint: }",
    )
    whole, short = (
        train_briefly(make(*settings, f"comparison.findings={name}"), tmp_path / name)
        .summary()
        .refits["lesion"]
        for name in ("lesion", "tint")
    )
    assert len(short.path) < len(whole.path) == 11 and short.kept == whole.kept


def test_no_decision_reads_a_test_rows_text(make_job, manifest, tmp_path):
    job = (*FROZEN, "train.epochs=1", f"data.images={manifest.parent}")
    first = predictions(train_briefly(make_job(*job), tmp_path / "first"))
    held_out = set(first.image)

    def telling(rows):
        return rows.assign(note=rows.note.mask(rows.image.isin(held_out), "the answer is " + rows.disease))

    edited = edited_manifest(manifest, tmp_path / "rows.csv", telling)
    second = predictions(train_briefly(make_job(*job, edited), tmp_path / "second"))
    np.testing.assert_allclose(second.score, first.score, atol=1e-6)
    assert not np.allclose(second.similarity, first.similarity)
