"""What every distance is asked, and what it answers. Numbers are float64."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.intp]
Flags = NDArray[np.bool_]

# A smaller share of a measure is lost in the rounding of cumulative sums, so it counts as zero.
NEGLIGIBLE_MASS = 1e-12


@dataclass(frozen=True)
class Measures:
    """Probability measures on the line, end to end, so that one array operation serves them all.

    Measure `k` occupies `offsets[k]:offsets[k + 1]`. Its points increase and its weights are positive.
    POT alone also takes points of several dimensions, in any order.
    """

    points: Floats
    weights: Floats
    offsets: Integers

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> tuple[Floats, Floats]:
        span = self.span(index)
        return self.points[span], self.weights[span]

    def span(self, index: int) -> slice:
        return slice(self.offsets[index], self.offsets[index + 1])

    @cached_property
    def sizes(self) -> Integers:
        return self.offsets[1:] - self.offsets[:-1]

    def are_equal(self, first: int, second: int) -> bool:
        return self.sizes[first] == self.sizes[second] and all(map(np.array_equal, self[first], self[second]))


@dataclass(frozen=True)
class Problem:
    """Measures, and a row of two numbers for each pair of them to compare."""

    measures: Measures
    pairs: Integers

    @property
    def uses(self) -> Integers:
        """In how many pairs each measure takes part."""
        return np.bincount(self.pairs.ravel(), minlength=len(self.measures))


@dataclass(frozen=True)
class Solution:
    """A distance per pair; `slopes` is the gradient of their sum at each point, per unit of its mass."""

    values: Floats
    slopes: Floats
    converged: bool = True


class SolvedPenalties(NamedTuple):
    """For each case, each group's share of the penalty (NaN if absent), and the gradient of their sum.

    They are arrays from the host's solver, and tensors from the device's.
    """

    shares: Any
    gradients: Any
    converged: Any


@dataclass(frozen=True)
class EmpiricalMeasures:
    """Measures made of the rows of a score vector, with the way back from points to rows."""

    measures: Measures
    rows: Integers
    weights: Floats
    point_of_row: Integers | slice

    @classmethod
    def collect(cls, scores: Floats, weights: Floats, rows: Integers, owners: Integers) -> Self:
        """Put `rows[i]` in measure `owners[i]`; both are sorted by owner, then by score.

        Tied rows merge into one point, so no result depends on their order.
        """
        masses, bounds = weights.take(rows), np.append(np.flatnonzero(changes(owners)), len(rows))
        masses /= np.add.reduceat(masses, bounds[:-1]).repeat(bounds[1:] - bounds[:-1])
        if not (kept := masses > NEGLIGIBLE_MASS).all():
            return cls.collect(scores, weights, rows[kept], owners[kept])
        is_new = changes(points := scores.take(rows))
        is_new[bounds[:-1]] = True
        if is_new.all():
            return cls(Measures(points, masses, bounds), rows, masses, slice(None))
        starts = np.flatnonzero(is_new)
        measures = Measures(points[starts], np.add.reduceat(masses, starts), starts.searchsorted(bounds))
        return cls(measures, rows, masses, is_new.cumsum() - 1)

    def gradient(self, slopes: Floats, row_count: int) -> Floats:
        return np.bincount(self.rows, self.weights * slopes[self.point_of_row], row_count).astype(
            float, copy=False
        )


def changes(values: NDArray) -> Flags:
    """Where a value differs from the one before it; the first one does."""
    result = np.empty(len(values), dtype=bool)
    result[:1] = True
    np.not_equal(values[1:], values[:-1], out=result[1:])
    return result
