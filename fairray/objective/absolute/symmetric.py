"""Transport of each measure onto itself, where the kernel's sums are one recursion in each direction."""

import numpy as np
from scipy.linalg import blas

from fairray.objective.fixed_point import balance
from fairray.objective.problem import Floats, Measures

TOLERANCE = 1e-11


def solve_symmetric(measures: Measures, epsilon: float) -> tuple[Floats, Floats, bool]:
    """Half of each `W_eps(P, P)`, the slopes of those halves, and whether they converged."""
    gaps = np.diff(measures.points) / epsilon
    gaps[measures.offsets[1:-1] - 1] = np.inf
    recursion = np.ones((2, len(measures.points)), order="F")
    recursion[1, :-1] = -np.exp(-gaps) * (gaps < 100)  # Subnormal numbers are slow.

    def from_each_side(charges: Floats) -> tuple[Floats, Floats]:
        return blas.dtbsv(1, recursion, charges, lower=1, diag=1), blas.dtbsv(
            1, recursion, charges, lower=1, trans=1, diag=1
        )

    potential, charges, sums, converged = balance(
        lambda charges: np.add(*from_each_side(charges)) - charges, measures.weights, TOLERANCE
    )
    halves = epsilon * np.add.reduceat(measures.weights * potential, measures.offsets[:-1])
    return halves, np.subtract(*from_each_side(charges)) / sums, converged
