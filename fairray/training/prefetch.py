"""Reads a step's inputs, and moves them to the device, while the step before it is computed."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fairray.training.inputs import Source

T = TypeVar("T")
MAX_THREADS = 8
ROWS_A_TASK = 64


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
