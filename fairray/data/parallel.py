"""Work on many files at once. Threads suffice, as decoding and hashing release Python's lock."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
# Given a name and a total, it yields a function that counts finished units, as `Listener.stage` does.
Stage = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]

# Each thread may hold an image of the largest size.
MAX_THREADS = 8
PART_SIZE = 32


def no_progress(name: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
    return nullcontext(lambda units: None)


def in_parts(
    function: Callable[[Any], T], items: Sequence[Any] | np.ndarray, name: str, stage: Stage
) -> Iterator[list[T]]:
    """`function` of each item, in order, `PART_SIZE` at a time. Only a few parts are ever held."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(cores or 1, MAX_THREADS)
    pending: deque[Future[list[T]]] = deque()
    with stage(name, len(items)) as advance, ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(items), PART_SIZE):
            pending.append(pool.submit(list, map(function, items[start : start + PART_SIZE])))
            while len(pending) > (threads if start + PART_SIZE < len(items) else 0):
                yield (done := pending.popleft().result())
                advance(len(done))
