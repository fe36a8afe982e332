"""Reads a step's inputs, and moves them to the device, while the step before it is computed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from fairray.training.inputs import Source

T = TypeVar("T")
MAX_THREADS = 12
ROWS_A_TASK = 16


def reading_threads() -> int:
    """Threads suffice, because decoding and copying release Python's lock."""
    return min(torch.get_num_threads(), MAX_THREADS)


def read_ahead(read: Callable[[Any], T], keys: Iterable[Any], threads: int) -> Iterator[T]:
    """`read(key)` for each key, in order, with `threads` more of them under way."""
    with _pool(threads) as pool:
        pending: deque[Future[T]] = deque()
        for key in keys:
            pending.append(pool.submit(read, key))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def parallel_reader(source: Source, device: torch.device) -> Iterator[Source]:
    """`source`, read by several threads. A GPU gets it from pinned memory, on a stream of its own."""
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    user = torch.cuda.current_stream(device) if stream else None

    def read(pool: ThreadPoolExecutor, rows: np.ndarray) -> Tensor:
        first = source(rows[:1])
        with torch.cuda.stream(stream) if stream else nullcontext():
            whole = torch.empty(len(rows), *first.shape[1:], dtype=first.dtype, pin_memory=bool(stream))
            whole[:1] = first
            spans = [slice(start, start + ROWS_A_TASK) for start in range(1, len(rows), ROWS_A_TASK)]
            list(pool.map(lambda span: whole[span].copy_(source(rows[span])), spans))
            whole = whole.to(device, non_blocking=True)
        if stream and user:
            whole.record_stream(user)
            stream.record_event().synchronize()
        return whole

    with _pool(reading_threads()) as pool:
        yield partial(read, pool)


def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "fairray-read", initializer=_compute_alone, initargs=(_openmp(),))


def _compute_alone(openmp: ThreadpoolController) -> None:
    """Or each reader would start a team of torch threads. Unlike torch's, this limit is the caller's own."""
    torch.get_num_threads()  # A thread's first call of torch sets the limit, so it must come before ours.
    openmp.limit(limits=1)


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
