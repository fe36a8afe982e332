"""Where a job's time goes, from an empty cache to the report, and how much of its steps' speed it keeps.

    python -m benchmarks.train_job --model tiny --patients 5000
    python -m benchmarks.train_job --device cuda --patients 20000 \
        --set train.batch_size=512 train.precision=bfloat16 train.compile=true train.augment=true

Random weights and simulated scans, which are small and so decode faster than real ones; `--job` takes a real
job instead. It runs in this process.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import torch

import fairray
from benchmarks.train_ours import random_model
from fairray.config import Job, load_job
from fairray.data.demo import write_simulated_data
from fairray.experiments import stages, workspace
from fairray.training import worker
from fairray.training.checkpoints import Checkpoints

STAGES = {
    "reading and checking": (workspace, "read_dataset"),
    "loading and decoding": (stages, "prepare"),
    "epochs": (worker._Worker, "train"),
    "epochs: validation": (worker._Worker, "_validate"),
    "epochs: checkpoints": (Checkpoints, "save"),
    "epochs: history": (worker._Worker, "_append"),
    **{stage: (stages, stage) for stage in ("embed", "fit_head", "score", "export")},
}


def timed(function: Callable[..., Any], name: str, seconds: Counter) -> Callable[..., Any]:
    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        try:
            return function(*arguments, **options)
        finally:
            seconds[name] += time.perf_counter() - start

    return call


def simulated_job(arguments: argparse.Namespace, folder: Path) -> Job:
    data = {
        "manifest": str(write_simulated_data(folder, arguments.patients)),
        "images": str(folder),
        "text": "note",
        "label": "disease",
        "subject": "patient",
        "attributes": ["clinic"],
        "prompts": {"no": "a healthy scan", "yes": "a scan with a lesion"},
    }
    return Job.model_validate({"data": data, "model": random_model(arguments.model, folder)})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--job", type=Path)
    parser.add_argument("--model", default="ViT-B-16")
    parser.add_argument("--patients", type=int, default=5000, help="with two scans each")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments, seconds = parser.parse_args(), Counter()
    for name, (owner, attribute) in STAGES.items():
        setattr(owner, attribute, timed(getattr(owner, attribute), name, seconds))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["FAIRRAY_CACHE"] = str(folder / "cache")
        job = load_job(arguments.job) if arguments.job else simulated_job(arguments, folder)
        here = [f"cluster.device={arguments.device}", f"tracking.uri=sqlite:///{folder}/mlflow.db"]
        job, start = fairray.override_job(job, [*here, *arguments.set]), time.perf_counter()
        history = fairray.train(job, folder / "run", local=True).history()
        whole = time.perf_counter() - start
    steps = [entry.metrics for entry in history if entry.kind == "step"]
    speed = statistics.median(of["samples_per_second"] for of in steps if "samples_per_second" in of)
    in_steps = len(steps) * job.train.batch_size / speed
    # From the first epoch's end on, compiling and the first allocations are over.
    ends = [entry.time for entry in history if entry.kind == "epoch"]
    result = {
        "kept_by_the_job": in_steps / whole,
        "kept_by_later_epochs": in_steps / len(ends) * (len(ends) - 1) / (ends[-1] - ends[0] or float("nan")),
        "samples_per_second": speed,
        "seconds": {"whole": whole, "steps at that speed": in_steps, **seconds},
        "hardware": torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU",
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
