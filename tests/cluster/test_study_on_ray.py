import os
import signal

import numpy as np
import psutil
import pytest

from fairray import RunFolder
from tests.support import (
    FAIRRAY,
    FROZEN,
    fairray,
    in_background,
    living_in_session,
    predictions,
    sets,
    titled,
    train_briefly,
    wait_until,
)

pytestmark = pytest.mark.slow


def workers(process):
    return titled("ray::train_towers", living_in_session(process))


def paused_in_training(process):
    """A run trains for only a second or two, so a worker is held still before it is looked at again."""
    for worker in workers(process):
        worker.suspend()
        wait_until(lambda worker=worker: worker.status() == psutil.STATUS_STOPPED)
        if worker in workers(process):
            return worker
        worker.resume()
    return None


def test_runs_go_side_by_side_on_two_workers_and_outlast_a_lost_one_and_ctrl_c(job_file, tmp_path):
    settings = sets(*FROZEN, "train.epochs=30", "comparison.seeds=2", "cluster.workers=2")
    command, study = (
        ["study", job_file, "--folds", 2, "--out", "study", *settings],
        RunFolder(tmp_path / "study"),
    )

    def finished():
        return {run: run.summary() for run in study.children() if run.finished}

    def events():
        return " ".join(event for run in study.children() for event in run.events())

    with in_background([*FAIRRAY, *command], tmp_path / "log") as process:
        wait_until(lambda: any(run.history() for run in study.children()), process)
        first = wait_until(lambda: paused_in_training(process), process)
        (second,) = wait_until(lambda: set(workers(process)) - {first}, process)
        first.kill()
        wait_until(lambda: "Restart 1 of at most 3: its worker died" in events(), process)
        wait_until(lambda: len(finished()) >= 4, process)
        assert second.is_running()
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(120) == 130 and living_in_session(process) == []
    assert {run.summary().status for run in study.children()} <= {"finished", "interrupted"}
    assert len(before := finished()) < 10 and "Traceback" not in (tmp_path / "log").read_text()

    assert "Verdict: " in fairray(*command, cwd=tmp_path).stdout
    assert len(finished()) == 10 and before.items() <= finished().items()
    restarted = next(run for run in study.children() if "Restart" in " ".join(run.events()))
    alone = train_briefly(restarted.job(), tmp_path / "alone")
    np.testing.assert_allclose(predictions(restarted).score, predictions(alone).score, atol=1e-3)
