"""One name must never stand for two models, two sets of images or two results."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

import fairray
from fairray import RunFolder, UserError
from fairray.experiments.workspace import Workspace
from tests.support import FROZEN, edited_manifest, sets, train_briefly

QUICK = (*FROZEN, "train.epochs=1")


@pytest.fixture(scope="module")
def with_split(manifest, tmp_path_factory):
    def add_split(rows):
        return rows.assign(split=np.array(["train", "validation", "test"])[rows.patient.astype(int) % 3])

    return edited_manifest(
        manifest, tmp_path_factory.mktemp("rows") / "rows.csv", add_split
    ), "data.split=split"


@pytest.fixture(scope="module")
def run(make_job, with_split, tmp_path_factory):
    return fairray.train(make_job(*QUICK, *with_split), tmp_path_factory.mktemp("run"), local=True)


def saved_again(manifest, folder, change=lambda image: image):
    (folder / "scans").mkdir(parents=True)
    for path in manifest.parent.glob("scans/*"):
        change(Image.open(path)).save(folder / "scans" / path.name, "TIFF")
    return f"data.images={folder}"


def test_new_weights_under_an_old_name_are_evaluated_anew(run, make_job, with_split, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = make_job(*with_split, "evaluation.test=false", "evaluation.threshold=0.5")
    file = shutil.copytree(run.model_folder, tmp_path / "model") / "open_clip_model.safetensors"
    first = fairray.evaluate("model", job)
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(weights | {"visual.proj": -weights["visual.proj"]}, file)
    second = fairray.evaluate("model", job)
    assert second.metrics()["validation"].auc == pytest.approx(1 - first.metrics()["validation"].auc)
    with pytest.raises(UserError, match="other weights"):
        fairray.evaluate("model", job, first.path)


def test_training_images_are_recognised_in_another_format_and_by_a_weights_file(
    run, make_job, manifest, tmp_path
):
    job = make_job(saved_again(manifest, tmp_path), "evaluation.threshold=0.5", "evaluation.test=false")
    for model in (run.path, f"tiny:{run.model_folder}/open_clip_model.safetensors"):
        with pytest.raises(UserError, match="trained or selected on 268 of"):
            fairray.evaluate(model, job, tmp_path / "out", all_rows=True)


def test_runs_on_other_images_under_the_same_names_are_not_compared(
    run, make_job, manifest, with_split, tmp_path
):
    job = make_job(*QUICK, *with_split, saved_again(manifest, tmp_path, ImageOps.invert))
    with pytest.raises(UserError, match="different images"):
        fairray.compare(train_briefly(job, tmp_path / "other").path, run.path, out=tmp_path / "out")
    with pytest.raises(UserError, match="same rows, images"):
        fairray.study(run.job(), tmp_path / "study", control=job, local=True)


def test_the_order_of_the_classes_is_each_jobs_own(make_job, manifest, tmp_path):
    rows = edited_manifest(
        manifest, tmp_path / "rows.csv", lambda t: t.assign(disease=np.resize(list("abc"), 400))
    )
    workspace = Workspace()
    for order in ("abc", "cab"):
        job = make_job(rows, "data.prompts={" + ", ".join(f"{name}: {name}" for name in order) + "}")
        assert workspace.dataset(job).labels.names == list(order)


def test_a_studys_record_follows_the_split_and_outlasts_a_refusal(command, job_file):
    settings = sets(*QUICK, "comparison.seeds=1", "fairness.lambda=3")
    study = ("study", job_file, "--control", job_file, "--local", "--out", "study", *settings)
    command(*study, "--set", "evaluation.test=false")
    assert "Model: " in command(*study)
    assert "holds another job" in command(*study, "--control-set", "train.label_loss=1", status=2)

    control, candidate = sorted(RunFolder(Path("study")).children(), key=str, reverse=True)
    assert (control.job().fairness.lambda_, candidate.job().fairness.lambda_) == (1, 3)
    record = fairray.show_run("study")
    assert record["status"] == "finished"
    for split in ("validation", "test"):
        assert record[f"comparison/{split}/control/auc"] == pytest.approx(control.metrics()[split].auc)


def test_a_run_without_its_checkpoints_is_not_trained_anew_to_open_the_test_split(make_job, tmp_path):
    shutil.rmtree(train_briefly(make_job(*QUICK, "evaluation.test=false"), tmp_path).checkpoint_folder)
    with pytest.raises(UserError, match="lost its checkpoints"):
        train_briefly(make_job(*QUICK), tmp_path)
    assert set(pd.read_parquet(tmp_path / "predictions.parquet").split) == {"validation"}


@pytest.mark.parametrize("content", ['{"tool": "another"}', "[1]", "{"])
def test_another_tools_folder_is_refused(make_job, tmp_path, content):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(UserError, match="not a fairray folder"):
        train_briefly(make_job(), tmp_path)


def test_check_refuses_a_batch_that_cannot_hold_every_group(make_job):
    with pytest.raises(UserError, match="each of the 4 combinations"):
        fairray.check(make_job("train.batch_size=3", "fairness.given_label=true"))


def test_a_study_may_go_on_with_other_memory_settings_and_is_compared_where_runs_are_kept(
    make_job, tmp_path, monkeypatch
):
    monkeypatch.setenv("FAIRRAY_RUNS", str(tmp_path / "kept"))
    monkeypatch.setattr("fairray.experiments.stages.exporting.write_run_report", lambda *arguments: None)
    settings = (*FROZEN, "train.epochs=1")
    fairray.study(make_job(*settings, "comparison.seeds=1"), local=True)
    saving = ("train.micro_batch_size=8", "train.activation_checkpointing=true", "train.compile=true")
    assert fairray.study(make_job(*settings, *saving, "comparison.seeds=2"), local=True).seeds == [0, 1]
    compared = fairray.compare(tmp_path / "kept/small-study/control", tmp_path / "kept/small-study/candidate")
    assert compared.report.startswith(f"{tmp_path}/kept/comparison-")


def test_check_takes_a_jobs_path(job_file):
    assert fairray.check(str(job_file))["rows"] == 400
