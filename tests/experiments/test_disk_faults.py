import signal
import subprocess
import sys

import pandas as pd
import pytest

from fairray import RunFolder
from tests.support import FROZEN, ROOT, predictions, require, require_tool, train_briefly

TRAIN = """
import os, shutil, signal, sys
from pathlib import Path
from fairray import RunError, load_job
from tests.support import FROZEN, train_briefly
job, out = load_job(sys.argv[1], FROZEN), Path(sys.argv[2])
"""
KILLED_WHILE_WRITING = """
write = Path.write_bytes
def write_half_and_die(path, content):
    if "step-000000008" in path.name:
        write(path, content[: len(content) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
    write(path, content)
Path.write_bytes = write_half_and_die
train_briefly(job, out)
"""
DISK_FILLS = """
import time
def fill(epoch):
    if epoch == 1:
        while not (out / "run/checkpoints/step-000000004.safetensors").exists():
            time.sleep(0.01)
        (out / "ballast").write_bytes(bytes(shutil.disk_usage(out).free))
try:
    train_briefly(job, out / "run", stop_after=fill)
except RunError as error:
    print(error)
shutil.copytree(out / "run", out.with_name("rescued"))
"""


def resumes_at_step_four_to_the_uninterrupted_result(folder, make_job, tmp_path):
    resumed, whole = (train_briefly(make_job(*FROZEN), path) for path in (folder.path, tmp_path / "whole"))
    assert resumed.events()[-1] == "Resuming at step 4 of 12, on 1 worker."
    pd.testing.assert_frame_equal(predictions(resumed), predictions(whole), check_exact=True)
    assert not list(folder.checkpoint_folder.glob(".*"))


@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_checkpoint_write(job_file, make_job, tmp_path):
    folder = RunFolder(tmp_path / "run")
    done = subprocess.run(
        [sys.executable, "-c", TRAIN + KILLED_WHILE_WRITING, job_file, folder.path], cwd=ROOT
    )
    assert done.returncode == -signal.SIGKILL and list(folder.checkpoint_folder.glob(".partial-*"))
    resumes_at_step_four_to_the_uninterrupted_result(folder, make_job, tmp_path)


@pytest.mark.slow
def test_a_full_disk_is_named_and_loses_no_finished_checkpoint(job_file, make_job, tmp_path):
    isolate = [require_tool("unshare"), "--mount", "--map-root-user"]
    require(subprocess.run([*isolate, "true"]).returncode == 0, "mount namespaces are not allowed here")
    (disk := tmp_path / "disk").mkdir()
    on_a_small_disk = [*isolate, "bash", "-c", 'mount -t tmpfs -o size=4m tmpfs "$0" && "$@"', disk]
    command = [*on_a_small_disk, sys.executable, "-c", TRAIN + DISK_FILLS, job_file, disk]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "is full. Finished checkpoints are kept" in done.stdout, done.stderr
    folder = RunFolder(tmp_path / "rescued")
    assert folder.summary().status == "failed"
    resumes_at_step_four_to_the_uninterrupted_result(folder, make_job, tmp_path)


def test_checkpoints_come_by_step_and_the_newest_are_kept(make_job, tmp_path):
    job = make_job(*FROZEN, "checkpoints.steps=5", "checkpoints.keep=4", "evaluation.select=last")
    kept = sorted(path.stem for path in train_briefly(job, tmp_path).checkpoint_folder.iterdir())
    assert kept == [*(f"epoch-{n:04}" for n in (1, 2, 3)), *(f"step-{n:09}" for n in (5, 8, 10, 12))]
