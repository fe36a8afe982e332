"""The Gibbs kernel `exp(f(x) + g(y) - cost(x, y))` of each cost, between sorted points.

Arrays are by stack, pair and point. The pairs of one stack lie on the same points.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
from scipy.linalg import blas

from fairray.objective.arrays import Array, library_of

# Entries stay within exp(-300) and exp(300), because subnormal numbers slow a processor a hundredfold.
LOG_LIMIT = 300.0


class GaussianKernel:
    """Of the cost `(x - y)^2 / 2`. Its matrix has a row for each y, and so may `f`."""

    def __init__(self, x: Array, y: Array, f: Array, g: Array) -> None:
        exponents = x - y.mT
        exponents *= exponents
        exponents *= -0.5
        exponents += g.mT
        exponents += f
        self.x, self.y, self.matrix = x, y, _exp_in_place(exponents)

    @staticmethod
    def cost(moves: Array) -> Array:
        return moves * moves / 2

    def transposed(self) -> "GaussianKernel":
        other = copy(self)
        other.x, other.y, other.matrix = self.y, self.x, self.matrix.mT
        return other

    def sums(self, scales: Array) -> Array:
        """For each x, the sum over y of the kernel times `scales`."""
        return scales @ self.matrix

    def slopes(self, scales: Array, sums: Array) -> tuple[Array, Array]:
        """For each x, the mean and the variance of the cost's slope over the terms of those `sums`."""
        means, squares = self.sums(weighted := scales * self.y) / sums, self.sums(weighted * self.y) / sums
        return self.x - means, squares - means * means


class LaplacianKernel:
    """Of the cost `|x - y|`, in NumPy. It factorises on each side of x, so running sums do for a matrix."""

    cost = staticmethod(abs)

    def __init__(self, x: Array, y: Array, f: Array, g: Array) -> None:
        self.x, self.y, self.f, self.g = x, y, f, g
        self._up_to = _sums_from_below(x, y, f, g, with_ties=True)
        self._beyond = _sums_from_below(-x, -y[..., ::-1], f, g[..., ::-1], with_ties=False)

    def transposed(self) -> "LaplacianKernel":
        return LaplacianKernel(self.y, self.x, self.g, self.f)

    def sums(self, scales: Array) -> Array:
        return self._up_to(scales) + self._beyond(scales[..., ::-1])

    def slopes(self, scales: Array, sums: Array) -> tuple[Array, Array]:
        """Mass that stays at a tie pulls neither way."""
        below = _sums_from_below(self.x, self.y, self.f, self.g, with_ties=False)(scales) / sums
        above = self._beyond(scales[..., ::-1]) / sums
        return below - above, below + above - (below - above) ** 2


def _sums_from_below(x: Array, y: Array, f: Array, g: Array, *, with_ties: bool) -> Callable[[Array], Array]:
    """Each running sum is kept in units of its largest term so far, so that none overflows."""
    peaks = np.maximum.accumulate(g + y, axis=2)
    recursion = np.ones((2, y.size), order="F")
    recursion[1] = -_exp_in_place(-np.diff(peaks, append=np.inf)).ravel()
    recursion[1, y.shape[2] - 1 :: y.shape[2]] = 0.0
    side: Any = "right" if with_ties else "left"
    counts = np.stack([row.searchsorted(wanted, side) for (row,), wanted in zip(y, x, strict=True)])
    last = np.maximum(counts - 1, 0) + np.arange(0, y.size, y.shape[2])[:, None, None]
    entering, leaving = _exp_in_place(g + y - peaks), _exp_in_place(peaks.take(last) + f - x) * (counts > 0)
    return lambda scales: (
        blas.dtbsv(1, recursion, (scales * entering).ravel(), lower=1, diag=1)[last] * leaving
    )


def _exp_in_place(exponents: Array) -> Array:
    library = library_of(exponents)
    return library.exp(library.clip(exponents, -LOG_LIMIT, LOG_LIMIT, out=exponents), out=exponents)


Kernel = GaussianKernel | LaplacianKernel
KERNELS: dict[str, type[Kernel]] = {"squared": GaussianKernel, "absolute": LaplacianKernel}
