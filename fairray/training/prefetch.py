"""Reads a step's inputs while the one before it is computed."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from fairray.errors import UserError
from fairray.training.inputs import Pixels, Source

T = TypeVar("T")


def read_ahead(read: Callable[[Any], T], keys: Sequence[Any], source: Source) -> Iterator[T]:
    """`read(key)` for each key; in other processes when `source` decodes images and cores are to spare."""
    spare_cores = min(torch.get_num_threads() - 2, 12) if sys.platform == "linux" else 0
    processes = max(spare_cores, 0) if isinstance(source, Pixels) and len(keys) > 1 else 0
    # A generator of its own keeps the loader from drawing on the one that dropout uses.
    loader: DataLoader = DataLoader(
        _Reader(read, keys),
        batch_size=None,
        num_workers=processes,
        collate_fn=_unchanged,
        generator=torch.Generator(),
    )
    for item in loader:
        if isinstance(item, UserError):
            raise item
        yield item


@dataclass(frozen=True)
class _Reader(torch.utils.data.Dataset):
    read: Callable[[Any], Any]
    keys: Sequence[Any]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Any:
        try:
            return self.read(self.keys[index])
        except UserError as error:
            # If raised, the loader would paste a traceback into the message.
            return error


def _unchanged(item: T) -> T:
    return item
