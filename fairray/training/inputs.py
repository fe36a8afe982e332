"""What the towers read for given rows: pixels and tokens, or what their frozen parts made of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fairray.data.long_texts import Windows
from fairray.data.row_cache import CachedRows
from fairray.model.layers import Layer
from fairray.objective.tensors import send

Source = Callable[[np.ndarray], Tensor]


def normalized(levels: np.ndarray | Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """8-bit images, (rows, channels, height, width), as a model takes them."""
    pixels = torch.as_tensor(levels)
    centre, spread = send(torch.tensor([mean, std], dtype=torch.float32), pixels.device)[..., None, None]
    return pixels.float().div_(255).sub_(centre).div_(spread)


@dataclass(frozen=True)
class _Cached:
    cached: CachedRows

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.cached.read(rows)

    def __call__(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self.read(rows))

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, cached=self.cached.take(rows))


@dataclass(frozen=True)
class Pixels(_Cached):
    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, rows: np.ndarray) -> Tensor:
        return normalized(self.read(rows), self.mean, self.std)


@dataclass(frozen=True)
class CachedFeatures(_Cached):
    """What a wholly frozen tower gives; of an image, also its `layers`."""

    layers: Sequence[Layer] = ()


@dataclass(frozen=True)
class Tokens:
    tokens: np.ndarray
    lengths: np.ndarray

    def __call__(self, ids: np.ndarray) -> Tensor:
        return torch.from_numpy(self.tokens[ids, : self.lengths[ids].max()])


@dataclass(frozen=True)
class HiddenStates(_Cached):
    """What a tower's frozen first blocks make of `source`. The tower takes either, with the same result."""

    source: Pixels | Tokens

    def read(self, rows: np.ndarray) -> np.ndarray:
        states = self.cached.read(rows)
        return states if isinstance(self.source, Pixels) else states[:, : self.source.lengths[rows].max()]

    def take(self, rows: np.ndarray) -> Self:
        assert isinstance(self.source, Pixels)
        return replace(self, cached=self.cached.take(rows), source=self.source.take(rows))


@dataclass(frozen=True)
class Inputs:
    """`images` takes row numbers and `texts` takes text ids; texts with the same tokens have the same id.

    `text_ids` has the start of each row's text, which is what evaluation reads.
    """

    images: Pixels | HiddenStates | CachedFeatures
    texts: Tokens | HiddenStates | CachedFeatures
    text_ids: np.ndarray
    prompt_ids: np.ndarray
    prompt_classes: np.ndarray
    windows: Windows | None = None

    def training_text_ids(self, rows: np.ndarray, step: int) -> np.ndarray:
        """For a whole global batch, so that the windows do not depend on the number of workers."""
        return self.windows.draw(rows, step) if self.windows else self.text_ids[rows]

    def files(self) -> list[Path]:
        """The shards that a worker reads."""
        sources = (self.images, self.texts)
        return [path for source in sources if isinstance(source, _Cached) for path in source.cached.paths]

    def without_hidden_states(self) -> "Inputs":
        """For a worker whose disk has no room for them."""

        def plain(source: Any) -> Any:
            return source.source if isinstance(source, HiddenStates) else source

        return replace(self, images=plain(self.images), texts=plain(self.texts))

    def relocated(self, cache: Path) -> "Inputs":
        """The same inputs, with `files()` under another cache."""

        def moved(source: Any) -> Any:
            if isinstance(source, HiddenStates):
                source = replace(source, source=moved(source.source))
            return (
                replace(source, cached=source.cached.relocated(cache))
                if isinstance(source, _Cached)
                else source
            )

        return replace(self, images=moved(self.images), texts=moved(self.texts))

    def take(self, rows: np.ndarray) -> "Inputs":
        windows = self.windows and self.windows.take(rows)
        return replace(self, images=self.images.take(rows), text_ids=self.text_ids[rows], windows=windows)
