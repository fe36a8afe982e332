"""A step's global batch, and this worker's shard of it."""

from collections.abc import Generator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fairray import distributed
from fairray.config import Job
from fairray.data.dataset import Dataset
from fairray.data.sampler import StratifiedSampler, strata_of
from fairray.training.inputs import CachedFeatures, Inputs, Source
from fairray.training.prefetch import parallel_reader, read_ahead


@dataclass(frozen=True)
class Batch:
    """Every worker knows the global batch's labels and groups, so only embeddings need be gathered."""

    step: int
    # The share of the run that this step completes.
    progress: float
    # This worker's shard, pixels still in 8 bits. Each distinct text is there once; indices say whose it is.
    images: Tensor
    texts: Tensor
    text_index: np.ndarray
    prompt_index: np.ndarray
    # The global batch.
    text_ids: np.ndarray
    labels: np.ndarray
    groups: dict[str, np.ndarray]
    strata: np.ndarray
    weights: np.ndarray


class Batches:
    def __init__(self, job: Job, dataset: Dataset, inputs: Inputs) -> None:
        self._inputs = inputs
        self._rows = dataset.rows_of("train")
        self._labels = dataset.labels.codes if dataset.labels else np.full(len(dataset), -1)
        self._groups = {name: dataset.attributes[name].codes for name in job.fairness.attributes}
        self._strata = strata_of(job, dataset)
        self._sampler = StratifiedSampler(
            self._strata, job.train.batch_size, job.train.seed, balanced=job.train.sampling == "balanced"
        )
        self.stratum_count = int(self._strata.max()) + 1
        self.steps_per_epoch = self._sampler.steps_per_epoch
        self.steps = self.steps_per_epoch * job.train.epochs

    def starting_at(self, step: int, device: torch.device) -> Generator[Batch, None, None]:
        steps = range(step, self.steps)
        if isinstance(self._inputs.images, CachedFeatures):  # Too quick to be worth a thread.
            yield from map(self.at, steps)
            return
        with parallel_reader(self._inputs.images.read, device) as images:
            yield from read_ahead(partial(self.at, images=images), steps)

    def at(self, step: int, images: Source | None = None) -> Batch:
        draw = self._sampler.draw(step)
        rows = self._rows[draw.rows]
        own, text_ids = distributed.own_shard(len(rows)), self._inputs.training_text_ids(rows, step)
        shard = rows[own]
        wanted_texts = np.concatenate([text_ids[own], self._inputs.prompt_ids])
        distinct_texts, index = np.unique(wanted_texts, return_inverse=True)
        return Batch(
            step=step,
            progress=(step + 1) / self.steps,
            images=images(shard) if images else torch.from_numpy(self._inputs.images.read(shard)),
            texts=self._inputs.texts(distinct_texts),
            text_index=index[: len(shard)],
            prompt_index=index[len(shard) :],
            text_ids=text_ids,
            labels=self._labels[rows],
            groups={name: codes[rows] for name, codes in self._groups.items()},
            strata=self._strata[draw.rows],
            weights=draw.weights,
        )
