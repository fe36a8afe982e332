"""Stage 2: the workers fine-tune the towers under DDP. The result is the run's checkpoints and history."""

import json
import os
import shutil
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from fairray.config import Job, settings_that_matter
from fairray.experiments.listener import Listener, following
from fairray.experiments.recovery import rewind
from fairray.experiments.stages.preparation import Prepared, embedded_on_workers
from fairray.experiments.workspace import Run, Workspace
from fairray.model.notes import NoteScorer
from fairray.storage.checkpoints import CheckpointStore, Progress
from fairray.storage.files import atomically
from fairray.storage.folder import RunFolder
from fairray.training.batches import Batches
from fairray.training.checkpoints import Checkpoints
from fairray.training.probes import ProbeTask, fit_note_scorer
from fairray.training.worker import TrainingTask, train_towers

HEAD_KEYS = ("fairness.method", "fairness.head", "fairness.lambda", "fairness.max_loss")
# With no penalty in training, these change only the distances that its history shows.
PENALTY_KEYS = ("fairness.epsilon", "fairness.over_groups")
# A study's runs with one seed and fold follow each other, but a search's trials are many runs apart.
REMEMBERED = 1000


@dataclass(frozen=True)
class Trained:
    """`folder` is that of the run which did the training. It is None if the towers stay as they came."""

    folder: RunFolder | None = None
    progress: Progress = field(default_factory=Progress)
    stopped: bool = False
    # As they were before training.
    notes: NoteScorer | None = None

    def weights(self) -> dict[str, Tensor] | None:
        """Those that trained, as they were at the selected epoch."""
        if self.folder is None:
            return None
        return Checkpoints(CheckpointStore(self.folder.checkpoint_folder)).load_epoch(
            self.progress.best_epoch
        )


def train(run: Run, prepared: Prepared, workspace: Workspace, listener: Listener) -> Trained:
    """Runs that differ only in their heads train once between them."""
    job, folder = run.job, run.folder
    if not job.train.epochs:
        return Trained()
    here = partial(_train_here, run, prepared, workspace, listener)
    if run.stop_after:
        return here()
    settings = _training_settings(job)

    def first() -> Trained:
        if not _has_begun(folder) and (twin := _finished_twin(folder, settings, workspace)):
            _share_training(twin, folder)
        return here()

    trained = workspace.once("trained", (settings, prepared.dataset.fingerprint()), first, keep=REMEMBERED)
    if trained.folder and trained.folder != folder:
        if _has_begun(folder):
            return here()
        _share_training(trained.folder, folder)
    return trained


def _has_begun(folder: RunFolder) -> bool:
    return any(folder.checkpoint_folder.glob("step-*"))


def _finished_twin(folder: RunFolder, settings: str, workspace: Workspace) -> RunFolder | None:
    rows = folder.summary().fingerprint
    alike = (of for of in workspace.finished.copy() if of.summary().fingerprint == rows and _has_begun(of))
    return next((of for of in alike if _training_settings(of.job()) == settings), None)


def _share_training(source: RunFolder, folder: RunFolder) -> None:
    # The history first: a checkpoint vouches for the steps before it.
    with atomically(folder.history_file) as scratch:
        shutil.copyfile(source.history_file, scratch)
    with atomically(folder.checkpoint_folder) as scratch:
        shutil.copytree(source.checkpoint_folder, scratch, copy_function=_linked)
    folder.note(f"It shares the training of {source.summary().name}.")


def _linked(source: str, target: str) -> None:
    """A checkpoint is never rewritten, and takes gigabytes. Some file systems have no links."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _train_here(run: Run, prepared: Prepared, workspace: Workspace, listener: Listener) -> Trained:
    job, folder = run.job, run.folder
    checkpoints = CheckpointStore(folder.checkpoint_folder, job.checkpoints.keep)
    notes = _first_notes(prepared, workspace) if job.learns_notes else None
    batches, stopped = Batches(job, prepared.dataset, prepared.inputs), False
    if (saved_step := rewind(folder, checkpoints, batches.steps_per_epoch)) < batches.steps:
        task = TrainingTask(
            job,
            folder,
            checkpoints,
            prepared.dataset,
            prepared.inputs,
            prepared.encoder.with_notes(notes),
            run.stop_after,
        )
        checkpoints.clear_request()
        workspace.training.add(checkpoints)
        try:
            with following(folder, listener, saved_step, batches.steps):
                stopped = workspace.executor.on_group(train_towers, task, job, folder)
        finally:
            workspace.training.remove(checkpoints)
    return Trained(folder, checkpoints.latest(), stopped, notes)


def _first_notes(prepared: Prepared, workspace: Workspace) -> NoteScorer:
    assert prepared.frozen
    rows = prepared.dataset.rows_of("train")
    images = embedded_on_workers(prepared.frozen, prepared.frozen.encoder, None, rows, workspace).images
    task = ProbeTask(prepared.job, prepared.dataset.take(rows), images)
    return workspace.executor.on_cores(fit_note_scorer, [task], prepared.job)[0]


def _training_settings(job: Job) -> str:
    only_shown = job.refits and not job.fairness.training_lambda
    idle = (*HEAD_KEYS, *PENALTY_KEYS * only_shown)
    settings = {key: value for key, value in settings_that_matter(job).items() if key not in idle}
    return json.dumps(settings | {"fairness.training_lambda": job.fairness.strength_in_training}, default=str)
