import os
import signal
import sys

import numpy as np
import pytest

from fairray import RunFolder, show_run
from tests.cluster.tracing import forget_the_tests_settings, outside, traced_addresses
from tests.support import (
    FAIRRAY,
    FROZEN,
    fairray,
    in_background,
    living_in_session,
    predictions,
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
    settings = sets(
        *FROZEN,
        "cluster.workers=2",
        "train.epochs=1",
        "search.trials=2",
        "search.folds=1",
        "comparison.seeds=1",
    )
    calls = traced_addresses([*FAIRRAY, "tune", job_file, *settings], tmp_path)
    assert {call for call, _, _ in calls} >= {"connect", "bind"}
    assert outside(calls) == set()
    assert not list((tmp_path / "home").glob("*ray*")) and (tmp_path / "runs/mlflow.db").exists()


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_the_same_command_resumes_to_the_one_process_result(
    job_file, make_job, tmp_path, monkeypatch
):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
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
    assert list(temporary.glob("fairray-*")) == []
    alone = train_briefly(make_job(*settings), tmp_path / "alone")
    np.testing.assert_allclose(predictions(folder).score, predictions(alone).score, atol=1e-3)
