"""One run, start to finish: check, prepare, train if there is any training, score, and write the outputs."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fairray.config import Job
from fairray.config.schema import Model
from fairray.data.dataset import Dataset
from fairray.data.long_texts import long_text_shares, long_text_warnings
from fairray.data.manifest import load_dataset
from fairray.errors import RunError, UserError
from fairray.experiments.checking import check_dataset
from fairray.experiments.lifecycle import claimed, is_done
from fairray.experiments.listener import Listener, following
from fairray.storage.checkpoints import CheckpointStore, Progress
from fairray.storage.folder import RunFolder

if TYPE_CHECKING:
    import torch

    from fairray.experiments.outputs import Run
    from fairray.experiments.worker import Outcome, Plan
    from fairray.model.trainable import TrainableModel
    from fairray.training.inputs import Inputs

# What needs torch is imported late, so that a mistake in the job or the data is reported in a moment.


class Launcher:
    """Where a run's workers live. This base class is `--local`: one worker, in this process."""

    def check(self, job: Job) -> None:
        """Refuse a job that can never fit."""

    def close(self) -> None:
        """End the workers."""

    def device(self, job: Job) -> "torch.device":
        import torch

        if job.cluster.device == "cuda" and not torch.cuda.is_available():
            raise UserError("cluster.device is cuda, but torch sees no GPU here; set it to cpu or auto")
        return torch.device("cuda" if job.cluster.device != "cpu" and torch.cuda.is_available() else "cpu")

    def launch(self, plan: "Plan") -> "Outcome":
        from fairray.experiments.worker import work

        return work(plan, self.device(plan.job))


@dataclass
class Runner:
    """Runs jobs one after another, and reads the data only once for those that share it.

    With `brief`, as for the trials of a search, a run gets no intervals, exported model or report.
    """

    launcher: Launcher
    listener: Listener = field(default_factory=Listener)
    brief: bool = False
    _loaded: tuple[Any, Dataset] | None = None

    def dataset(self, job: Job, folder: RunFolder | None = None) -> Dataset:
        """A model that cannot work is refused before the images are read, unless `folder` is done with it."""

        def check_model() -> None:
            if not (self.brief or (folder and folder.finished)):
                from fairray.model.rehearsal import rehearse

                rehearse(_model_settings(job))

        key = (job.data, job.data.classes, job.reported_attributes)
        if self._loaded is None or self._loaded[0] != key:
            self._loaded = (key, load_dataset(job, self.listener.stage, check_model))
        else:
            check_model()
        return self._loaded[1]

    def train(
        self, job: Job, folder: RunFolder, *, stop_after: Callable[[int], bool] | None = None, **details: Any
    ) -> RunFolder:
        """Train `job` into `folder`, or resume it there. `details` are for `claimed`."""
        self.launcher.check(job)
        dataset = self.dataset(job, folder)
        if not job.train.epochs:
            return self.evaluate(job, folder, dataset, **details)
        if self._is_done(job, folder, dataset):
            return folder
        checkpoints = CheckpointStore(folder.checkpoint_folder, job.checkpoints.keep)
        if not (saved_step := checkpoints.latest().step) and folder.summary().steps:
            raise UserError(
                f"{folder} has lost its checkpoints, so it would be trained anew; "
                "score its model with `fairray evaluate`, or choose another folder with --out"
            )
        with self._begun(job, folder, dataset, details) as run:
            from fairray.experiments.worker import Plan
            from fairray.training.batches import Batches
            from fairray.training.checkpoints import Checkpoints

            plan = Plan(job, folder, checkpoints, run.dataset, run.inputs, run.model.encoder, stop_after)
            with following(folder, self.listener, saved_step, Batches(job, run.dataset, run.inputs).steps):
                outcome = self.launcher.launch(plan)
            run.model.encoder.load_trainable(Checkpoints(checkpoints).load_epoch(outcome.progress.best_epoch))
            run.finish(outcome.scores, outcome.progress, stopped=outcome.stopped)
        return folder

    def evaluate(self, job: Job, folder: RunFolder, dataset: Dataset, **details: Any) -> RunFolder:
        """Score the job's model as it is, in this process: its towers are frozen, so little is left to do."""
        if not self._is_done(job, folder, dataset):
            with self._begun(job, folder, dataset, details) as run:
                from fairray.experiments.scoring import Scorer
                from fairray.training.embedding import Embedder

                embedder = Embedder(job, run.model.encoder.copy_to(self.launcher.device(job)), run.inputs)
                try:
                    run.finish(Scorer(job, run.dataset, embedder).score(), Progress())
                except FloatingPointError as error:
                    raise RunError(f"the model cannot score these images: {error}") from None
        return folder

    def prepare(
        self, job: Job, dataset: Dataset, folder: RunFolder | None = None
    ) -> tuple["TrainableModel", "Inputs"]:
        """Load the model, and fill the cache."""
        from fairray.experiments.preparation import prepare_inputs
        from fairray.model.loading import load_backend
        from fairray.model.trainable import TrainableModel

        backend = load_backend(
            job.model, job.train.seed, first_rules=bool(folder and folder.model_rules() == 1)
        )
        model = TrainableModel(
            backend, _model_settings(job), job.train.contrastive if job.train.epochs else None
        )
        return model, prepare_inputs(job, dataset, model, self.launcher.device(job), self.listener)

    def _is_done(self, job: Job, folder: RunFolder, dataset: Dataset) -> bool:
        if done := is_done(folder, job, dataset, "run"):
            self.listener.say(f"{folder} holds this run, finished.")
        return done

    @contextmanager
    def _begun(
        self, job: Job, folder: RunFolder, dataset: Dataset, details: dict[str, Any]
    ) -> Iterator["Run"]:
        began, warnings = time.time(), self._warn(check_dataset(job, dataset))
        model, inputs = self.prepare(job, dataset, folder)
        assert inputs.windows
        long_texts = long_text_shares(dataset, inputs.windows, job.data.long_texts)
        warnings += self._warn([*model.warnings, *long_text_warnings(long_texts)])
        # What is not to open the test split never receives its rows.
        rows = dataset.rows_of("train", "validation", *["test"] * job.evaluation.test)
        from fairray.experiments.outputs import Run

        with claimed(
            folder,
            job,
            dataset,
            "run",
            **details,
            warnings=warnings,
            contrastive=model.contrastive,
            long_texts=long_texts,
        ):
            yield Run(job, folder, dataset.take(rows), inputs.take(rows), model, began, self.brief)

    def _warn(self, warnings: list[str]) -> list[str]:
        for warning in warnings:
            self.listener.say(f"Warning: {warning}")
        return warnings


def _model_settings(job: Job) -> Model:
    """The towers of a model that is only scored are frozen, and so share the cached features."""
    frozen = {"train_image": "none", "train_text": "none"}
    return job.model if job.train.epochs else job.model.model_copy(update=frozen)
