import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_curve

import fairray
from fairray.data.manifest import load_dataset
from fairray.errors import UserError
from fairray.tracking.client import import_mlflow
from tests.support import FROZEN, edited_manifest, predictions, train_briefly

RECIPE = ("train.epochs=0", "fairness.method=refit", "fairness.epsilon=1", "fairness.lambda=3")


@pytest.fixture(scope="module")
def runs(make_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("refits")
    return {
        method: fairray.train(make_job(*RECIPE, f"fairness.method={method}"), folder / method, local=True)
        for method in ("refit", "group_thresholds")
    }


def judged_rows(run, manifest):
    rows = predictions(run).query("split == 'test'")
    return rows, [manifest.parent / name for name in rows.image]


def test_the_model_serves_what_was_judged_from_images_alone(runs, manifest):
    run = runs["refit"]
    rows, files = judged_rows(run, manifest)
    served = fairray.predict(run.path, files)
    np.testing.assert_allclose(served.score, rows.score, atol=1e-4)
    assert (served.prediction == "yes").tolist() == (rows.score > run.summary().threshold).tolist()
    assert run.metrics()["test"].auc > 0.8 and np.abs(rows.score - rows.initial_score).mean() > 0.1
    with pytest.raises(UserError, match="no thresholds by group"):
        fairray.predict(run.path, files, group="rural")

    card = (run.model_folder / "README.md").read_text()
    assert "at strength 3 on clinic" in card and "no demographics" in card and "`head`" in card
    assert "The price of a smaller gap" in run.report_file.read_text()
    assert fairray.show_run(str(run.path))["refit/strength"] == 3


def test_thresholds_by_group_need_the_group_and_say_so(runs, manifest, command):
    run = runs["group_thresholds"]
    rows, files = judged_rows(run, manifest)
    assert "thresholds by clinic, and so needs" in command("predict", run.path, files[0], status=2)
    assert "has none for 'town'" in command("predict", run.path, files[0], "--group", "town", status=2)
    served = import_mlflow().pyfunc.load_model(str(run.model_folder))
    given = pd.DataFrame({"image": [file.read_bytes() for file in files], "group": rows.clinic.tolist()})
    np.testing.assert_allclose(served.predict(given).score, rows.score, atol=1e-4)

    card = (run.model_folder / "README.md").read_text()
    assert "needs each patient's clinic" in card and "no demographics" not in card
    stated = float(card.partition("without its shift")[2].partition("| rural |")[2].partition("|")[0])
    unshifted, rural = (fairray.predict(run.path, files, group=group) for group in ("(missing)", "rural"))
    assert (unshifted.score > stated).equals(rural.prediction == "yes")
    assert not np.allclose(unshifted.score, rural.score)


@pytest.mark.parametrize("method", ["refit", "group_thresholds"])
def test_evaluating_it_with_its_own_job_refits_nothing_and_keeps_the_head(runs, make_job, tmp_path, method):
    job = make_job(*RECIPE, "fairness.max_loss=0.01")
    again = fairray.evaluate(runs[method].path, job, tmp_path / "again")
    ours, theirs = (predictions(run).query("split == 'test'").score for run in (again, runs[method]))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert again.summary().refit is None and again.summary().threshold == runs[method].summary().threshold
    assert fairray.load_model(again.path).attribute == ("clinic" if method == "group_thresholds" else None)


@pytest.mark.parametrize("positive", ["yes", "no"])
def test_evaluate_keeps_the_head_and_its_decisions_under_other_prompts(runs, make_job, tmp_path, positive):
    job = make_job("data.prompts={no: a healthy scan., yes: a lesion}", f"data.positive={positive}")
    own, again = runs["refit"], fairray.evaluate(runs["refit"].path, job, tmp_path)
    before, after = (run.metrics()["test"] for run in (own, again))
    assert (after.auc, after.balanced_accuracy) == pytest.approx((before.auc, before.balanced_accuracy))
    assert after.sensitivity == (before.sensitivity if positive == "yes" else before.specificity)


def test_evaluate_refuses_other_classes_than_the_heads(runs, make_job, tmp_path):
    job = make_job("data.label=sex", "data.prompts={female: a woman, male: a man}", "data.positive=male")
    with pytest.raises(UserError, match=r"fitted for the classes \['no', 'yes'\]"):
        fairray.evaluate(runs["refit"].path, job, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_model_to_hand_over_has_the_folds_middle_strength_and_its_card_their_figures(make_job, tmp_path):
    job = make_job(*RECIPE, "fairness.lambda=0.3", "fairness.max_loss=0.05", "comparison.seeds=1")
    comparison = fairray.study(job, tmp_path, folds=3, local=True)
    kept = sorted(fairray.RunFolder(run).summary().refit.strength for run in tmp_path.glob("candidate/*"))
    final = fairray.RunFolder(tmp_path / "final/candidate")
    assert len(set(kept)) > 1 and final.summary().refit.strength == kept[1]
    card = (final.model_folder / "README.md").read_text()
    for group, metrics in comparison.candidate.groups.items():
        assert f"| {group} | {100 * metrics.auc:.1f} " in card
    assert f"is {100 * comparison.candidate.gap:.1f}" in card and "On the validation split" not in card


def test_validation_is_cross_fitted(runs, manifest):
    rows = predictions(runs["refit"]).query("split == 'validation'")
    served = fairray.predict(runs["refit"].path, [manifest.parent / name for name in rows.image])
    assert np.abs(served.score.to_numpy() - rows.score).mean() > 0.005


def test_the_test_rows_labels_and_groups_choose_nothing(make_job, manifest, tmp_path):
    settings = (*RECIPE, "fairness.max_loss=0.02")
    test = load_dataset(make_job()).rows_of("test")

    def spoil(rows):
        return rows.mask(rows.index.to_series().isin(test), rows.assign(disease="no", clinic="rural"), axis=0)

    spoilt = edited_manifest(manifest, tmp_path / "rows.csv", spoil)
    first, second = (
        train_briefly(make_job(*settings, *more), tmp_path / str(len(more))) for more in ([], [spoilt])
    )
    assert predictions(first).score.equals(predictions(second).score)
    assert not predictions(first).label.equals(predictions(second).label)
    assert first.summary().refit == second.summary().refit


def test_after_training_it_is_fitted_on_validation_alone_and_the_arms_train_alike(make_job, tmp_path):
    job = make_job(*RECIPE, *FROZEN, "train.epochs=1", "comparison.seeds=1")
    comparison = fairray.study(job, tmp_path, local=True)
    control, fair = (fairray.RunFolder(tmp_path / arm / "seed-0") for arm in ("control", "candidate"))
    assert fair.summary().refit.rows == fair.metrics()["validation"].count
    assert predictions(fair).similarity.equals(predictions(control).similarity)
    assert fair.summary().refit.path[0] == control.summary().refit.kept
    assert "chose its epoch and last layer" in comparison.model_rows
    assert "The price of a smaller gap" in (tmp_path / "report.html").read_text()


def test_a_folder_holds_one_refit(runs, make_job):
    for change in ("fairness.lambda=1", "fairness.method=training"):
        with pytest.raises(UserError, match="holds another job"):
            fairray.train(make_job(*RECIPE, change), runs["refit"].path, local=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ((*RECIPE, "fairness.score=pair"), "has no pair scores"),
        ((*RECIPE, "fairness.scope=shard"), "has no shards"),
        ((*RECIPE, "comparison.gap=recall_gap"), "leaves recall as it is"),
        ((*RECIPE, "data.label=null", "data.prompts={}"), "refit needs data.label"),
        (("fairness.max_loss=0.01",), "chooses the strength of a refit"),
    ],
)
def test_settings_that_a_method_would_ignore_are_refused(make_job, settings, message):
    with pytest.raises(UserError, match=message):
        make_job(*settings)


def test_a_refit_aims_at_the_gap_that_is_judged(make_job):
    job = make_job(*RECIPE)
    assert (job.fairness.score, job.fairness.given_label) == ("decision", True)
    assert not fairray.override_job(job, ["comparison.gap=dpd"]).fairness.given_label
    assert fairray.override_job(job, ["fairness.method=training"]).fairness.score == "decision"


@pytest.mark.parametrize("recipe", [(), RECIPE], ids=["training", "refit"])
def test_a_threshold_for_a_rate_is_fitted_without_test_rows_and_stays_with_the_model(
    make_job, manifest, tmp_path, recipe
):
    # After training, the refit's held-out rows too are those of validation alone.
    job = make_job(*recipe, *FROZEN, "train.epochs=1", "evaluation.threshold=sensitivity=0.9")
    run = fairray.train(job, tmp_path / "run", local=True)
    threshold, validation = run.summary().threshold, predictions(run).query("split == 'validation'")
    false_positives, true_positives, _ = roc_curve(validation.label == "yes", validation.score)
    reached = run.metrics()["validation"]
    assert reached.sensitivity >= 0.9
    assert reached.specificity == pytest.approx(1 - false_positives[true_positives >= 0.9].min())
    assert fairray.load_model(run.path).threshold == threshold
    assert "a sensitivity of at least 90%" in (run.model_folder / "README.md").read_text()
    test, _ = judged_rows(run, manifest)
    elsewhere = edited_manifest(
        manifest, tmp_path / "rows.csv", lambda rows: rows[rows.image.isin(test.image)]
    )
    there = fairray.evaluate(
        run.path, fairray.override_job(job, [elsewhere]), tmp_path / "there", all_rows=True
    )
    assert there.metrics()["test"].confusion == run.metrics()["test"].confusion
    assert there.summary().threshold == threshold
