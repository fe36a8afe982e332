"""An executor that puts only a few rows through the towers, and whose clock runs as if it had done all."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial, update_wrapper
from typing import Any

import numpy as np
import torch

from fairray.config import Job
from fairray.data.row_cache import SHARD_ROWS, CachedRows, Filling, RowCache
from fairray.experiments.executor import Executor, Result, Work
from fairray.storage.files import scratch_folder
from fairray.storage.folder import RunFolder
from fairray.training.device import peak_memory_bytes
from fairray.training.embedded import EmbeddedRows, EmbeddingTask, embed_rows

# Larger and larger samples are timed, until one takes this long.
ENOUGH_SECONDS = 2
SAMPLES = (4, 4, 16, 64, *[SHARD_ROWS] * 4)


@dataclass(frozen=True)
class _Timing:
    """What a worker found. It took `spent` seconds, and would have taken `projected` for its whole task."""

    result: Any
    spent: float
    projected: float
    peak_bytes: int


class SamplingExecutor(Executor):
    """The rows that it skips get the values of others, which never enter the cache under their own keys."""

    def __init__(self, real: Executor, scratch: ExitStack) -> None:
        self.shared, self._real, self._scratch = real.shared, real, scratch
        self._skipped_seconds = 0.0
        # By the clock, how long the driver waited for workers; and the workers' own seconds, added up.
        self.waited = self.worked = 0.0
        self.cache_bytes = self.worker_bytes = 0

    def clock(self) -> float:
        return time.perf_counter() + self._skipped_seconds

    def device(self, job: Job) -> str:
        return self._real.device(job)

    def worker_count(self, job: Job) -> int:
        return self._real.worker_count(job)

    def fill(self, job: Job, filling: Filling) -> CachedRows:
        cache = RowCache(self._scratch.enter_context(scratch_folder()))
        parts = replace(filling, cache=cache).shared_among(self.worker_count(job))
        self._timed(self._real.on_workers, _time_filling, parts, job)
        found = cache.find(filling.keys)
        found = found.take(np.flatnonzero(found.shards >= 0))
        self.cache_bytes += sum(path.stat().st_size for path in found.paths) * len(filling.keys) // len(found)
        return found

    def on_workers(self, work: Work[Result], tasks: Sequence[Any], job: Job) -> list[Result]:
        timed = _time_embedding if work is embed_rows else _timing(work)
        return self._timed(self._real.on_workers, timed, tasks, job)

    def on_cores(self, work: Work[Result], tasks: Sequence[Any], job: Job) -> list[Result]:
        return self._timed(self._real.on_cores, _timing(work), tasks, job)

    def on_group(self, work: Work[Result], task: Any, job: Job, folder: RunFolder) -> Result:
        return self._real.on_group(work, task, job, folder)

    def _timed(
        self, run: Callable[..., list[_Timing]], work: Work[_Timing], tasks: Sequence[Any], job: Job
    ) -> list[Any]:
        began, timings = self.clock(), run(work, tasks, job)
        self._skipped_seconds += max(of.projected for of in timings) - max(of.spent for of in timings)
        self.waited += self.clock() - began
        self.worked += sum(of.projected for of in timings)
        self.worker_bytes = max(self.worker_bytes, *(of.peak_bytes for of in timings))
        return [of.result for of in timings]


def _timing(work: Work[Any]) -> Work[_Timing]:
    return update_wrapper(partial(_time_whole, work), work)


def _time_whole(work: Work[Any], task: Any, device: str) -> _Timing:
    began = time.perf_counter()
    return _finished(work(task, device), began, 0)


def _time_filling(filling: Filling, device: str) -> _Timing:
    began, done, seconds_a_row = time.perf_counter(), 0, 0.0
    compute = filling.start(filling.source, device)
    for number, size in enumerate(SAMPLES):
        if not len((sample := filling.take(np.arange(done, min(done + size, len(filling.keys))))).keys):
            break
        before = time.perf_counter()
        filling.cache.add(sample.keys, compute(sample.items, sample.keys))
        seconds = time.perf_counter() - before
        done, seconds_a_row = done + len(sample.keys), seconds / len(sample.keys)
        # The first sample warms the tower up.
        if number and seconds > ENOUGH_SECONDS:
            break
    return _finished(None, began, (len(filling.keys) - done) * seconds_a_row)


def _time_embedding(task: EmbeddingTask, device: str) -> _Timing:
    """Each call also sets the towers up, so a row's time is found from the difference between two."""
    began, seconds = time.perf_counter(), dict[int, float]()
    for size in (2, 2, 16, 128, 1024):
        before, few = time.perf_counter(), embed_rows(replace(task, rows=task.rows[:size]), device)
        seconds[len(few.rows)] = time.perf_counter() - before
        if max(seconds.values()) - seconds[min(seconds)] > ENOUGH_SECONDS:
            break
    fewest, most = min(seconds), max(seconds)
    seconds_a_row = max(seconds[most] - seconds[fewest], 0) / max(most - fewest, 1)
    whole = seconds[most] + (len(task.rows) - most) * seconds_a_row
    return _finished(_repeated(few, task), began, whole - (time.perf_counter() - began))


def _repeated(few: EmbeddedRows, task: EmbeddingTask) -> EmbeddedRows:
    rows = np.sort(task.rows)
    text_ids = np.unique(row_texts := task.inputs.text_ids[rows])
    images, texts = few.images[np.arange(len(rows)) % len(few.images)], few.texts[text_ids % len(few.texts)]
    return replace(few, rows=rows, images=images, text_ids=text_ids, texts=texts, row_texts=row_texts)


def _finished(result: Any, began: float, seconds_more: float) -> _Timing:
    spent = time.perf_counter() - began
    return _Timing(result, spent, spent + seconds_more, peak_memory_bytes(torch.device("cpu")))
