"""One run, start to finish: check, prepare, hand over to the workers, write the results."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fairray.config import Job
from fairray.config.training import Model
from fairray.data.dataset import Dataset
from fairray.data.long_texts import long_text_shares, long_text_warnings
from fairray.data.manifest import load_dataset
from fairray.errors import UserError
from fairray.folder import RunFolder
from fairray.run.checking import check_dataset
from fairray.run.launcher import Launcher
from fairray.run.lifecycle import claimed, is_done
from fairray.run.listener import Listener, following

# What needs torch is imported late, so that a mistake in the job or the data is reported in a moment.
if TYPE_CHECKING:
    from fairray.model.trainable import TrainableModel
    from fairray.training.inputs import Inputs


@dataclass
class Runner:
    """Trains jobs one after another, and reads the data only once for those that share it.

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
        self,
        job: Job,
        folder: RunFolder,
        *,
        dataset: Dataset | None = None,
        stop_after: Callable[[int], bool] | None = None,
        tracked: bool = True,
        **details: Any,
    ) -> RunFolder:
        """Train `job` into `folder`, or resume it there. `details` go into the run's summary."""
        self.launcher.check(job)
        dataset = dataset or self.dataset(job, folder)
        warnings = check_dataset(job, dataset)
        if is_done(folder, job, dataset, "run"):
            self.listener.say(f"{folder} holds this run, finished.")
            return folder

        from fairray.run.delivery import deliver
        from fairray.run.worker import Plan
        from fairray.training.checkpoint_store import CheckpointStore

        began, checkpoints = time.time(), CheckpointStore(folder.checkpoint_folder, job.checkpoints.keep)
        saved_step = checkpoints.latest().step
        if folder.summary().get("steps") and not saved_step:
            raise UserError(
                f"{folder} has lost its checkpoints, so it would be trained anew; "
                "score its model with `fairray evaluate`, or choose another folder with --out"
            )
        for warning in warnings:
            self.listener.say(f"Warning: {warning}")
        model, inputs, steps = self.prepare(job, dataset, folder)
        details["contrastive"] = model.contrastive
        assert inputs.windows
        details["long_texts"] = long_text_shares(dataset, inputs.windows, job.data.long_texts)
        for warning in (*model.warnings, *long_text_warnings(details["long_texts"])):
            self.listener.say(f"Warning: {warning}")
            warnings.append(warning)
        plan = Plan(job, folder, checkpoints, dataset, inputs, model.encoder, stop_after)
        plan = plan if job.evaluation.test else plan.without_test_split()
        with claimed(folder, job, dataset, "run", tracked=tracked, warnings=warnings, **details):
            with following(folder, self.listener, saved_step, steps):
                outcome = self.launcher.launch(plan)
            deliver(plan, model, outcome, time.time() - began, brief=self.brief)
        return folder

    def prepare(
        self, job: Job, dataset: Dataset, folder: RunFolder | None = None
    ) -> tuple["TrainableModel", "Inputs", int]:
        """Load the model, fill the cache, and count the steps."""
        from fairray.model.loading import load_backend
        from fairray.model.trainable import TrainableModel
        from fairray.run.preparation import prepare_inputs
        from fairray.training.batches import Batches

        backend = load_backend(
            job.model, job.train.seed, first_rules=bool(folder and folder.model_rules() == 1)
        )
        model = TrainableModel(
            backend, _model_settings(job), job.train.contrastive if job.train.epochs else None
        )
        inputs = prepare_inputs(job, dataset, model, self.launcher.device(job), self.listener)
        return model, inputs, Batches(job, dataset, inputs).steps if job.train.epochs else 0


def _model_settings(job: Job) -> Model:
    """The towers of a model that is only scored are frozen, and so share the cached features."""
    frozen = {"train_image": "none", "train_text": "none"}
    return job.model if job.train.epochs else job.model.model_copy(update=frozen)
