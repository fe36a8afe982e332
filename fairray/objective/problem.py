"""What every distance is asked, and what it answers. Numbers are float64."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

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
