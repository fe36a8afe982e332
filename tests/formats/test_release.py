"""All that a release wrote and offered. If one fails, mend the code, never the sample or snapshot."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file

import fairray
from fairray.tracking.client import import_mlflow
from tests.formats.interface import interface, key_paths, losses, returned
from tests.formats.samples import read, unpack, work_in
from tests.support import predictions, train_briefly

HERE = Path(__file__).parent
SNAPSHOT = json.loads((HERE / "release-1.json").read_text())
# What the sample's study, search and SigLIP runs changed of its job.
QUICK = {"model.train_image": "none", "train.epochs": 2}
SEARCH = {"search": {"algorithm": "grid", "space": {"fairness.lambda": [3, 30]}}, "comparison.margin": 0.9}
SIGLIP = {"model": {"name": "local-dir:siglip", "train_image": 2, "train_text": "projection"}}


@pytest.fixture
def sample(tmp_path, monkeypatch):
    return work_in(unpack("release-1.tar.xz", tmp_path), monkeypatch)


def loss_curve(folder):
    return [
        each["metrics"]["loss"] for each in fairray.RunFolder(Path(folder)).history() if "metrics" in each
    ]


def test_no_name_argument_flag_job_key_or_default_is_lost():
    assert list(losses(SNAPSHOT, interface())) == []


@pytest.mark.parametrize(
    ("section", "name", "edit"),
    [
        ("signatures", "train", None),
        ("signatures", "train", lambda lines: lines[::-1]),
        ("signatures", "train", lambda lines: [*lines, "keyword-only new (required)"]),
        ("commands", "fairray train", lambda lines: [line for line in lines if "--local" not in line]),
        ("defaults", "fairness.lambda", lambda value: 2),
        ("accepted", "Fairness.score", lambda lines: [line for line in lines if "pair" not in line]),
        ("accepted", "Train.epochs", lambda lines: [*lines, "maximum 100"]),
    ],
)
def test_the_snapshot_notices_a_loss(section, name, edit):
    changed = copy.deepcopy(SNAPSHOT)
    before = changed[section].pop(name)
    changed[section] |= {name: edit(before)} if edit else {}
    (loss,) = losses(SNAPSHOT, changed)
    assert loss.startswith(name)


def test_public_functions_return_every_key_that_they_did(sample):
    for name, value in returned().items():
        assert set(SNAPSHOT["returns"][name]) <= set(key_paths(value)), name


def test_the_job_gives_the_same_result_under_the_same_names(sample):
    again, stored = fairray.train("job.yaml", "again", local=True), fairray.RunFolder(sample / "finished")
    np.testing.assert_allclose(loss_curve("again"), loss_curve("finished"), rtol=1e-3)
    before = predictions(stored)
    pd.testing.assert_frame_equal(predictions(again)[before.columns], before, atol=1e-3)
    assert again.summary()["fingerprint"] == stored.summary()["fingerprint"]
    for file in stored.own_files():
        twin = again.path / file.relative_to(stored.path)
        assert twin.is_file()
        if file.suffix in (".json", ".safetensors"):
            opened = read if file.suffix == ".json" else load_file
            assert set(key_paths(opened(file))) <= set(key_paths(opened(twin))), file
    assert set(key_paths(stored.history())) <= set(key_paths(again.history()))
    assert set(fairray.show_run("finished")) <= set(fairray.show_run("again"))


@pytest.mark.parametrize(("prefix", "overrides"), [("", {}), ("siglip-", SIGLIP)], ids=["tiny", "siglip"])
def test_a_half_finished_run_ends_as_it_would_have(sample, prefix, overrides):
    finished, interrupted = f"{prefix}finished", f"{prefix}interrupted"
    resumed = fairray.train(fairray.load_job("job.yaml", overrides), interrupted, local=True)
    assert resumed.events()[-1].startswith("Resuming at step 3 ")
    np.testing.assert_allclose(loss_curve(interrupted), loss_curve(finished), rtol=1e-3)
    np.testing.assert_allclose(predictions(resumed).score, predictions(finished).score, atol=1e-3)
    stored = read(f"{finished}/metrics.json")["test"]["auc"]
    assert fairray.compare(finished, interrupted)["control"]["auc"] == pytest.approx(stored)


@pytest.mark.parametrize("model", ["finished/model", "siglip-finished/model", "models:/sample/1"])
def test_a_model_is_served_with_its_stored_scores(sample, model):
    stored = predictions("siglip-finished" if "siglip" in model else "finished")
    served = import_mlflow().pyfunc.load_model(model)
    answer = served.predict({"image": [Path(name).read_bytes() for name in stored.image]})
    np.testing.assert_allclose(answer.score, stored.score, atol=1e-4)


def test_the_study_trains_only_what_it_lacks_and_reaches_its_verdict_again(sample):
    stored, kept = read("study/comparison.json"), read("study/control/seed-0/run.json")
    shutil.rmtree("study/candidate/seed-1")
    again = fairray.study(fairray.load_job("job.yaml", QUICK), "study", local=True)
    # The release also said that one of two groups clearly fell, without allowing for their number.
    assert again["verdict"] == stored["verdict"]
    assert again["reason"] == stored["reason"].replace(', and AUC fell for group "a"', "")
    assert again["caveats"] == [text for text in stored["caveats"] if 'for group "a"' not in text]
    assert read("study/control/seed-0/run.json") == kept


def test_a_new_run_in_its_study_keeps_the_first_rules_and_a_run_elsewhere_does_not(sample):
    job = fairray.load_job("job.yaml", SIGLIP | {"train.epochs": 1})
    inside, elsewhere = (train_briefly(job, sample / name) for name in ("study/control/seed-9", "new"))
    assert (inside.summary()["contrastive"], elsewhere.summary()["contrastive"]) == ("softmax", "sigmoid")
    assert any("no longer hold" in warning for warning in inside.summary()["warnings"])
    stored, same, more = (
        set(load_file(next(Path(run, "checkpoints").glob("epoch-*"))))
        for run in ("siglip-finished", inside.path, elsewhere.path)
    )
    assert stored == same < more


def test_the_search_opens_with_its_winner_and_its_best_job(sample):
    result, stored = fairray.tune(fairray.load_job("job.yaml", QUICK | SEARCH), "search"), "search/run.json"
    assert result.winner == read(stored)["winner"] > 0 and len(result.trials) == 3
    compared = fairray.compare("search/control", "search/candidate")
    assert compared["verdict"] == result.comparison["verdict"] == read(stored)["verdict"]
    assert fairray.load_job("search/best.yaml").fairness.lambda_ in (3, 30)


def test_the_records_are_read_and_take_another_model(sample):
    assert set(fairray.list_runs().status) == {"finished", "interrupted", "stopped"}
    assert fairray.show_run("finished")["test/auc"] == read("finished/metrics.json")["test"]["auc"]
    assert fairray.register("siglip-finished", "sample") == "models:/sample/2"
