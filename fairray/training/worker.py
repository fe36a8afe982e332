"""What each worker does: train, validate after each epoch, and keep checkpoints."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fairray.config import Job
from fairray.data.dataset import Dataset
from fairray.errors import RunError
from fairray.evaluation.auditing import audit
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.tasks import task_of
from fairray.model.encoder import DualEncoder
from fairray.model.kernels import speed_up_training
from fairray.objective import distributed
from fairray.results import Audit
from fairray.storage.checkpoints import CheckpointStore, Progress
from fairray.storage.files import enough_space
from fairray.storage.folder import RunFolder
from fairray.training.batches import Batches
from fairray.training.checkpoints import Checkpoints
from fairray.training.embedded import EmbeddedRows, decided
from fairray.training.embedding import Embedder
from fairray.training.inputs import Inputs
from fairray.training.loop import Backlog, Step, create_optimizer, training_steps
from fairray.training.memory import settle_micro_batch_size
from fairray.training.objective import Objective

# From another node, a question to the driver can take as long as a step.
ASKING_SECONDS = 0.5


@dataclass(frozen=True)
class TrainingTask:
    """All that a worker needs. The first worker asks `stop_after` after each epoch whether to end there."""

    job: Job
    folder: RunFolder
    checkpoints: CheckpointStore
    dataset: Dataset
    inputs: Inputs
    encoder: DualEncoder
    stop_after: Callable[[int], bool] | None = None


def train_towers(task: TrainingTask, device: str) -> bool:
    """Train from the last checkpoint on. Returns whether the run was stopped early."""
    worker = _Worker(task, torch.device(device))
    try:
        with enough_space("the run's folder"):
            try:
                return worker.train()
            finally:
                worker.checkpoints.wait()
    except FloatingPointError as error:
        saved = task.checkpoints.latest().step
        kept = f"The checkpoint of step {saved} is kept" if saved else "No checkpoint had been written"
        raise RunError(
            f"stopped after step {worker.progress.step}: {error}. {kept}. "
            "Lower train.learning_rate or fairness.lambda, and train into a new folder."
        ) from None


class _Worker:
    def __init__(self, task: TrainingTask, device: torch.device) -> None:
        self.task, self.job, self.device = task, task.job, device
        self.encoder = task.encoder.copy_to(device)
        speed_up_training(self.encoder)
        self.embedder = Embedder(task.job, self.encoder, task.inputs)
        self.checkpoints = Checkpoints(task.checkpoints)
        self.progress = Progress()
        self.writes = distributed.rank() == 0
        self._asked_at = 0.0

    def train(self) -> bool:
        if (settled := settle_micro_batch_size(self.embedder, self.job.train)) and self.writes:
            self.task.folder.note(settled)
        batches = Batches(self.job, self.task.dataset, self.task.inputs)
        objective = Objective(self.job, self.embedder, batches.stratum_count).to(self.device)
        optimizer = create_optimizer(objective, self.job.train)
        self.progress = self.checkpoints.restore(objective, optimizer)
        if self.writes:
            self.task.folder.rewind_history(self.progress.step)
            self.task.folder.note(_start_line(self.progress.step, batches.steps))
        every, saved_at, backlog = self.job.checkpoints, time.monotonic(), Backlog()
        for step in training_steps(objective, optimizer, batches, self.job.train, self.progress.step):
            due = time.monotonic() - saved_at >= every.seconds or (
                every.steps and not step.number % every.steps
            )
            requested = self.writes and self._is_checkpoint_requested()
            saves = bool(self.writes and (due or requested or step.ends_epoch))
            # Only weights whose step proved finite are validated or saved.
            for done in backlog.after(step, waits=saves or step.ends_epoch):
                self._record(done)
            if step.ends_epoch:
                self._validate(step)
            if saves:
                new_best = self.progress.best_epoch == step.epoch
                self.checkpoints.save(self.progress, objective, optimizer, new_best=new_best)
                saved_at = time.monotonic()
            if requested:
                self.checkpoints.wait()
                self.task.checkpoints.clear_request()
            if step.ends_epoch and self._told_to_stop(step.epoch):
                return True
        return False

    def _is_checkpoint_requested(self) -> bool:
        if time.monotonic() - self._asked_at < ASKING_SECONDS:
            return False
        self._asked_at = time.monotonic()
        return self.task.checkpoints.is_requested()

    def _record(self, step: Step) -> None:
        penalty = step.penalty
        self.progress.step = step.number
        self.progress.unconverged_steps += (
            not penalty.converged and self.job.fairness.strength_in_training > 0
        )
        attributes = self.task.dataset.attributes
        distances = {
            name: {attributes[name].names[code]: distance for code, distance in sorted(groups.items())}
            for name, groups in penalty.distances.items()
        }
        self._append(
            "step",
            step,
            metrics={**step.metrics, "unconverged": int(not penalty.converged)},
            distances=distances,
        )

    def _validate(self, step: Step) -> None:
        predictions = self._predictions()
        if not self.writes:
            return
        training, validation = (audit(of, resamples=0) for of in predictions)
        value, best = _selection_value(self.job, validation, step.epoch), self.progress.best_merit
        if best is None or (value is not None and value > best):
            self.progress.best_epoch, self.progress.best_merit = step.epoch, value
        self._append(
            "epoch", step, validation=validation, training=training, best_epoch=self.progress.best_epoch
        )

    def _predictions(self) -> list[Predictions]:
        """Of some training rows, and of validation. They are as many, so chance widens both gaps alike."""
        dataset = self.task.dataset
        train, validation = (dataset.rows_of(split) for split in ("train", "validation"))
        clusters = dataset.clusters[train]
        order = np.random.default_rng(0).permutation(clusters.max() + 1)[clusters].argsort(kind="stable")
        splits = {
            split: EmbeddedRows.by(self.embedder, rows, rough=True).zero_shot(
                task_of(self.job), dataset, rows
            )
            for split, rows in (("train", train[order[: len(validation)]]), ("validation", validation))
        }
        return list(decided(self.job, splits).values())

    def _append(self, kind: str, step: Step, **content: Any) -> None:
        if self.writes:
            self.task.folder.append_history(
                {"kind": kind, "step": step.number, "epoch": step.epoch, **content}
            )

    def _told_to_stop(self, epoch: int) -> bool:
        if self.task.stop_after is None or epoch == self.job.train.epochs:
            return False
        return distributed.from_first_worker(self.writes and self.task.stop_after(epoch))


def _start_line(step: int, steps: int) -> str:
    workers = distributed.worker_count()
    place = f"{'Resuming' if step else 'Starting'} at step {step:,} of {steps:,}"
    return f"{place}, on {workers} worker{'s' * (workers > 1)}."


def _selection_value(job: Job, validation: Audit, epoch: int) -> float | None:
    """The epoch with the highest is kept; one with None, only for want of another."""
    if job.evaluation.select == "last":
        return epoch
    return (
        None
        if validation.collapsed
        else validation.metric(str(job.evaluation.select), job.comparison.first_attribute)
    )
