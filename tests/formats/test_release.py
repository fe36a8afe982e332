"""What the first release stored must open. If one of these fails, write a migration; never a new sample."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file

import fairray
from fairray.tracking.client import import_mlflow
from tests.formats.samples import read, unpack, work_in
from tests.support import predictions, train_briefly

# What the sample's study, search and SigLIP runs changed of its job.
QUICK = {"model.train_image": "none", "train.epochs": 2}
SEARCH = {"search": {"algorithm": "grid", "space": {"fairness.lambda": [3, 30]}}, "comparison.margin": 0.9}
SIGLIP = {"model": {"name": "local-dir:siglip", "train_image": 2, "train_text": "projection"}}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return unpack("release-1.tar.xz", tmp_path_factory.mktemp("release"))


@pytest.fixture
def sample(unpacked, monkeypatch):
    """It is shared, so a test changes only a copy, or a folder that no other test reads."""
    return work_in(unpacked, monkeypatch)


def trained_weights(run):
    return set(load_file(next(Path(run, "checkpoints").glob("epoch-*"))))


def loss_curve(folder):
    return [of.metrics["loss"] for of in fairray.RunFolder(Path(folder)).history() if of.kind == "step"]


@pytest.mark.slow
def test_the_job_gives_the_same_result_under_the_same_names(sample):
    upgraded = fairray.load_job("job.yaml", ["fairness.score=pair", "tracking.smallest_group=1"])
    again, stored = fairray.train(upgraded, "again", local=True), fairray.RunFolder(sample / "finished")
    np.testing.assert_allclose(loss_curve("again"), loss_curve("finished"), rtol=1e-3)
    before = predictions(stored)
    pd.testing.assert_frame_equal(predictions(again)[before.columns], before, atol=1e-3)
    assert again.summary().fingerprint == stored.summary().fingerprint
    assert trained_weights("again") == trained_weights("finished")
    names = {file.relative_to(stored.path) for file in stored.own_files()}
    assert [name for name in names if not (again.path / name).is_file()] == [Path("model/seen_images.npy")]
    assert set(fairray.show_run("finished")) <= set(fairray.show_run("again"))


@pytest.mark.parametrize(("prefix", "overrides"), [("", {}), ("siglip-", SIGLIP)], ids=["tiny", "siglip"])
def test_a_half_finished_run_ends_as_it_would_have(sample, prefix, overrides):
    finished, interrupted = f"{prefix}finished", f"{prefix}interrupted"
    resumed = fairray.train(fairray.load_job("job.yaml", overrides), interrupted, local=True)
    assert resumed.events()[-1].startswith("Resuming at step 3 ")
    np.testing.assert_allclose(loss_curve(interrupted), loss_curve(finished), rtol=1e-3)
    np.testing.assert_allclose(predictions(resumed).score, predictions(finished).score, atol=1e-3)
    stored = read(f"{finished}/metrics.json")["test"]["auc"]
    assert fairray.compare(finished, interrupted).control.auc == pytest.approx(stored)


@pytest.mark.parametrize("model", ["finished/model", "siglip-finished/model", "models:/sample/1"])
def test_a_model_is_served_with_its_stored_scores(sample, model):
    stored = predictions("siglip-finished" if "siglip" in model else "finished")
    served = import_mlflow().pyfunc.load_model(model)
    answer = served.predict({"image": [Path(name).read_bytes() for name in stored.image]})
    np.testing.assert_allclose(answer.score, stored.score, atol=1e-4)


@pytest.mark.slow
def test_the_study_trains_only_what_it_lacks_and_reaches_its_verdict_again(sample):
    stored, kept = read("study/comparison.json"), read("study/control/seed-0/run.json")
    shutil.rmtree("study/candidate/seed-1")
    again = fairray.study(fairray.load_job("job.yaml", QUICK), "study", local=True)
    # The release also said that one of two groups clearly fell, without allowing for their number.
    assert again.verdict == stored["verdict"]
    assert again.reason == stored["reason"].replace(', and AUC fell for group "a"', "")
    assert again.not_covered[:2] == ["a", "b"] and "little room to show a fall" in again.caveats[-1]
    assert read("study/control/seed-0/run.json") == kept


def test_a_new_run_in_its_study_trains_as_the_others_did_and_a_run_elsewhere_does_not(sample):
    job = fairray.load_job("job.yaml", SIGLIP | {"train.epochs": 1})
    shutil.copytree("study", "grown")
    inside, elsewhere = (train_briefly(job, sample / name) for name in ("grown/control/seed-9", "new"))
    assert [read(run.summary_file)["contrastive"] for run in (inside, elsewhere)] == ["softmax", "sigmoid"]
    assert any("no longer hold" in warning for warning in inside.summary().warnings)
    assert (
        trained_weights("siglip-finished") == trained_weights(inside.path) < trained_weights(elsewhere.path)
    )


@pytest.mark.parametrize("change", ["its head alone trained", "other preprocessing beside its weights"])
def test_a_model_that_no_job_builds_any_more_is_refused(sample, tmp_path, change):
    overrides = {"model": SIGLIP["model"] | {"train_image": 1}}
    if "beside" in change:
        overrides = {"model.pretrained": shutil.copy("start.safetensors", tmp_path)}
        (tmp_path / "open_clip_config.json").write_text(
            '{"model_cfg": {}, "preprocess_cfg": {"mean": [0, 0, 0]}}'
        )
    shutil.copy("study/run.json", tmp_path)
    with pytest.raises(fairray.UserError, match="begun by the first release"):
        train_briefly(fairray.load_job("job.yaml", overrides), tmp_path / "control/seed-9")


def test_a_model_has_the_origin_that_its_run_recorded(sample, tmp_path):
    origin = fairray.evaluate("finished", "job.yaml", tmp_path).summary().origin
    stored = read("finished/metrics.json")["test"]
    assert (origin.seed, origin.trained, origin.split) == (0, True, "test")
    assert origin.fairness == {"lambda": 1, "epsilon": 0.05} and origin.threshold == stored["threshold"]
    assert origin.metrics.estimate("auc") == fairray.Estimate(stored["auc"], stored["auc_interval"])


@pytest.mark.slow  # It starts Ray.
def test_the_search_opens_with_its_winner_and_its_best_job(sample):
    result, stored = fairray.tune(fairray.load_job("job.yaml", QUICK | SEARCH), "search"), "search/run.json"
    assert result.winner == read(stored)["winner"] > 0 and len(result.trials) == 3
    compared = fairray.compare("search/control", "search/candidate")
    assert compared.verdict == result.comparison.verdict == read(stored)["verdict"]
    assert fairray.load_job("search/best.yaml").fairness.lambda_ in (3, 30)


def test_the_records_are_read_and_take_another_model(sample):
    assert {"finished", "stopped"} <= set(fairray.list_runs().status)
    assert fairray.show_run("finished")["test/auc"] == read("finished/metrics.json")["test"]["auc"]
    assert fairray.register("siglip-finished", "sample") == "models:/sample/2"
