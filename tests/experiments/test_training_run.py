import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import open_clip
import pandas as pd
import pytest
import torch
from fairlearn.metrics import demographic_parity_difference, equalized_odds_difference
from PIL import Image
from sklearn.metrics import roc_auc_score

import fairray
from fairray import RunError, RunFolder, UserError
from fairray.experiments.executor import Executor
from fairray.storage.checkpoints import CheckpointStore
from fairray.training.objective import Objective
from tests.support import FROZEN, edited_manifest, predictions, train_briefly
from tests.training.preparation import without_speed

LEARNS = ("train.label_loss=3", "train.epochs=10")


@pytest.fixture(scope="module")
def finished(make_job, tmp_path_factory):
    return fairray.train(
        make_job(*LEARNS, "evaluation.probe=true"), tmp_path_factory.mktemp("run"), local=True
    )


def steps(folder):
    return [record for record in folder.history() if record.kind == "step"]


def test_the_folder_holds_the_contracts_files_and_every_held_out_row(finished):
    names = {"job.yaml", "predictions.parquet", "metrics.json", "model", "checkpoints", "report.html"}
    assert names <= {path.name for path in finished.path.iterdir()}
    rows = predictions(finished)
    assert {"image", "subject", "split", "label", "score", "clinic", "sex"} <= set(rows)
    assert rows.split.value_counts().to_dict() == {"validation": 80, "test": 80}


def test_metrics_are_scikit_learns_and_fairlearns_on_the_predictions(finished):
    rows, metrics = predictions(finished).query("split == 'test'"), finished.metrics()["test"]
    truth, selected = rows.label == "yes", rows.score > finished.summary().threshold
    assert metrics.auc == pytest.approx(roc_auc_score(truth, rows.score), abs=1e-9) and metrics.auc > 0.85
    assert metrics.probe.auc == pytest.approx(roc_auc_score(truth, rows.probe_score), abs=1e-9)
    for key, reference in (("eodds", equalized_odds_difference), ("dpd", demographic_parity_difference)):
        expected = reference(truth, selected, sensitive_features=rows.clinic)
        assert metrics.metric(key, "clinic") == pytest.approx(expected, abs=1e-9)


def test_plain_open_clip_gives_the_scores_from_the_exported_model(finished, manifest):
    name, rows = f"local-dir:{finished.model_folder}", predictions(finished)
    model, transform = open_clip.create_model_from_pretrained(name)
    pixels = torch.stack([transform(Image.open(manifest.parent / image)) for image in rows.image])
    with torch.no_grad():
        logits, _ = model.eval().get_logits(
            pixels, open_clip.get_tokenizer(name)(["a healthy scan", "a scan with a lesion"])
        )
    np.testing.assert_allclose(logits.softmax(dim=1)[:, 1], rows.score, atol=1e-5)


def test_the_epoch_with_the_best_validation_auc_is_kept(finished):
    aucs = [record.validation.auc for record in finished.history() if record.kind == "epoch"]
    assert finished.metrics()["validation"].auc == max(aucs) == aucs[finished.summary().selected_epoch - 1]


def test_the_learning_rate_warms_up_and_follows_a_cosine(finished):
    rates = np.array([record.metrics["learning_rate"] for record in steps(finished)]) / 2e-3
    np.testing.assert_allclose(rates, [0.25, 0.5, 0.75, 1, *(1 + np.cos(np.pi * np.arange(36) / 36)) / 2])


def test_shuffled_test_labels_change_no_choice(finished, make_job, manifest, tmp_path):
    test_rows = predictions(finished).query("split == 'test'").row

    def shuffle(rows):
        rows.loc[test_rows, "disease"] = np.random.default_rng(0).permutation(rows.disease[test_rows])
        return rows

    shuffled = train_briefly(
        make_job(*LEARNS, edited_manifest(manifest, tmp_path / "rows.csv", shuffle)), tmp_path / "run"
    )
    for key in ("selected_epoch", "threshold"):
        assert getattr(shuffled.summary(), key) == getattr(finished.summary(), key)
    assert shuffled.metrics()["test"].auc < 0.7


def test_evaluate_gives_the_runs_scores_and_refuses_images_that_it_trained_on(finished, make_job, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Executor, "on_group", lambda *_: pytest.fail("it trained"))
        again = fairray.evaluate(finished.path, make_job(), tmp_path / "again")
    np.testing.assert_allclose(predictions(again).score, predictions(finished).score, atol=1e-6)
    assert again.summary().threshold == finished.summary().threshold
    with pytest.raises(UserError, match=r"trained or selected on \d+ of this job's test images"):
        fairray.evaluate(finished.path, make_job("data.split_seed=1"), tmp_path / "leaky")


def test_only_the_run_can_tell_which_images_shaped_its_model(finished, make_job, tmp_path):
    seen = np.load(finished.path / "seen_images.npy")
    assert len(seen) == 2 * 320 and (finished.path / "seen_images.npy").stat().st_mode & 0o077 == 0
    assert not any(seen[0].tobytes() in file.read_bytes() for file in finished.model_folder.iterdir())
    assert not list(finished.model_folder.glob("*.npy"))
    handed_over = shutil.copytree(finished.model_folder, tmp_path / "model")
    (warning,) = (
        of
        for of in fairray.evaluate(handed_over, make_job(), tmp_path / "run").summary().warnings
        if "unknown" in of
    )
    assert "only its run's folder can tell" in warning


def test_evaluate_scores_every_row_of_another_site_at_the_models_threshold(finished, make_job, tmp_path):
    from fairray.data.demo import write_simulated_data

    other = write_simulated_data(tmp_path / "site", patients=30, seed=9)
    job = make_job(f"data.manifest={other}", f"data.images={other.parent}")
    metrics = fairray.evaluate(finished.model_folder, job, tmp_path / "run", all_rows=True).metrics()
    assert list(metrics) == ["test"]
    assert (metrics["test"].count, metrics["test"].threshold) == (60, finished.summary().threshold)


def test_a_finished_folder_is_left_as_it_is_and_refuses_anything_else(finished, make_job, manifest, tmp_path):
    job, before = finished.job(), finished.summary()
    assert fairray.train(job, finished.path, local=True).summary() == before
    with pytest.raises(UserError, match=r"holds another job: its fairness\.lambda is 1\.0, not 2\.0"):
        fairray.train(fairray.override_job(job, ["fairness.lambda=2"]), finished.path, local=True)
    fewer = edited_manifest(manifest, tmp_path / "rows.csv", lambda rows: rows[:-2])
    with pytest.raises(UserError, match="on other data"):
        fairray.train(fairray.override_job(job, [fewer]), finished.path, local=True)
    with pytest.raises(UserError, match="not a fairray folder"):
        fairray.train(job, tmp_path, local=True)
    assert finished.summary() == before


def test_a_second_command_on_a_folder_is_refused(make_job, tmp_path):
    with RunFolder(tmp_path).lock(), pytest.raises(UserError, match="another command"):
        train_briefly(make_job(), tmp_path)


def break_at(monkeypatch, step, fault):
    forward = Objective.forward

    def faulty(self, batch):
        loss = forward(self, batch)
        return fault(loss) if batch.step + 1 == step else loss

    monkeypatch.setattr(Objective, "forward", faulty)


@pytest.mark.parametrize(("truncated", "resumes_at"), [(False, 6), (True, 5)])
def test_a_run_resumes_mid_epoch_to_the_uninterrupted_result(make_job, tmp_path, truncated, resumes_at):
    job = make_job(
        "checkpoints.steps=1", "model.dropout=0.1", "train.group_dro=0.1", "evaluation.select=last"
    )
    whole, cut = train_briefly(job, tmp_path / "whole"), RunFolder(tmp_path / "cut")

    def interrupt(loss):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        break_at(patch, 7, interrupt)
        train_briefly(job, cut.path)
    assert cut.summary().status == "interrupted"
    if truncated:
        newest = max(cut.checkpoint_folder.glob("step-*"))
        newest.write_bytes(newest.read_bytes()[:-100])
    listener, said = fairray.Listener(), []
    listener.say = said.append
    train_briefly(job, cut.path, listener)
    assert f"Resuming at step {resumes_at} of 12, on 1 worker." in said
    pd.testing.assert_frame_equal(predictions(cut), predictions(whole), check_exact=True)
    resumed, uninterrupted = ([without_speed(of.metrics) for of in steps(run)] for run in (cut, whole))
    assert resumed == uninterrupted


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_with_a_checkpoint_of_the_step_that_it_was_in(
    make_job, tmp_path, monkeypatch, number
):
    def signalled_in_step_six(loss):
        signal.raise_signal(number)
        return loss

    def slow_until_stopped(self, batch, forward=Objective.forward):
        time.sleep(10 * (batch.step == 6))
        return forward(self, batch)

    monkeypatch.setattr("fairray.training.worker.ASKING_SECONDS", 0)
    monkeypatch.setattr(Objective, "forward", slow_until_stopped)
    break_at(monkeypatch, 6, signalled_in_step_six)
    before = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train_briefly(make_job(*FROZEN), tmp_path)
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
    assert CheckpointStore(tmp_path / "checkpoints").latest().step == 6
    assert RunFolder(tmp_path).summary().status == "interrupted"


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(make_job, tmp_path, monkeypatch):
    from dataclasses import replace

    from safetensors.torch import load_file

    break_at(monkeypatch, 7, lambda loss: replace(loss, total=loss.total * torch.nan))
    with pytest.raises(RunError, match=r"not finite\. The checkpoint of step 4 is kept"):
        train_briefly(make_job(), tmp_path)
    folder = RunFolder(tmp_path)
    assert (
        folder.summary().status == "failed" and CheckpointStore(folder.checkpoint_folder).latest().step == 4
    )
    assert all(
        tensor.isfinite().all()
        for path in folder.checkpoint_folder.iterdir()
        for tensor in load_file(path).values()
    )


def test_a_run_that_really_diverges_fails(make_job, tmp_path):
    with pytest.raises(RunError, match="not finite"):
        train_briefly(make_job("train.learning_rate=1e30"), tmp_path)


def test_the_temperature_is_clamped(make_job, tmp_path):
    job = make_job(*FROZEN, "train.learning_rate=5", "train.weight_decay=0")
    temperatures = [record.metrics["temperature"] for record in steps(train_briefly(job, tmp_path))]
    assert min(temperatures) >= 0.01 - 1e-8 and max(temperatures) == 1


def test_the_test_split_stays_shut_until_the_job_opens_it(make_job, tmp_path):
    shut = train_briefly(make_job(*FROZEN, "evaluation.test=false"), tmp_path)
    assert list(shut.metrics()) == ["validation"] == predictions(shut).split.unique().tolist()
    history, validation = shut.history(), shut.metrics()["validation"]
    opened = train_briefly(make_job(*FROZEN), tmp_path)
    assert (opened.history(), opened.metrics()["validation"]) == (
        history,
        validation,
    ) and "test" in opened.metrics()


def test_frozen_towers_are_encoded_once_and_again_when_an_image_changes(
    make_job, manifest, tmp_path, monkeypatch
):
    monkeypatch.setenv("FAIRRAY_CACHE", str(tmp_path / "cache"))
    shutil.copytree(manifest.parent / "scans", tmp_path / "scans")
    listener, stages = fairray.Listener(), []
    listener.stage = lambda name, *counts: stages.append(name) or fairray.Listener().stage(name, *counts)

    def run(name, *overrides):
        stages.clear()
        job = make_job(f"data.images={tmp_path}", "train.epochs=1", *overrides)
        return train_briefly(job, tmp_path / name, listener)

    cached = run("cold", *FROZEN)
    assert stages == ["Reading images", "Checking images", "Encoding images", "Encoding texts", "Training"]
    uncached = run("uncached")
    assert "Preparing images" in stages
    np.testing.assert_allclose(
        predictions(cached).initial_score, predictions(uncached).initial_score, atol=1e-5
    )
    run("warm", *FROZEN, "fairness.lambda=2")
    assert stages == ["Reading images", "Training"]
    Image.new("RGB", (32, 32)).save(tmp_path / "scans/0-left.png")
    run("changed", *FROZEN)
    assert stages == ["Reading images", "Checking images", "Encoding images", "Training"]


def test_the_penalty_lowers_the_distance_that_it_targets(make_job, tmp_path):
    def final_penalty(strength):
        job = make_job(
            "train.epochs=12",
            "train.batch_size=240",
            "fairness.score=decision",
            f"fairness.lambda={strength}",
        )
        return steps(train_briefly(job, tmp_path / str(strength)))[-1].metrics["penalty"]

    assert final_penalty(10) < final_penalty(0) / 3


def test_pot_trains_to_the_fast_solvers_result(make_job, tmp_path):
    fast, pot = (
        train_briefly(make_job(*FROZEN, f"fairness.solver={name}"), tmp_path / name)
        for name in ("fast", "pot")
    )
    np.testing.assert_allclose(predictions(pot).score, predictions(fast).score, atol=1e-3)
    assert pot.summary().unconverged_steps == 0


@pytest.mark.parametrize(
    "setting",
    [
        *(f"fairness.distance={name}" for name in ("wasserstein", "kl", "mmd_gaussian", "mmd_laplacian")),
        *(
            "fairness.cost=absolute",
            "fairness.debiased=false",
            "train.sampling=balanced",
            "train.group_dro=0.5",
        ),
    ],
)
def test_each_setting_trains_and_changes_the_result(make_job, tmp_path, setting):
    plain, changed = (
        train_briefly(make_job(*FROZEN, *more), tmp_path / str(len(more))) for more in ((), (setting,))
    )
    assert np.abs(predictions(changed).score - predictions(plain).score).max() > 1e-5


def test_three_classes_with_missing_labels_and_groups(make_job, manifest, tmp_path):
    def edit(rows):
        grade = rows.disease.mask(rows.note == "lesion seen", "severe").mask(rows.index % 10 == 0, "")
        return rows.assign(disease=grade, clinic=rows.clinic.mask(rows.index % 7 == 0, "Unknown"))

    job = make_job(
        edited_manifest(manifest, tmp_path / "rows.csv", edit),
        *(
            "data.prompts.severe=[lesion seen, a grave lesion]",
            "fairness.score=decision",
            "fairness.given_label=true",
        ),
        *(*LEARNS, "evaluation.probe=true"),
    )
    folder = fairray.train(job, tmp_path / "run", local=True)
    rows = predictions(folder).query("split == 'test'").dropna(subset="label")
    scores = rows[["score_no", "score_severe", "score_yes"]]
    assert folder.metrics()["test"].auc == pytest.approx(roc_auc_score(rows.label, scores, multi_class="ovr"))
    audited = fairray.audit(
        folder.predictions_file,
        label="label",
        score="score",
        attributes=["clinic"],
        where={"split": "test"},
        resamples=0,
    )
    for key in ("eodds", "missing"):
        assert audited.metric(key, "clinic") == pytest.approx(folder.metrics()["test"].metric(key, "clinic"))


def test_without_labels_a_run_is_judged_by_retrieval(make_job, tmp_path):
    folder = fairray.train(make_job("data.label=null", "data.prompts={}"), tmp_path, local=True)
    metrics, rows = folder.metrics()["test"], predictions(folder).query("split == 'test'")
    assert metrics.auc is None and metrics.recall_at_1 == pytest.approx((rows["rank"] == 1).mean())
    assert rows["rank"].between(1, 6).all() and metrics.attributes["clinic"].recall_gap is not None


@pytest.mark.slow
def test_a_local_run_needs_neither_ray_nor_mlflow(job_file, tmp_path):
    program = (
        "import sys; sys.modules.update(ray=None, mlflow=None); "
        "import fairray; fairray.train(*sys.argv[1:], local=True)"
    )
    subprocess.run([sys.executable, "-c", program, job_file, tmp_path], check=True)
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "finished"
