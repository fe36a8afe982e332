import os
import re
import signal
import sys
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import normalize
from transformers import AutoModel, AutoProcessor

from fairray import RunFolder, load_job, show_run
from tests.cluster.tracing import forget_the_tests_settings, outside, traced_addresses
from tests.support import (
    FAIRRAY,
    FROZEN,
    ROOT,
    edited_manifest,
    fairray,
    in_background,
    living_in_session,
    predictions,
    require_real_data,
    sets,
    train_briefly,
    wait_until,
)


@pytest.mark.slow
def test_the_trace_notices_an_outside_address(tmp_path):
    # 192.0.2.1 is reserved for documentation, and the namespace has no route to it.
    leak = "import socket; socket.socket().connect_ex(('192.0.2.1', 9)); socket.socket().bind(('0.0.0.0', 9))"
    found = outside(traced_addresses([sys.executable, "-c", leak], tmp_path))
    assert found == {("connect", "192.0.2.1", 9), ("bind", "0.0.0.0", 9)}


@pytest.mark.slow
def test_a_search_and_its_runs_contact_nothing_outside_and_listen_on_loopback_only(
    job_file, tmp_path, monkeypatch
):
    """`tune` takes in all that `train` does: Ray's head, Train, two workers under DDP, and MLflow."""
    forget_the_tests_settings(monkeypatch, tmp_path / "home")
    settings = sets(*FROZEN, "cluster.workers=2", "train.epochs=1", "search.trials=2", "comparison.seeds=1")
    calls = traced_addresses([*FAIRRAY, "tune", job_file, *settings], tmp_path)
    assert {call for call, _, _ in calls} >= {"connect", "bind"}
    assert outside(calls) == set()
    assert not list((tmp_path / "home").glob("*ray*")) and (tmp_path / "runs/mlflow.db").exists()


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_the_same_command_resumes_to_the_one_process_result(
    job_file, make_job, tmp_path
):
    settings = (*FROZEN, "model.dropout=0.2", "train.epochs=40", "cluster.workers=2")
    command, folder = ["train", job_file, *sets(*settings)], RunFolder(tmp_path / "runs/small")
    with in_background([*FAIRRAY, *command], tmp_path / "log") as process:
        wait_until(lambda: len(folder.history()) > 6, process)
        assert len(living_in_session(process)) > 5
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(120) == 130
        assert living_in_session(process) == []
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert folder.summary().status == show_run(str(folder.path))["status"] == "interrupted"

    done = fairray(*command, cwd=tmp_path)
    assert "Resuming at step" in done.stderr and "Epoch 40: validation AUC" in done.stderr
    assert "rural" in done.stdout and str(folder.model_folder) in done.stdout
    assert "ray" not in done.stderr.lower() and folder.ray_log.stat().st_size > 0
    alone = train_briefly(make_job(*settings), tmp_path / "alone")
    np.testing.assert_allclose(predictions(folder).score, predictions(alone).score, atol=1e-3)


@pytest.mark.slow
def test_a_workers_error_reaches_the_user_as_one_message(job_file, tmp_path):
    settings = sets(*FROZEN, "train.learning_rate=1e38", "cluster.workers=2")
    done = fairray("train", job_file, *settings, cwd=tmp_path, status=1)
    assert re.fullmatch(r"Error: stopped after step \d+: .* not finite\..*", done.stderr.splitlines()[-1])
    assert show_run(str(tmp_path / "runs/small"))["status"] == "failed"


@pytest.mark.slow
def test_odir_learns_and_gives_the_same_predictions_on_two_workers_as_in_one_process(tmp_path):
    require_real_data()
    settings = ("evaluation.test=false", "model.image_size=128")
    fairray("train", ROOT / "jobs/odir.yaml", "--out", "two", *sets(*settings), cwd=tmp_path)
    alone = train_briefly(load_job(ROOT / "jobs/odir.yaml", settings), tmp_path / "one")
    np.testing.assert_allclose(predictions(tmp_path / "two").score, predictions(alone).score, atol=1e-3)
    assert alone.metrics()["validation"]["auc"] >= 0.65


@pytest.mark.slow
def test_siglips_last_blocks_train_on_two_workers_and_plain_transformers_gives_the_scores(tmp_path):
    require_real_data()
    job = ROOT / "jobs/odir-fairclip.yaml"
    data = load_job(job).data
    few = edited_manifest(data.manifest, tmp_path / "rows.csv", lambda rows: rows[::110])
    settings = ("model.train_image=2", "model.train_text=1", "train.epochs=1", "train.batch_size=16")
    fairray("train", job, "--out", "run", *sets(few, *settings, "evaluation.test=false"), cwd=tmp_path)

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
