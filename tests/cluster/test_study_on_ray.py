import os
import signal

import numpy as np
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
        wait_until(
            lambda: sum(0 < len(run.history()) < 60 and not run.finished for run in study.children()) == 2,
            process,
        )
        first, second = workers(process)
        first.kill()
        wait_until(lambda: len(finished()) >= 4, process)
        assert "Restart 1 of at most 3: its worker died" in events() and second.is_running()
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(120) == 130 and living_in_session(process) == []
    assert {run.summary().status for run in study.children()} <= {"finished", "interrupted"}
    assert len(before := finished()) < 10 and "Traceback" not in (tmp_path / "log").read_text()

    assert "Verdict: " in fairray(*command, cwd=tmp_path).stdout
    assert len(finished()) == 10 and before.items() <= finished().items()
    restarted = next(run for run in study.children() if "Restart" in " ".join(run.events()))
    alone = train_briefly(restarted.job(), tmp_path / "alone")
    np.testing.assert_allclose(predictions(restarted).score, predictions(alone).score, atol=1e-3)
