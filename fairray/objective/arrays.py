"""Standardises scores, as NumPy's arrays on the host or as a GPU's tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

Array = Any


def row_sums(values: Array) -> Array:
    return values.sum(-1)[..., None]


def standardized(scores: Array, masses: Array, *, scale: bool) -> tuple[Array, Callable[[Array], Array]]:
    """Each row of scores, whose masses add up to 1; and what carries a gradient back to the given scores.

    Without `scale` they are only moved, which changes no distance.
    """
    # Measuring from one of the scores makes equal scores exactly zero, where a rounded mean would not.
    library: Any = torch if isinstance(scores, torch.Tensor) else np
    starts = library.arange(len(scores), device=scores.device) * scores.shape[1]
    moved = scores - scores.take(starts + masses.argmax(1))[:, None]
    if not scale:
        return moved, lambda slopes: slopes
    moved -= row_sums(masses * moved)
    spreads = row_sums(masses * moved * moved) ** 0.5
    points = moved / (spreads := spreads + (spreads == 0))

    def chain_rule(slopes: Array) -> Array:
        return (slopes - masses * (row_sums(slopes) + points * row_sums(slopes * points))) / spreads

    return points, chain_rule
