"""What the towers read for given rows: pixels and tokens, or a frozen tower's cached features."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import DataLoader

from fairray.data.images import ImageStore
from fairray.errors import UserError

T = TypeVar("T")
Source = Callable[[np.ndarray], Tensor]


@dataclass(frozen=True)
class Pixels:
    store: ImageStore
    names: np.ndarray
    transform: Callable[[Image], Tensor]

    def __call__(self, rows: np.ndarray) -> Tensor:
        return torch.stack([self.transform(self.store.load(name)) for name in self.names[rows]])

    def take(self, rows: np.ndarray) -> "Pixels":
        return replace(self, names=self.names[rows])


@dataclass(frozen=True)
class Tokens:
    tokens: np.ndarray
    lengths: np.ndarray

    def __call__(self, ids: np.ndarray) -> Tensor:
        return torch.from_numpy(self.tokens[ids, : self.lengths[ids].max()])


@dataclass(frozen=True)
class CachedFeatures:
    path: Path
    positions: np.ndarray

    def __call__(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(np.load(self.path, mmap_mode="r")[self.positions[rows]])

    def take(self, rows: np.ndarray) -> "CachedFeatures":
        return replace(self, positions=self.positions[rows])


@dataclass(frozen=True)
class Inputs:
    """`images` takes row numbers and `texts` takes text ids; texts with the same tokens have the same id."""

    images: Pixels | CachedFeatures
    texts: Tokens | CachedFeatures
    text_ids: np.ndarray
    prompt_ids: np.ndarray
    prompt_classes: np.ndarray

    def take(self, rows: np.ndarray) -> "Inputs":
        return replace(self, images=self.images.take(rows), text_ids=self.text_ids[rows])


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
