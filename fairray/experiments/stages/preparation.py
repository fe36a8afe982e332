"""Stage 1: load the model, and have the workers put what its towers will read into the cache."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fairray.config import Job
from fairray.data.dataset import Dataset
from fairray.data.long_texts import long_text_shares, long_text_warnings
from fairray.evaluation.head import Head, head_for
from fairray.experiments.stages.inputs import InputMaker
from fairray.experiments.workspace import Workspace, data_key
from fairray.model.encoder import DualEncoder
from fairray.model.loading import load_backend
from fairray.model.trainable import TrainableModel
from fairray.storage.folder import RunFolder
from fairray.storage.migrations import job_as_begun
from fairray.training.inputs import Inputs


@dataclass(frozen=True)
class Prepared:
    """`encoder` is the untouched model, which runs share: whoever trains it takes a copy."""

    job: Job
    # Without the test rows, unless the job opens them.
    dataset: Dataset
    inputs: Inputs
    encoder: DualEncoder
    warnings: list[str]
    # For run.json.
    details: dict[str, Any]
    # Equal for runs that have the same model and rows, however those are split.
    key: Hashable = None
    # The one that came with a model which is only scored.
    head: Head | None = None


def prepare(job: Job, dataset: Dataset, workspace: Workspace, folder: RunFolder | None = None) -> Prepared:
    head = head_for(job)
    if not (job.learns or job.evaluation.probe):
        dataset = dataset.take(dataset.rows_of("validation", "test"))
    seed, train = job.train.seed if job.model.has_random_weights else None, job.train
    training = (train.contrastive, train.epochs, bool(train.augment)) if train.epochs else None
    key = data_key(job), job.towers.model_dump_json(), seed, training, dataset.positions.tobytes()
    whole = workspace.once(
        "prepared", key, partial(_prepare_all_rows, job, dataset, workspace, folder), keep=2
    )
    rows = dataset.rows_of("train", "validation", *["test"] * job.evaluation.test)
    inputs = whole.inputs.take(rows)
    assert inputs.windows
    inputs = replace(inputs, windows=replace(inputs.windows, seed=train.seed))
    return replace(
        whole, job=job, head=head, dataset=dataset.take(rows), inputs=inputs, key=(key, rows.tobytes())
    )


def load_model(job: Job, folder: RunFolder | None) -> TrainableModel:
    backend = load_backend(job.model, job.train.seed)
    if folder:
        job = job_as_begun(job, folder.path, backend.config, backend.preprocessing.settings)
    return TrainableModel(backend, job.towers, job.train.contrastive if job.train.epochs else None)


def _prepare_all_rows(job: Job, dataset: Dataset, workspace: Workspace, folder: RunFolder | None) -> Prepared:
    executor = workspace.executor
    with workspace.one_at_a_time:
        model = load_model(job, folder)
        maker = InputMaker(job, dataset, model, partial(executor.fill, job), workspace.listener)
        inputs = maker.inputs()
        # A GPU computes a tower's first blocks about as fast as a disk gives the result.
        if job.train.epochs and executor.device(job) == "cpu":
            inputs = maker.with_hidden_states(inputs)
    assert inputs.windows
    long_texts = long_text_shares(dataset, inputs.windows, job.data.long_texts, job.tracking.smallest_group)
    warnings = [*model.warnings, *long_text_warnings(long_texts)]
    details = {"contrastive": model.contrastive, "long_texts": long_texts}
    return Prepared(job, dataset, inputs, model.encoder, warnings, details)
