"""What tests in several folders share."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest

from fairray.experiments.run import perform
from fairray.experiments.workspace import Run, Workspace
from fairray.storage.folder import RunFolder

ROOT = Path(__file__).parents[1]
FAIRRAY = [sys.executable, "-m", "fairray"]
FROZEN = ("model.train_image=projection", "model.train_text=projection")


def require(present, reason):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_tool(name):
    require(shutil.which(name), f"{name} is not installed")
    return shutil.which(name)


def require_real_data():
    require((ROOT.parent / "shared" / "data").is_dir(), "the real data is not in ../shared/data")


def train_briefly(job, path, listener=None, **options):
    """A real run in this process, without intervals, export, report or MLflow."""
    return perform(
        Run(job, RunFolder(path), last_stage="score", tracked=False, **options), Workspace(None, listener)
    )


def predictions(folder):
    return pd.read_parquet(Path(getattr(folder, "path", folder), "predictions.parquet"))


def edited_manifest(manifest, path, edit):
    """Write `edit(rows)` to `path`, and return the override that makes a job read it."""
    edit(pd.read_csv(manifest, dtype=str, keep_default_na=False)).to_csv(path, index=False)
    return f"data.manifest={path}"


def with_findings(manifest, folder):
    """The overrides that give the simulated scans two findings and no notes."""

    def edit(rows):
        lesion = rows.disease.map({"yes": "1.0", "no": ""}).mask(rows.index % 10 == 0, "-1.0")
        return rows.assign(lesion=lesion, tint=(rows.clinic == "rural") * 1)

    return (
        edited_manifest(manifest, folder / "rows.csv", edit),
        *("data.label=null", "data.prompts={}", "data.text=null", "fairness.attributes=sex"),
        *("data.findings={lesion: {positive: a lesion}, <b>tint: tint}", "data.uncertain=left_out"),
        "data.unmentioned=negative",
    )


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zeroed(path, start=None):
    """Up to 4 kB, by default in the middle."""
    content = bytearray(path.read_bytes())
    start = len(content) // 2 if start is None else start
    content[start : start + length] = bytes(length := min(4096, len(content) // 8, len(content) - start))
    path.write_bytes(content)


def sets(*overrides):
    return [word for override in overrides for word in ("--set", override)]


def fairray(*arguments, cwd, status=0):
    done = subprocess.run(
        [*FAIRRAY, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


@contextmanager
def in_background(command, log, **options):
    """A process in a session of its own; whatever is left of that session at the end is killed."""
    with log.open("a") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=log.parent,
            stdout=output,
            stderr=output,
            start_new_session=True,
            # A shell's background jobs ignore Ctrl-C, and pass that on.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **options,
        )
    try:
        yield process
    finally:
        for member in living_in_session(process):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def living_in_session(leader):
    members = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == leader.pid and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


def titled(title, processes):
    """Those with `title` in their command line. Any of them may have ended since it was listed."""
    found = []
    for process in processes:
        with suppress(psutil.Error):
            if title in " ".join(process.cmdline()):
                found.append(process)
    return found


def wait_until(condition, process=None, seconds=600):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert process is None or process.poll() is None, "the process ended first"
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return found
