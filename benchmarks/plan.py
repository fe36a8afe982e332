"""The time that `check --plan` gives, against that of the command itself, on three jobs with made-up images.

    python -m benchmarks.plan

Each begins with an empty cache, and runs with `--local` on one thread unless `--ray` is given. If the load
on the machine changes between the two commands, read `at_equal_load`, which allows for the share of a core
that each got.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.archive import FINDINGS, write_archive

# The command, the number of images, and the keys that change.
JOBS = {
    "a frozen ViT-B/32": (
        "train",
        600,
        ["model.name=ViT-B-32", "data.text=sex", f"data.findings={FINDINGS[:1]}"],
    ),
    "training both tiny towers": (
        "train",
        3000,
        [
            "fairness={attributes: [sex], method: training}",
            "train={epochs: 12, batch_size: 64}",
            f"data.findings={FINDINGS[:1]}",
        ],
    ),
    "a study with folds": ("study", 6000, ["comparison.folds=3", f"data.findings={FINDINGS[:3]}"]),
}


def timed(folder: Path, *words: str) -> tuple[str, float, float]:
    """A command's output, its seconds, and its CPU seconds."""
    settings = {
        "FAIRRAY_CACHE": f"{folder}/cache",
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder.parent}/mlflow.db",
    }
    before, began = sum(os.times()[2:4]), time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-m", "fairray", *words], cwd=folder, env=os.environ | settings, text=True
    )
    return output, time.perf_counter() - began, sum(os.times()[2:4]) - before


def measure(folder: Path, command: str, images: int, settings: list[str], on_ray: bool) -> dict:
    job = write_archive(folder, images)
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    words = ["job.yaml", *(f"--set={each}" for each in settings), *["--local"] * (not on_ray)]
    output, plan_seconds, plan_cpu = timed(folder, "check", "--plan", "--json", *words)
    planned, (_, seconds, cpu) = json.loads(output)[command], timed(folder, command, *words)
    ratio = planned["seconds"] / seconds
    loads = {} if on_ray else {"at_equal_load": ratio * (plan_cpu / plan_seconds) / (cpu / seconds)}
    return {"planned": planned["phases"], "planning": plan_seconds, "real": seconds, "ratio": ratio} | loads


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ray", action="store_true")
    if not (on_ray := parser.parse_args().ray):
        os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        for number, (name, job) in enumerate(JOBS.items()):
            print(json.dumps({name: measure(Path(scratch, str(number)), *job, on_ray)}, indent=2), flush=True)


if __name__ == "__main__":
    main()
