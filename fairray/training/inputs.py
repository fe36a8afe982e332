"""What the towers read for given rows: pixels and tokens, or a frozen tower's cached features."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from fairray.data.images import ImageStore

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

    def files(self) -> list[Path]:
        return [source.path for source in (self.images, self.texts) if isinstance(source, CachedFeatures)]

    def relocated(self, cache: Path) -> "Inputs":
        def moved(source):  # type: ignore[no-untyped-def]
            cached = isinstance(source, CachedFeatures)
            return replace(source, path=cache.joinpath(*source.path.parts[-2:])) if cached else source

        return replace(self, images=moved(self.images), texts=moved(self.texts))

    def take(self, rows: np.ndarray) -> "Inputs":
        return replace(self, images=self.images.take(rows), text_ids=self.text_ids[rows])
