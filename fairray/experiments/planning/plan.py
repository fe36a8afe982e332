"""Adds the stages' costs up, for one run and for a study."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from fairray.config import Job, override_job
from fairray.config.schema import CONTROL
from fairray.data.images.survey import CHECKING
from fairray.experiments import stages
from fairray.experiments.checking import check_dataset
from fairray.experiments.executor import Executor
from fairray.experiments.folds import folds_of
from fairray.experiments.listener import Listener
from fairray.experiments.planning.costs import Cost, Sampler, TrainingCost
from fairray.experiments.planning.sampling import SamplingExecutor
from fairray.experiments.stages.preparation import load_model
from fairray.experiments.stages.training import Trained
from fairray.experiments.study import Study, arms_of
from fairray.experiments.workspace import Run, Workspace
from fairray.storage.cache import size_limit
from fairray.storage.files import cache_folder, scratch_folder
from fairray.storage.folder import RunFolder
from fairray.tracking.client import import_mlflow
from fairray.training.device import peak_memory_bytes

# So many copies of the features that a head reads are held at once.
FEATURE_COPIES = 3


class _Stopwatch(Listener):
    """Passes the stages on, and keeps their seconds."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self.seconds = listener, dict[str, float]()

    @contextmanager
    def stage(self, name: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        began = time.perf_counter()
        with self._listener.stage(name, total, done) as advance:
            yield advance
        self.seconds[name] = time.perf_counter() - began


def make_plan(job: Job, executor: Executor, listener: Listener, began: float) -> dict[str, Any]:
    """`began` is when the command did, by `time.perf_counter`."""
    executor.check(job)
    reader = Workspace(executor, stopwatch := _Stopwatch(listener))
    warnings = check_dataset(job, dataset := reader.dataset(job, rehearsed=True))
    with suppress(ImportError):
        import_mlflow()
    listener.say("Timing a few images and steps.")
    with ExitStack() as scratch:
        folder = scratch.enter_context(scratch_folder())
        sampling = SamplingExecutor(executor, scratch)
        # The images have now been checked, which the job will find in the cache.
        once = {"reading": time.perf_counter() - began - stopwatch.seconds.get(CHECKING, 0)}
        before, prepared = sampling.clock(), stages.prepare(job, dataset, Workspace(sampling))
        once["encoding"] = sampling.clock() - before
        before, backend = sampling.clock(), load_model(job, None).backend
        # An export loads the model, and then what it wrote.
        export = 2 * (sampling.clock() - before)
        model_bytes = sum(weight.nbytes for weight in backend.module.parameters())
        sampler = Sampler(sampling, prepared, folder)
        training = sampler.training() if job.train.epochs else None
        costs, written = sampler.judging(training.trained if training else Trained())
        costs["report"][0] += export
        row = prepared.layer_means(np.arange(1), prepared.frozen_layers).nbytes + 4 * backend.embedding_size
        features = FEATURE_COPIES * len(dataset) * row

    def total(runs: list[Run], comparisons: float = 0) -> dict[str, Any]:
        phases = (
            once | _phases(runs, reader, training, costs) | {"comparing": comparisons * costs["compare"][0]}
        )
        exported = sum(run.last_stage == "export" for run in runs)
        kept = written + (training.checkpoint_bytes if training else 0)
        return {
            "runs": len(runs),
            "seconds": float(sum(phases.values())),
            "phases": {name: float(seconds) for name, seconds in phases.items() if seconds},
            "folder_bytes": int(len(runs) * kept + exported * model_bytes),
        }

    study = Study(RunFolder(folder), override_job(job, CONTROL), job, folds_of(job, dataset), arms_of(job))
    runs = [*study.all_judged_runs(), *(study.final_run(arm) for arm in study.names if study.folds)]
    # One split of one seed was timed. Folds pool their test rows.
    comparisons = (len(study.names) - 1) * job.comparison.seeds * (len(study.folds) or 1)
    workers = executor.workers(job)
    stepping = training.peak_bytes if training else 0
    on_gpus = workers["device"] == "cuda"
    return {
        "rows": len(dataset),
        "workers": workers,
        "train": total([Run(job, RunFolder(folder))]),
        "study": total(runs, comparisons),
        "cache": {"folder": str(cache_folder()), "added_bytes": sampling.cache_bytes, "limit": size_limit()},
        "memory_bytes": {
            "driver": peak_memory_bytes(torch.device("cpu")) + features,
            "worker": int(max(sampling.worker_bytes + features, stepping * (not on_gpus))),
            **({"gpu": int(stepping)} if on_gpus and stepping else {}),
        },
        "warnings": warnings,
    }


def _phases(
    runs: list[Run], workspace: Workspace, training: TrainingCost | None, costs: dict[str, Cost]
) -> dict[str, float]:
    """What runs share is counted once."""
    room, seconds, trained = (
        workspace.executor.room([run.job for run in runs]),
        defaultdict[str, float](float),
        set(),
    )

    def add(phase: str, cost: Cost) -> None:
        clock, waited, worked = cost
        seconds[phase] += clock if room == 1 else clock - waited + worked / room

    for run in runs:
        job, data = run.job, run.job.data
        towers = job.train, job.model, job.fairness.strength_in_training, data.hold_out, data.inner_hold_out
        if repr(towers) not in trained:
            trained.add(repr(towers))
            if training and job.train.epochs:
                seconds["training"] += training.seconds(job, workspace.dataset(job)) / room
            add("embedding", costs["embed"])
        # The control's head is the one that the others start from.
        if run.details.get("role") != "control":
            add("heads", costs["heads"])
        add("scoring", costs["intervals" if run.last_stage == "export" else "score"])
        if run.last_stage == "export":
            add("exporting", costs["report"])
    return dict(seconds)
