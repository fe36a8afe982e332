"""Takes a job through its stages on some of its rows, and finds what each stage would cost on all of them."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fairray.config import Job
from fairray.data.dataset import Dataset
from fairray.experiments import stages
from fairray.experiments.comparison import compare_runs
from fairray.experiments.lifecycle import claimed
from fairray.experiments.planning.sampling import ENOUGH_SECONDS, SamplingExecutor
from fairray.experiments.stages.preparation import Prepared
from fairray.experiments.stages.training import Trained
from fairray.experiments.workspace import Run, Workspace
from fairray.report.pages import write_run_report
from fairray.storage.folder import RunFolder

FEWEST_STEPS, MOST_STEPS = 3, 60
# Heads and audits are timed on so many rows and on a quarter of them, which tells what each row adds.
SAMPLED_ROWS = 4000
# A phase's seconds by the clock, those of them that the driver waits, and the workers' own, added up.
Cost = np.ndarray


@dataclass(frozen=True)
class TrainingCost:
    trained: Trained
    start_seconds: float
    step_seconds: float
    validation_seconds_a_row: float
    checkpoint_bytes: int
    # Of the GPU, if it trains on one.
    peak_bytes: float

    def seconds(self, job: Job, dataset: Dataset) -> float:
        steps = len(dataset.rows_of("train")) / job.train.batch_size
        validation = len(dataset.rows_of("validation")) * self.validation_seconds_a_row
        return self.start_seconds + job.train.epochs * (steps * self.step_seconds + validation)


class Sampler:
    def __init__(self, executor: SamplingExecutor, prepared: Prepared, folder: Path) -> None:
        self._executor, self._prepared, self._folder = executor, prepared, folder

    def training(self, steps: int = FEWEST_STEPS) -> TrainingCost:
        """One short epoch; and a longer one, if that was too short to time."""
        job, dataset = self._prepared.job, self._prepared.dataset
        job = job.model_copy(update={"train": job.train.model_copy(update={"epochs": 1})})
        sizes = {"train": steps * job.train.batch_size, "validation": steps * job.train.batch_size // 3}
        part = self._part(job, np.concatenate([_some(dataset.rows_of(of), sizes[of]) for of in sizes]))
        run, workspace = self._run(job, f"{steps}-steps"), Workspace(self._executor)
        with claimed(run.folder, job, part.dataset, "run", tracked=False):
            began = self._executor.clock()
            trained = stages.train(run, part, workspace, workspace.listener)
            seconds = self._executor.clock() - began
        *made, epoch = run.folder.history()
        gaps = np.diff([step.time for step in made])
        step_seconds = float(gaps.mean()) if len(gaps) else seconds
        longer = min(MOST_STEPS, int(2 * ENOUGH_SECONDS / step_seconds))
        if steps == FEWEST_STEPS and longer > 2 * steps and len(dataset.rows_of("train")) > sizes["train"]:
            return self.training(longer)
        validation = epoch.time - made[-1].time
        return TrainingCost(
            trained,
            max(0, seconds - len(made) * step_seconds - validation),
            step_seconds,
            validation / len(part.dataset.rows_of("validation")),
            size_of(run.folder.checkpoint_folder) * job.checkpoints.keep,
            1e9 * max(step.metrics.get("peak_memory_gb") or 0 for step in made),
        )

    def judging(self, trained: Trained) -> tuple[dict[str, Cost], float]:
        """The cost of each phase after training, and the bytes of what they write."""
        rows = len(self._prepared.dataset)
        if rows <= SAMPLED_ROWS:
            return self._judged(trained, rows)
        few, many = SAMPLED_ROWS // 4, SAMPLED_ROWS
        # What is paid only the first time must not count against the smaller sample.
        self._judged(trained, few // 2)
        (small, _), (large, written) = (self._judged(trained, size) for size in (few, many))
        further = (rows - many) / (many - few)
        costs = {name: cost + np.maximum(cost - small[name], 0) * further for name, cost in large.items()}
        return costs | {"report": large["report"]}, written * rows / many

    def _judged(self, trained: Trained, size: int) -> tuple[dict[str, Cost], float]:
        job, costs, workspace = self._prepared.job, dict[str, Cost](), Workspace(self._executor)
        part, run = self._part(job, _some(np.arange(len(self._prepared.dataset)), size)), self._run(job, size)

        @contextmanager
        def timed(name: str) -> Iterator[None]:
            before = self._reading()
            yield
            costs[name] = self._reading() - before

        with timed("embed"):
            embedded = stages.embed(part, trained, workspace)
        with timed("heads"):
            refit = stages.fit_head(part, embedded, workspace, {})
        with timed("score"), claimed(run.folder, job, part.dataset, "run", tracked=False):
            familiar = stages.fit_familiar(run, part, embedded, workspace)
            # The warnings on a run's training would read a history that this folder lacks.
            scored = part, Trained(trained.folder), embedded, refit, familiar, workspace
            stages.score(replace(run, last_stage="score"), *scored)
        with timed("intervals"):
            stages.score(run, *scored)
        run.folder.update_summary(status="finished")
        with timed("report"):
            write_run_report(run.folder)
        twin = RunFolder(shutil.copytree(run.folder.path, self._folder / f"{size}-twin"))
        with timed("compare"):
            compare_runs([run.folder], [twin], "test" if job.evaluation.test else "validation")
        return costs, size_of(run.folder.path)

    def _reading(self) -> Cost:
        return np.array([self._executor.clock(), self._executor.waited, self._executor.worked])

    def _run(self, job: Job, name: object) -> Run:
        return Run(job, RunFolder(self._folder / str(name)), tracked=False)

    def _part(self, job: Job, rows: np.ndarray) -> Prepared:
        def part(of: Prepared) -> Prepared:
            return replace(of, job=job, dataset=of.dataset.take(rows), inputs=of.inputs.take(rows))

        whole = self._prepared
        return replace(part(whole), frozen=whole.frozen and part(whole.frozen))


def _some(rows: np.ndarray, count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(rows)[: max(count, 2)])


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
