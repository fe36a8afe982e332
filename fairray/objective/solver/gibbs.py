"""Each cost, and its Gibbs kernel `exp(f(x) + g(y) - cost(x, y))` between sorted points.

Arrays are as in `vectors`. The pairs of one stack lie on the same points.
"""

import math
from typing import NamedTuple

import numpy as np

from fairray.objective.arrays import Array
from fairray.objective.compiler import compilable, method
from fairray.objective.problem import Floats, Integers
from fairray.objective.solver import band


class SquaredCost(NamedTuple):
    """`(x - y)^2 / 2`. Unless that proves too few, a kernel keeps only entries above `exp(-depth)`."""

    power: int = 2
    depth: float = 60.0

    def of(self, moves: Array) -> Array:
        return moves * moves / 2

    def kernel(self, x: Array, y: Array, f: Array, g: Array, depth: float) -> "GaussianKernel":
        return GaussianKernel(x, y, band.matrix(x, y, f, g, depth))


class GaussianKernel(NamedTuple):
    x: Array
    y: Array
    matrix: Array

    def transposed(self) -> "GaussianKernel":
        return GaussianKernel(self.y, self.x, band.transposed(self.matrix))

    def sums(self, scales: Array) -> Array:
        """For each x, the sum over y of the kernel times `scales`."""
        return band.product(scales, self.matrix)

    def slopes(self, scales: Array, sums: Array) -> tuple[Array, Array]:
        """For each x, the mean and the variance of the cost's slope over the terms of those `sums`."""
        weighted = scales * self.y
        means = sums_of(self, weighted) / sums
        return self.x - means, sums_of(self, weighted * self.y) / sums - means * means


class AbsoluteCost(NamedTuple):
    """`|x - y|`, on the host only."""

    power: int = 1
    depth: float = math.inf

    def of(self, moves: Floats) -> Floats:
        return np.abs(moves)

    def kernel(self, x: Floats, y: Floats, f: Floats, g: Floats, depth: float) -> "LaplacianKernel":
        return _laplacian_kernel(x, y, f, g)


class OneSide(NamedTuple):
    """The kernel's terms from the y below each x, or above, where it factorises into running sums.

    A running sum is kept in units of its largest term so far, so that none overflows. `last` is the nearest
    y on this side of each x. The `direction` is 1 from below, and -1 from above.
    """

    direction: int
    decays: Floats
    entering: Floats
    leaving: Floats
    last: Integers


class LaplacianKernel(NamedTuple):
    """The methods are those of `GaussianKernel`, in linear time."""

    x: Floats
    y: Floats
    f: Floats
    g: Floats
    up_to: OneSide
    beyond: OneSide

    def transposed(self) -> "LaplacianKernel":
        return _laplacian_kernel(self.y, self.x, self.g, self.f)

    def sums(self, scales: Floats) -> Floats:
        return _side_sums(self.up_to, scales) + _side_sums(self.beyond, scales)

    def slopes(self, scales: Floats, sums: Floats) -> tuple[Floats, Floats]:
        """Mass that stays at a tie pulls neither way."""
        below = _side_sums(_one_side(self.x, self.y, self.f, self.g, 1, False), scales) / sums
        above = _side_sums(self.beyond, scales) / sums
        return below - above, below + above - (below - above) * (below - above)


@compilable
def _laplacian_kernel(x: Floats, y: Floats, f: Floats, g: Floats) -> LaplacianKernel:
    return LaplacianKernel(x, y, f, g, _one_side(x, y, f, g, 1, True), _one_side(x, y, f, g, -1, False))


@compilable
def _one_side(x: Floats, y: Floats, f: Floats, g: Floats, direction: int, with_ties: bool) -> OneSide:
    peaks, decays, entering, peak = np.empty(len(y)), np.empty(len(y)), np.empty(len(y)), -np.inf
    for step in range(len(y)):
        j = step if direction > 0 else len(y) - 1 - step
        level = g[j] + direction * y[j]
        peaks[j] = max(peak, level)
        decays[j], entering[j], peak = peak - peaks[j], level - peaks[j], peaks[j]
    for j in range(len(y)):
        decays[j], entering[j] = band.entry(decays[j]), band.entry(entering[j])
    leaving, last, count = np.empty(len(x)), np.empty(len(x), np.intp), 0
    for i in range(len(x)):
        # The y that lie below this x, and any tie that belongs with them.
        while count < len(y) and (y[count] < x[i] or (y[count] == x[i] and with_ties == (direction > 0))):
            count += 1
        last[i] = count - 1 if direction > 0 else count
        leaving[i] = peaks[last[i]] + f[i] - direction * x[i] if 0 <= last[i] < len(y) else 0.0
    for i in range(len(x)):
        leaving[i] = band.entry(leaving[i])
    return OneSide(direction, decays, entering, leaving, last)


@compilable
def _side_sums(side: OneSide, scales: Floats) -> Floats:
    direction, decays, entering, leaving, last = side
    # An x with no y on this side reads the zero at the end.
    running, result, value = np.empty(len(scales) + 1), np.empty(len(last)), 0.0
    running[-1] = 0.0
    for step in range(len(scales)):
        j = step if direction > 0 else len(scales) - 1 - step
        running[j] = value = value * decays[j] + scales[j] * entering[j]
    for i in range(len(last)):
        result[i] = running[last[i]] * leaving[i]
    return result


Cost = SquaredCost | AbsoluteCost
Kernel = GaussianKernel | LaplacianKernel
COSTS: dict[str, Cost] = {"squared": SquaredCost(), "absolute": AbsoluteCost()}
cost_of, kernel_of = method(SquaredCost.of), method(SquaredCost.kernel)
transposed = method(GaussianKernel.transposed)
sums_of, slopes_of = method(GaussianKernel.sums), method(GaussianKernel.slopes)
