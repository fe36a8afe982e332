"""Whole runs in their steady state: no Ray and no MLflow, one Ray worker with MLflow, and two. Linux only.

    python -m benchmarks.train_scaling                  # ViT-B/32: a quarter of an hour
    python -m benchmarks.train_scaling --runs local one_worker --batch-size 4 --steps 150

A run gets one core for each worker, which Ray's own processes and MLflow must share with it. The runs go
side by side if there are cores enough, and in turn otherwise.
With taskset, give it whole cores, not siblings.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import tempfile
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path

import numpy as np

from fairray.config import Job
from fairray.data.demo import write_simulated_data
from fairray.storage.folder import RunFolder

WORKERS = {"local": 1, "one_worker": 1, "two_workers": 2}
# The optimizer sets up its state in the first step, and DDP its buckets in the second.
WARM_UP_STEPS = 2


def train(name: str, cores: list[int], folder: Path, arguments: argparse.Namespace) -> None:
    os.sched_setaffinity(0, cores)
    from fairray.cluster.executor import ray_executor
    from fairray.experiments.run import perform
    from fairray.experiments.workspace import Run, Workspace

    data = {"manifest": str(folder / "manifest.csv"), "images": str(folder), "text": "note"}
    job = Job.model_validate(
        {
            "data": data | {"attributes": ["clinic"]},
            "model": {"name": arguments.model, "pretrained": "random"},
            "train": {"epochs": arguments.epochs, "batch_size": arguments.batch_size},
            "evaluation": {"test": False},
            "cluster": {"workers": WORKERS[name], "device": "cpu"},
            "tracking": {"uri": f"sqlite:///{folder}/{name}.db"},
        }
    )
    run, is_local = RunFolder(folder / name), name == "local"
    with nullcontext() if is_local else ray_executor(run) as executor:
        perform(Run(job, run, last_stage="score", tracked=not is_local), Workspace(executor))


def step_seconds(folder: RunFolder) -> list[float]:
    """From one step's record to the next, so logging is in; validation and checkpoints are not."""
    return [
        later.time - earlier.time
        for earlier, later in pairwise(folder.history())
        if earlier.kind == later.kind == "step" and later.step > WARM_UP_STEPS
    ]


def standard_error(seconds: list[float]) -> float:
    """Of their mean, from those of ten stretches, because a machine's speed drifts."""
    means = [stretch.mean() for stretch in np.array_split(seconds, min(10, len(seconds)))]
    return float(np.std(means, ddof=1) / math.sqrt(len(means)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="ViT-B-32")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=8, help="in an epoch")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--runs", nargs="+", choices=WORKERS, default=list(WORKERS))
    arguments, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        parser.error("two workers need two cores")
    runs = {name: WORKERS[name] for name in arguments.runs}
    side_by_side = len(cores) >= sum(runs.values())
    with tempfile.TemporaryDirectory() as scratch:
        folder, processes = Path(scratch), []
        os.environ.update(OMP_NUM_THREADS="1", FAIRRAY_CACHE=str(folder / "cache"))
        # A patient has two scans, and 60% of them are trained on.
        write_simulated_data(
            folder, patients=math.floor((arguments.steps - 0.5) * arguments.batch_size / 1.2)
        )
        for name, workers in runs.items():
            task = (name, cores[:workers], folder, arguments)
            processes.append(multiprocessing.get_context("spawn").Process(target=train, args=task))
            processes[-1].start()
            if side_by_side:
                cores = cores[workers:]
            else:
                processes[-1].join()
        for process in processes:
            process.join()
        if any(process.exitcode for process in processes):
            raise SystemExit("a run failed")
        times = {name: step_seconds(RunFolder(folder / name)) for name in runs}
    seconds = {name: statistics.mean(each) for name, each in times.items()}
    errors = {name: standard_error(each) for name, each in times.items()}
    result = {"seconds": seconds, "standard_error": errors, "timed_steps": min(map(len, times.values()))}
    if {"one_worker", "two_workers"} <= runs.keys():
        result["speedup_two_workers"] = seconds["one_worker"] / seconds["two_workers"]
    if {"local", "one_worker"} <= runs.keys():
        result["ray_and_mlflow_slowdown"] = seconds["one_worker"] / seconds["local"] - 1
        result["its_standard_error"] = math.hypot(errors["local"], errors["one_worker"]) / seconds["local"]
    print(json.dumps(result | vars(arguments)))


if __name__ == "__main__":
    main()
