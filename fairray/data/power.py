"""What a split of this size can show: its smallest cells, and the smallest gap that it would detect."""

from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from fairray.data.dataset import Dataset

LEVEL, POWER = 0.05, 0.8


def subjects_by_cell(split: Dataset, attribute: str) -> np.ndarray:
    """Subjects, as (groups, classes), since a subject's rows may all tell the same. No label is one class."""
    groups = split.attributes[attribute]
    labels = split.labels.codes if split.labels else np.zeros(len(split), dtype=int)
    classes = len(split.labels.names) if split.labels else 1
    known = (groups.codes >= 0) & (labels >= 0)
    size = len(groups.names) * classes
    members = pd.factorize(split.subjects)[0] * size + groups.codes * classes + labels
    return np.bincount(pd.unique(members[known]) % size, minlength=size).reshape(-1, classes)


def detectable_gap(split: Dataset, attribute: str) -> dict[str, Any]:
    """The smallest difference in a rate that would be found between any two groups, and between the largest.

    A two-sided test of two proportions, with Bonferroni's correction for all pairs and classes, at rates
    around one half, where they vary most: (z[1 - LEVEL / 2m] + z[POWER]) * sqrt(1/4n + 1/4n').
    """
    cells, names = subjects_by_cell(split, attribute), split.attributes[attribute].names
    if len(names) < 2:
        return {"any_groups": None, "largest_groups": None, "reason": "there are fewer than two groups"}
    comparisons = len(names) * (len(names) - 1) // 2 * cells.shape[1]
    quantiles = NormalDist().inv_cdf(1 - LEVEL / (2 * comparisons)) + NormalDist().inv_cdf(POWER)

    def between(pair: np.ndarray) -> float | None:
        # In the class of which the pair has the fewest.
        gap = quantiles * np.sqrt((0.25 / pair).sum(axis=0).max()) if pair.all() else np.inf
        return float(gap) if gap < 1 else None

    found: dict[str, Any] = {
        "any_groups": between(np.sort(cells, axis=0)[:2]),
        "largest_groups": between(cells[np.argsort(cells.sum(axis=1), kind="stable")[-2:]]),
    }
    if found["any_groups"] is None:
        found["reason"] = f"{names[cells.min(axis=1).argmin()]} has too few subjects to show any gap"
    return found
