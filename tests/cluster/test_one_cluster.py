"""Tests that need Ray, but no command of their own to kill or trace, share one cluster and its workers."""

import csv
import os
import re
import tarfile
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.nn.functional import normalize
from transformers import AutoModel, AutoProcessor

import fairray
from fairray import RunFolder, UserError, load_job, show_run
from fairray.cluster.connection import local_cluster
from fairray.cluster.executor import ray_executor
from fairray.cluster.placement import Placement
from fairray.cluster.ray_train import run_workers
from fairray.data.row_cache import Filling, RowCache, filled, no_progress
from tests.support import (
    FROZEN,
    ROOT,
    edited_manifest,
    predictions,
    require_real_data,
    sets,
    train_briefly,
    with_findings,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    with local_cluster(tmp_path_factory.mktemp("cluster") / "ray.log"):
        yield


def test_no_other_user_can_enter_rays_folder():
    import ray

    socket = Path(ray.nodes()[0]["RayletSocketName"])
    (private,) = (path for path in socket.parents if path.name.startswith("fairray-"))
    assert private.stat().st_mode & 0o777 == 0o700


def test_the_driver_neither_decodes_nor_encodes_nor_fits_nor_resamples(make_job, tmp_path, monkeypatch):
    job = make_job("fairness={method: refit, lambda: 1, epsilon: 1}", "train.epochs=0", "cluster.workers=2")
    alone = train_briefly(job, tmp_path / "alone")
    fairray.clear_cache()
    for name in (
        "data.images.survey.decode",
        "training.encoding._encoded",
        "training.embedded.Embedder",
        "training.refit._Fitter",
        "evaluation.auditing._divisions",
    ):
        monkeypatch.setattr(f"fairray.{name}", lambda *_, name=name: pytest.fail(f"the driver ran {name}"))
    on_workers = fairray.train(job, tmp_path / "run")
    np.testing.assert_allclose(predictions(on_workers).score, predictions(alone).score, atol=1e-3)


def test_an_interrupted_group_leaves_no_thread_to_call_ray_while_it_shuts_down(make_job, tmp_path):
    def watch():
        if file.exists():
            raise KeyboardInterrupt

    file, placement = tmp_path / "started", Placement(make_job("cluster.workers=2").cluster, [{"CPU": 2}])
    with pytest.raises(KeyboardInterrupt):
        run_workers(lambda: (file.touch(), time.sleep(600)), placement, RunFolder(tmp_path), watch)
    assert "fairray-train" not in [thread.name for thread in threading.enumerate()]


def test_a_worker_that_is_killed_while_it_encodes_loses_only_its_shard(make_job, tmp_path):
    def start(source, device):
        def compute(items, keys):
            with log.open("a") as file:
                print(items[0], file=file)
            if items[0] == 4 and log.read_text().split().count("4") == 1:
                os.kill(os.getpid(), 9)
            return {"values": items * 2}

        return compute

    log, keys = tmp_path / "computed", np.arange(8, dtype="uint64")
    filling = Filling(RowCache.named("features", [bytes(tmp_path)]), keys, keys, None, start, shard_rows=2)
    with ray_executor(RunFolder(tmp_path / "run")) as executor:
        cached = filled(filling, "", no_progress, lambda lacking: executor.fill(make_job(), lacking))
    assert cached.read(np.arange(8)).tolist() == list(range(0, 16, 2))
    assert log.read_text().split() == ["0", "2", "4", "4", "6"]


def test_workers_score_new_images_and_a_jobs_rows_as_one_process_does(
    make_job, manifest, tmp_path, monkeypatch
):
    run = fairray.train(make_job(*FROZEN, "train.epochs=1"), tmp_path / "run", local=True)
    (damaged := tmp_path / "damaged.png").write_bytes(b"no picture")
    images = [manifest.with_name("scans"), damaged]
    alone = fairray.predict(run.path, images)
    fairray.clear_cache()
    for name in ("serving.classifier.decode", "training.encoding._encoded"):
        monkeypatch.setattr(f"fairray.{name}", lambda *_, name=name: pytest.fail(f"the driver ran {name}"))
    pd.testing.assert_frame_equal(fairray.predict(run.path, images, workers=2), alone, atol=1e-6)
    assert alone.problem.notna().tolist() == [False] * 400 + [True]
    again = fairray.evaluate(run.path, make_job(*FROZEN, "cluster.workers=2"), tmp_path / "again")
    np.testing.assert_allclose(predictions(again).score, predictions(run).score, atol=1e-4)


def test_ray_trains_own_retries_would_repeat_a_users_mistake(tmp_path):
    """So the executor counts restarts itself. If this fails, Ray Train can take them over."""
    import ray.train

    from fairray.cluster.ray_internals import lean_trainer

    def mistaken():
        with (tmp_path / "attempts").open("a") as file:
            print("once", file=file)
        raise UserError("a mistake in the job")

    config = ray.train.RunConfig("run", str(tmp_path), failure_config=ray.train.FailureConfig(max_failures=1))
    with pytest.raises(ray.train.TrainingFailedError):
        lean_trainer(mistaken, run_config=config).fit()
    assert (tmp_path / "attempts").read_text().split() == ["once"] * 2


def test_ray_trains_own_checkpoints_would_resume_from_a_damaged_one(tmp_path):
    """So a run keeps its own, with checksums, and falls back on the one before."""
    import ray.train

    from fairray.cluster.ray_internals import lean_trainer

    def train():
        if latest := ray.train.get_checkpoint():
            return Path(latest.path, "weights").read_text()
        for step in ("first", "second"):
            (folder := tmp_path / step).mkdir()
            (folder / "weights").write_text(step)
            ray.train.report({}, ray.train.Checkpoint.from_directory(folder), checkpoint_dir_name=step)
        assert len(ray.train.get_all_reported_checkpoints()) == 2
        (tmp_path / "run/second/weights").write_text("damaged")
        return os.kill(os.getpid(), 9)

    config = ray.train.RunConfig("run", str(tmp_path), failure_config=ray.train.FailureConfig(max_failures=1))
    assert lean_trainer(train, run_config=config).fit().return_value == "damaged"


def test_tunes_own_stopping_would_end_a_trial_before_it_is_scored(tmp_path):
    """So a trial is told to stop, and then scores its model and frees its workers itself."""
    from ray import tune

    def trial(config):
        for epoch in (1, 2, 3):
            tune.report({"fitness": config["fitness"], "epoch": epoch})
        (tmp_path / f"scored-{config['fitness']}").touch()

    scheduler = tune.schedulers.ASHAScheduler("epoch", "fitness", "max", reduction_factor=2)
    tune.Tuner(
        trial,
        param_space={"fitness": tune.grid_search([1, 0])},
        tune_config=tune.TuneConfig(scheduler=scheduler, max_concurrent_trials=1),
        run_config=tune.RunConfig("search", str(tmp_path), verbose=0),
    ).fit()
    assert [path.name for path in tmp_path.glob("scored-*")] == ["scored-1"]


def test_a_workers_error_reaches_the_user_as_one_message(job_file, tmp_path, command):
    settings = sets(*FROZEN, "train.learning_rate=1e38", "cluster.workers=2")
    error = command("train", job_file, *settings, status=1)
    assert re.fullmatch(r"Error: stopped after step \d+: .* not finite\..*", error.splitlines()[-1])
    assert show_run(str(tmp_path / "runs/small"))["status"] == "failed"


def test_odir_learns_and_gives_the_same_predictions_on_two_workers_as_in_one_process(tmp_path, command):
    require_real_data()
    settings = ("evaluation.test=false", "model.image_size=128")
    command("train", ROOT / "jobs/odir.yaml", "--out", "two", *sets(*settings))
    alone = train_briefly(load_job(ROOT / "jobs/odir.yaml", settings), tmp_path / "one")
    np.testing.assert_allclose(predictions(tmp_path / "two").score, predictions(alone).score, atol=1e-3)
    assert alone.metrics()["validation"].auc >= 0.65


def test_siglips_last_blocks_train_on_two_workers_and_plain_transformers_gives_the_scores(tmp_path, command):
    require_real_data()
    job = ROOT / "jobs/odir-fairclip.yaml"
    data = load_job(job).data
    few = edited_manifest(data.manifest, tmp_path / "full_df.csv", lambda rows: rows[::110])
    settings = ("model.train_image=2", "model.train_text=1", "train.epochs=1", "train.batch_size=16")
    command("train", job, "--out", "run", *sets(few, *settings, "evaluation.test=false"))

    folder, judged = tmp_path / "run/model", predictions(tmp_path / "run")
    with tarfile.open(data.images) as archive:
        pictures = [Image.open(archive.extractfile(name)).convert("RGB") for name in judged.image]
    prompts = [*data.prompts["no"], *data.prompts["yes"]]
    processor, model = (kind.from_pretrained(folder) for kind in (AutoProcessor, AutoModel))
    with torch.no_grad():
        output = model(**processor(text=prompts, images=pictures, padding="max_length", return_tensors="pt"))
        classes = normalize(torch.stack([output.text_embeds[0], output.text_embeds[1:].mean(dim=0)]))
        scores = (model.logit_scale.exp() * output.image_embeds @ classes.T).softmax(dim=1)[:, 1]
    np.testing.assert_allclose(scores, judged.score, atol=1e-3)
    assert not np.allclose(judged.score, judged.initial_score, atol=1e-3)
    published = AutoModel.from_pretrained("google/siglip-base-patch16-224").state_dict()
    changed = " ".join(
        name for name, weight in model.state_dict().items() if not weight.equal(published[name])
    )
    assert "logit_bias" in changed and set(re.findall(r"(\w+)_model.encoder.layers.(\d+)", changed)) == {
        ("vision", "10"),
        ("vision", "11"),
        ("text", "11"),
    }


def test_a_search_with_findings_on_two_workers(job_file, manifest, tmp_path, command):
    settings = (*with_findings(manifest, tmp_path), *FROZEN, "train.label_loss=3", "comparison.seeds=1")
    search = (
        "cluster.workers=2",
        "search.folds=1",
        "search.algorithm=grid",
        "search.space={fairness.lambda: [1]}",
    )
    command("tune", job_file, "--out", "search", *sets(*settings, *search))
    on_ray = RunFolder(tmp_path / "search/trials/001")
    alone = train_briefly(load_job(job_file, [*settings, "evaluation.test=false"]), tmp_path / "alone")
    np.testing.assert_allclose(predictions(on_ray).score_lesion, predictions(alone).score_lesion, atol=1e-4)
    with (tmp_path / "search/trials.csv").open(encoding="utf-8-sig") as file:
        gap = float(list(csv.DictReader(file))[1]["gap"])
    each = [of.attributes["sex"].eodds for of in on_ray.metrics()["validation"].findings.values()]
    assert len(each) == 2 and gap == pytest.approx(np.mean(each))
