"""What the towers read for given rows: pixels and tokens, or a frozen tower's features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fairray.data.arrays import VALUES, read_rows
from fairray.data.long_texts import Windows
from fairray.training.device import send

Source = Callable[[np.ndarray], Tensor]


def normalized(levels: np.ndarray | Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """8-bit images, (rows, channels, height, width), as a model takes them."""
    pixels = torch.as_tensor(levels)
    centre, spread = send(torch.tensor([mean, std], dtype=torch.float32), pixels.device)[..., None, None]
    return pixels.float().div_(255).sub_(centre).div_(spread)


@dataclass(frozen=True)
class _Cached:
    """Row `i` is entry `positions[i]` of a file in the cache."""

    path: Path
    positions: np.ndarray

    def read(self, rows: np.ndarray) -> np.ndarray:
        return read_rows(self.path, VALUES, self.positions[rows])

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, positions=self.positions[rows])


@dataclass(frozen=True)
class Pixels(_Cached):
    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, rows: np.ndarray) -> Tensor:
        return normalized(self.read(rows), self.mean, self.std)


@dataclass(frozen=True)
class CachedFeatures(_Cached):
    def __call__(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self.read(rows))


@dataclass(frozen=True)
class Tokens:
    tokens: np.ndarray
    lengths: np.ndarray

    def __call__(self, ids: np.ndarray) -> Tensor:
        return torch.from_numpy(self.tokens[ids, : self.lengths[ids].max()])


@dataclass(frozen=True)
class Inputs:
    """`images` takes row numbers and `texts` takes text ids; texts with the same tokens have the same id.

    `text_ids` has the start of each row's text, which is what evaluation reads.
    """

    images: Pixels | CachedFeatures
    texts: Tokens | CachedFeatures
    text_ids: np.ndarray
    prompt_ids: np.ndarray
    prompt_classes: np.ndarray
    windows: Windows | None = None

    def training_text_ids(self, rows: np.ndarray, step: int) -> np.ndarray:
        """For a whole global batch, so that the windows do not depend on the number of workers."""
        return self.windows.draw(rows, step) if self.windows else self.text_ids[rows]

    def files(self) -> list[Path]:
        """All that a worker reads. Each is named for its content, and lies in a folder of the cache."""
        return [source.path for source in (self.images, self.texts) if isinstance(source, _Cached)]

    def relocated(self, cache: Path) -> "Inputs":
        """The same inputs, with `files()` under another cache."""

        def moved(source: Any) -> Any:
            if not isinstance(source, _Cached):
                return source
            return replace(source, path=cache / source.path.parent.name / source.path.name)

        return replace(self, images=moved(self.images), texts=moved(self.texts))

    def take(self, rows: np.ndarray) -> "Inputs":
        windows = self.windows and self.windows.take(rows)
        return replace(self, images=self.images.take(rows), text_ids=self.text_ids[rows], windows=windows)
