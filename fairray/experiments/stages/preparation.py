"""Stage 1: load the model, and have the workers put what its towers will read into the cache."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from fairray.config import Job
from fairray.data.dataset import Dataset
from fairray.data.long_texts import long_text_shares, long_text_warnings
from fairray.errors import UserError
from fairray.evaluation.head import Head, head_for
from fairray.experiments.listener import Listener, counted_by_workers
from fairray.experiments.stages.inputs import InputMaker
from fairray.experiments.workspace import Workspace, data_key
from fairray.model.blocks import BlockBody
from fairray.model.encoder import DualEncoder
from fairray.model.layers import Layer
from fairray.model.loading import load_backend
from fairray.model.trainable import TrainableModel
from fairray.storage.folder import RunFolder
from fairray.storage.migrations import job_as_begun
from fairray.training.embedded import EmbeddedRows, EmbeddingTask, embed_rows
from fairray.training.encoding import LAYERS
from fairray.training.inputs import CachedFeatures, HiddenStates, Inputs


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
    # Beside towers that train under a stacked head: the same model, wholly frozen.
    frozen: "Prepared | None" = None
    # The first image blocks, which training leaves as they are.
    frozen_blocks: int = 0

    @property
    def frozen_layers(self) -> list[Layer]:
        """Those that a head can read, and that no training changes."""
        images = (self.frozen or self).inputs.images
        layers = images.layers if isinstance(images, CachedFeatures) else ()
        return [layer for layer in layers if layer.block <= self.frozen_blocks]

    def layer_means(self, rows: np.ndarray, layers: Sequence[Layer]) -> np.ndarray:
        """Side by side, as a head reads them after the embedding."""
        if not layers:
            return np.empty((len(rows), 0), np.float32)
        images = (self.frozen or self).inputs.images
        assert isinstance(images, CachedFeatures)
        return images.cached.read(rows, LAYERS)[:, [*map(images.layers.index, layers)]].reshape(len(rows), -1)


def prepare(
    job: Job,
    dataset: Dataset,
    workspace: Workspace,
    folder: RunFolder | None = None,
    head: Head | None = None,
) -> Prepared:
    head = head or head_for(job)
    if not (job.learns or job.evaluation.probe):
        dataset = dataset.take(dataset.rows_of("validation", "test"))
    seed, train = job.train.seed if job.model.has_random_weights else None, job.train
    recipe = train.contrastive, train.epochs, bool(train.augment), train.layer_decay < 1, job.stacks
    training = recipe if train.epochs else None
    layers = tuple(head.layers if head else ())
    key = data_key(job), job.towers.model_dump_json(), seed, training, layers, dataset.positions.tobytes()
    whole = workspace.once(
        "prepared", key, partial(_prepare_all_rows, job, dataset, layers, workspace, folder), keep=2
    )
    rows = dataset.rows_of("train", "validation", *["test"] * job.evaluation.test)
    inputs = whole.inputs.take(rows)
    assert inputs.windows
    inputs = replace(inputs, windows=replace(inputs.windows, seed=train.seed))
    own: dict[str, Any] = {"job": job, "dataset": dataset.take(rows), "key": (key, rows.tobytes())}
    frozen = whole.frozen and replace(whole.frozen, inputs=whole.frozen.inputs.take(rows), **own)
    return replace(whole, head=head, inputs=inputs, frozen=frozen, **own)


def embedded_on_workers(
    prepared: Prepared,
    encoder: DualEncoder,
    weights: Mapping[str, Tensor] | None,
    rows: np.ndarray,
    workspace: Workspace,
) -> EmbeddedRows:
    job, executor = prepared.job, workspace.executor
    task = partial(EmbeddingTask, job, encoder, weights, prepared.inputs)
    if not (encoder.image.body or encoder.text.body):
        # Only projections are left to compute.
        return executor.on_cores(embed_rows, [task(rows)], job)[0]
    parts = np.array_split(rows, min(executor.worker_count(job), len(rows)))
    listener = workspace.listener if encoder.image.body else Listener()
    with counted_by_workers(listener, "Embedding images", len(rows)) as advance:
        tasks = [task(part, advance) for part in parts]
        return EmbeddedRows.joined(executor.on_workers(embed_rows, tasks, job))


def load_model(job: Job, folder: RunFolder | None) -> TrainableModel:
    backend = load_backend(job.model, job.train.seed)
    if folder:
        job = job_as_begun(job, folder.path, backend.config, backend.preprocessing.settings)
    contrastive = job.train.contrastive if job.train.epochs else None
    return TrainableModel(backend, job.towers, None if contrastive == "notes" else contrastive)


def _prepare_all_rows(
    job: Job, dataset: Dataset, layers: Sequence[Layer], workspace: Workspace, folder: RunFolder | None
) -> Prepared:
    executor = workspace.executor
    with workspace.one_at_a_time:
        model = load_model(job, folder)
        if job.train.layer_decay < 1:
            model.count_blocks()
        maker = InputMaker(job, dataset, model, partial(executor.fill, job), workspace.listener, layers)
        inputs = maker.inputs()
        # A GPU computes a tower's first blocks about as fast as a disk gives the result.
        if job.train.epochs and executor.device(job) == "cpu":
            inputs = maker.with_hidden_states(inputs)
        body, frozen = model.image_body, None
        frozen_blocks = body.first_trained_block() if isinstance(body, BlockBody) else 0
        if job.train.epochs and job.train.token_dropout and not isinstance(body, BlockBody):
            raise UserError("train.token_dropout needs an image tower that is a plain transformer; remove it")
        if job.train.epochs and job.stacks:
            untrained = job.model_copy(update={"train": job.train.model_copy(update={"epochs": 0})})
            states = (inputs.images, frozen_blocks) if isinstance(inputs.images, HiddenStates) else None
            maker = replace(maker, job=untrained, model=load_model(untrained, folder))
            frozen = Prepared(job, dataset, maker.inputs(states), maker.model.encoder, [], {})
    assert inputs.windows
    long_texts = long_text_shares(dataset, inputs.windows, job.data.long_texts, job.tracking.smallest_group)
    warnings = [*model.warnings, *long_text_warnings(long_texts)]
    details = {"contrastive": "notes" if job.learns_notes else model.contrastive, "long_texts": long_texts}
    return Prepared(
        job, dataset, inputs, model.encoder, warnings, details, frozen=frozen, frozen_blocks=frozen_blocks
    )
