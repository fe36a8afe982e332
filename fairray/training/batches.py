"""A step's global batch and this worker's shard of it, read while the step before is computed."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fairray.config import Job
from fairray.data.dataset import Dataset
from fairray.data.sampler import StratifiedSampler, strata_of
from fairray.objective import distributed
from fairray.training.inputs import CachedFeatures, Inputs, Source
from fairray.training.probes import kinds_of

T = TypeVar("T")
MAX_THREADS = 8
ROWS_A_TASK = 64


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
    # Under `train.contrastive: notes`, each row's kind of note.
    kinds: np.ndarray | None = None


class Batches:
    def __init__(self, job: Job, dataset: Dataset, inputs: Inputs) -> None:
        self._inputs = inputs
        self._rows = dataset.rows_of("train")
        self._labels = np.full(len(dataset), -1) if (labels := dataset.label_codes) is None else labels
        self._groups = {name: groups.codes for name, groups in dataset.attributes.items()}
        self._kinds = kinds_of(dataset.take(self._rows))[0] if job.learns_notes else None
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
            kinds=None if self._kinds is None else self._kinds[draw.rows],
        )


def read_ahead(read: Callable[[Any], T], keys: Iterable[Any]) -> Iterator[T]:
    """`read(key)` for each key, in order, with the next one under way."""
    with ThreadPoolExecutor(1, "fairray-ahead") as pool:
        pending = []
        for key in keys:
            pending.append(pool.submit(read, key))
            if len(pending) > 1:
                yield pending.pop(0).result()
        if pending:
            yield pending.pop().result()


@contextmanager
def parallel_reader(source: Callable[[np.ndarray], np.ndarray], device: torch.device) -> Iterator[Source]:
    """`source`, read by several threads. A GPU gets it from pinned memory, on a stream of its own."""
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    user = torch.cuda.current_stream(device) if stream else None

    def read(pool: ThreadPoolExecutor, rows: np.ndarray) -> Tensor:
        if stream:
            # A new thread starts on GPU 0, where asking for its stream would open a context in every worker.
            torch.cuda.set_device(stream.device)
        first = torch.from_numpy(source(rows[:1]))
        with torch.cuda.stream(stream) if stream else nullcontext():
            whole = torch.empty(len(rows), *first.shape[1:], dtype=first.dtype, pin_memory=bool(stream))
            spans = [slice(start, start + ROWS_A_TASK) for start in range(0, len(rows), ROWS_A_TASK)]
            # NumPy copies without Python's lock; torch would start a team of threads for each reader.
            target = whole.numpy()
            list(pool.map(lambda span: np.copyto(target[span], source(rows[span])), spans))
            whole = whole.to(device, non_blocking=True)
        if stream and user:
            whole.record_stream(user)
            stream.record_event().synchronize()
        return whole

    with ThreadPoolExecutor(min(torch.get_num_threads(), MAX_THREADS), "fairray-read") as pool:
        yield partial(read, pool)
