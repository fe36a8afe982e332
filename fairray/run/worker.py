"""What each worker does: train, validate after each epoch, keep checkpoints, then score the splits."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from fairray import distributed
from fairray.config import Job
from fairray.data.dataset import Dataset
from fairray.errors import RunError
from fairray.evaluation import Predictions, audit
from fairray.files import enough_space
from fairray.folder import RunFolder
from fairray.model.encoder import DualEncoder
from fairray.run.scoring import Scored, score_split, threshold_for
from fairray.training.batches import Batches
from fairray.training.checkpoint_store import CheckpointStore, Progress
from fairray.training.checkpoints import Checkpoints
from fairray.training.embedding import Embedder
from fairray.training.inputs import Inputs
from fairray.training.loop import Step, training_steps
from fairray.training.loss import Objective
from fairray.training.optimizer import create_optimizer


@dataclass(frozen=True)
class Plan:
    """All that a worker needs. The first worker asks `stop_after` after each epoch whether to end there."""

    job: Job
    folder: RunFolder
    checkpoints: CheckpointStore
    dataset: Dataset
    inputs: Inputs
    encoder: DualEncoder
    stop_after: Callable[[int], bool] | None = None

    def without_test_split(self) -> "Plan":
        """Workers that are not to open the test split never receive its rows."""
        rows = self.dataset.rows_of("train", "validation")
        return replace(self, dataset=self.dataset.take(rows), inputs=self.inputs.take(rows))


@dataclass(frozen=True)
class Outcome:
    """The selected model's scores by split, and the untouched model's."""

    progress: Progress
    stopped: bool
    selected: dict[str, Scored]
    initial: dict[str, Predictions]


def work(plan: Plan, device: torch.device) -> Outcome:
    worker = _Worker(plan, device)
    try:
        with enough_space():
            try:
                stopped = worker.train() if plan.job.train.epochs else False
            finally:
                worker.checkpoints.wait()
        return worker.score(stopped)
    except FloatingPointError as error:
        saved = plan.checkpoints.latest().step
        kept = f"The checkpoint of step {saved} is kept" if saved else "No checkpoint had been written"
        raise RunError(
            f"stopped after step {worker.progress.step}: {error}. {kept}. "
            "Lower train.learning_rate or fairness.lambda, and train into a new folder."
        ) from None


class _Worker:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan, self.job, self.device = plan, plan.job, device
        self.encoder = plan.encoder.copy_to(device)
        self.embedder = Embedder(plan.job, self.encoder, plan.inputs)
        self.checkpoints = Checkpoints(plan.checkpoints)
        self.progress = Progress()
        self.writes = distributed.rank() == 0

    def train(self) -> bool:
        """Train from the last checkpoint on. Returns whether the run was stopped early."""
        batches = Batches(self.job, self.plan.dataset, self.plan.inputs)
        objective = Objective(self.job, self.embedder, batches.stratum_count).to(self.device)
        optimizer = create_optimizer(self.encoder, self.job.train)
        self.progress = self.checkpoints.restore(objective, optimizer)
        if self.writes:
            self.plan.folder.rewind_history(self.progress.step)
            self.plan.folder.note(_start_line(self.progress.step, batches.steps))
        every, saved_at = self.job.checkpoints, time.monotonic()
        for step in training_steps(objective, optimizer, batches, self.job.train, self.progress.step):
            self._record(step)
            if step.ends_epoch:
                self._validate(step)
            due = time.monotonic() - saved_at >= every.seconds or (
                every.steps and not step.number % every.steps
            )
            if self.writes and (due or step.ends_epoch):
                new_best = self.progress.best_epoch == step.epoch
                self.checkpoints.save(self.progress, objective, optimizer, new_best=new_best)
                saved_at = time.monotonic()
            if step.ends_epoch and self._told_to_stop(step.epoch):
                return True
        return False

    def score(self, stopped: bool) -> Outcome:
        dataset = self.plan.dataset
        splits = [split for split in ("validation", "test") if len(dataset.rows_of(split))]
        self.progress = distributed.from_first_worker(self.progress)
        if self.progress.best_epoch:
            self.encoder.load_trainable(self.checkpoints.load_epoch(self.progress.best_epoch))
        selected = {split: self._score(split) for split in splits + ["train"] * self.job.evaluation.probe}
        initial = selected
        if self.progress.best_epoch:
            self.encoder.load_trainable(self.plan.encoder.trainable())
            initial = {split: self._score(split) for split in splits}
        return Outcome(
            self.progress, stopped, selected, {split: initial[split].predictions for split in splits}
        )

    def _score(self, split: str) -> Scored:
        return score_split(self.embedder, self.plan.dataset, self.plan.inputs, split)

    def _record(self, step: Step) -> None:
        self.progress.step = step.number
        self.progress.unconverged_steps += not step.converged and self.job.fairness.lambda_ > 0
        attributes = self.plan.dataset.attributes
        distances = {
            name: {attributes[name].names[code]: distance for code, distance in sorted(groups.items())}
            for name, groups in step.distances.items()
        }
        self._append(
            "step",
            step,
            metrics={**step.metrics, "unconverged": int(not step.converged)},
            distances=distances,
        )

    def _validate(self, step: Step) -> None:
        predictions = self._score("validation").predictions
        if not self.writes:
            return
        figures = audit(predictions, threshold_for(self.job, predictions), resamples=0)
        merit = _merit(self.job, figures, step.epoch)
        best = self.progress.best_merit
        if best is None or (merit is not None and merit > best):
            self.progress.best_epoch, self.progress.best_merit = step.epoch, merit
        self._append("epoch", step, validation=figures, best_epoch=self.progress.best_epoch)

    def _append(self, kind: str, step: Step, **content: Any) -> None:
        if self.writes:
            self.plan.folder.append_history(
                {"kind": kind, "step": step.number, "epoch": step.epoch, **content}
            )

    def _told_to_stop(self, epoch: int) -> bool:
        if self.plan.stop_after is None or epoch == self.job.train.epochs:
            return False
        return distributed.from_first_worker(self.writes and self.plan.stop_after(epoch))


def _start_line(step: int, steps: int) -> str:
    workers = distributed.worker_count()
    place = f"{'Resuming' if step else 'Starting'} at step {step:,} of {steps:,}"
    return f"{place}, on {workers} worker{'s' * (workers > 1)}."


def _merit(job: Job, figures: dict[str, Any], epoch: int) -> float | None:
    """What selects the epoch; None for one that is kept only for want of another."""
    if job.evaluation.select == "last":
        return epoch
    if figures["collapsed"]:
        return None
    source = (
        figures
        if job.evaluation.select in ("auc", "recall")
        else figures["attributes"][job.comparison.attribute]
    )
    return source[str(job.evaluation.select)]
