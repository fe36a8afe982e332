"""An image is *unfamiliar* if its embedding lies further from those that the model was fitted on than 99% of
theirs do, each measured without its own subject. In use, so is any picture of one colour.

The distance is Mahalanobis's, under a Gaussian that has up to 32 principal axes and is round in all other
directions. It keeps one axis for ten subjects at most, so that it describes no patient. A model with fewer
than 20 subjects flags nothing, and one with under 100 rows flags more than 1%.

`unfamiliar` is the share of rows that are flagged. They count in every other figure, by their scores.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairray.data.checks import BLANK_CONTRAST

FLAGGED_SHARE = 0.01
MOST_AXES, SUBJECTS_AN_AXIS, FEWEST_SUBJECTS = 32, 10, 20
FOLDS = 5
# Far above float32's rounding, which is all that a collapsed model's embeddings differ by.
LEAST_VARIANCE = 1e-10


@dataclass(frozen=True, eq=False)
class Familiarity:
    """`variances` are those along the `axes`, and `residual` is that in each other direction."""

    centre: Tensor
    axes: Tensor
    variances: Tensor
    residual: float
    limit: float = np.inf

    def coordinates(self, read: Tensor) -> Tensor:
        """Along the axes, in standard deviations. `read` begins with the embedding."""
        return self._centred(read) @ self.axes.T / self.variances.sqrt()

    def distances(self, read: Tensor) -> Tensor:
        centred = self._centred(read)
        beside = centred - centred @ self.axes.T @ self.axes
        return self.coordinates(read).square().sum(dim=1) + beside.square().sum(dim=1) / self.residual

    def flags(self, read: Tensor) -> Tensor:
        return self.distances(read) > self.limit

    def _centred(self, read: Tensor) -> Tensor:
        return read[:, : len(self.centre)] - self.centre

    def stored(self) -> dict[str, Any]:
        """Its key in fairray.json."""
        parts = vars(self).items()
        return {"familiarity": {name: of.tolist() if torch.is_tensor(of) else of for name, of in parts}}


def are_blank(pixels: Tensor) -> Tensor:
    """Of (images, height, width, channels). A tower that was trained may see nothing odd in these."""
    levels = pixels.flatten(1, 2).float()
    return (levels.amax(dim=1) - levels.amin(dim=1)).amax(dim=1) <= BLANK_CONTRAST


def read_familiarity(usage: Mapping[str, Any]) -> Familiarity | None:
    if not (stored := usage.get("familiarity")):
        return None
    centre, axes, variances = (
        torch.tensor(stored[name], dtype=torch.float64) for name in ("centre", "axes", "variances")
    )
    return Familiarity(centre, axes, variances, stored["residual"], stored["limit"])


@dataclass(frozen=True)
class FamiliarityTask:
    """`positions` are each row's subject's place in a random order, from 0 to 1."""

    embeddings: np.ndarray
    positions: np.ndarray


def fit_familiarity(task: FamiliarityTask, device: str) -> tuple[Familiarity, np.ndarray] | None:
    """Also whether each row is flagged by a fit that never saw its subject."""
    if (subjects := len(np.unique(task.positions))) < FEWEST_SUBJECTS:
        return None
    embeddings, folds = torch.tensor(task.embeddings).double(), torch.tensor(task.positions * FOLDS).long()
    count = min(MOST_AXES, subjects // SUBJECTS_AN_AXIS, embeddings.shape[1] // 2)
    distances = embeddings.new_empty(len(embeddings))
    for fold in folds.unique():
        own = folds == fold
        distances[own] = _gaussian(embeddings[~own], count).distances(embeddings[own])
    limit = max(1.0, float(np.quantile(distances.numpy(), 1 - FLAGGED_SHARE, method="higher")))
    return replace(_gaussian(embeddings, count), limit=limit), (distances > limit).numpy()


def _gaussian(embeddings: Tensor, axes: int) -> Familiarity:
    """Probabilistic principal components (Tipping and Bishop, 1999)."""
    variances, directions = torch.linalg.eigh(embeddings.T.cov())
    return Familiarity(
        embeddings.mean(dim=0),
        directions[:, -axes:].T.contiguous(),
        variances[-axes:].clamp(min=LEAST_VARIANCE),
        max(variances[:-axes].mean().item(), LEAST_VARIANCE),
    )
