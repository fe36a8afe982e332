"""Transport of each measure onto itself, all of them in one banded fixed-point iteration."""

import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy.linalg import blas

from fairray.objective.problem import Measures
from fairray.objective.squared.term import Side

# In the logarithm of any point's marginal.
TOLERANCE = 1e-10
MAX_STEPS = 200
# Beyond this distance the kernel is below 1e-14.
REACH = 8.0
# The kernel is positive definite, so the Jacobian's eigenvalues lie between 1 and 2. These are Polyak's
# step and momentum for that range, with which the error falls sixfold a step.
STEP = 4 / (1 + 2**0.5) ** 2
MOMENTUM = ((2**0.5 - 1) / (2**0.5 + 1)) ** 2


def solve_symmetric(measures: Measures) -> tuple[Side, bool]:
    """Solve `f = -log sum_j p_j exp(f_j - (x - x_j)^2 / 2)`; then `W_1(P, P) = 2 sum p f`."""
    count, weights = len(measures.points), measures.weights
    # Lay the measures along one line, out of each other's reach, with every wide gap shortened.
    gaps = np.minimum(measures.points[1:] - measures.points[:-1], 2 * REACH)
    gaps[measures.offsets[1:-1] - 1] = 2 * REACH
    line = np.concatenate([[0.0], gaps.cumsum()])
    width = int((line.searchsorted(line + REACH) - np.arange(count)).max())
    padded = np.concatenate([line, np.full(width, np.inf)])
    distances = np.minimum(as_strided(padded, (count, width), (8, 8)) - line[:, None], 2 * REACH).T
    kernel, bands = np.exp(-0.5 * distances * distances), width - 1

    potential = -0.5 * np.log(blas.dsbmv(bands, 1.0, kernel, weights, lower=1))
    velocity = np.zeros(count)
    for _ in range(MAX_STEPS):
        charges = weights * np.exp(potential)
        sums = blas.dsbmv(bands, 1.0, kernel, charges, lower=1)
        residual = potential + np.log(sums)
        converged = bool(np.abs(residual).max() < TOLERANCE)
        if converged:
            break
        velocity = MOMENTUM * velocity - STEP * residual
        potential = potential + velocity

    kernel *= distances
    rightwards = blas.dtbmv(bands, kernel, charges, lower=1, trans=1)
    move = (rightwards - blas.dtbmv(bands, kernel, charges, lower=1)) / sums
    kernel *= distances
    variance = blas.dsbmv(bands, 1.0, kernel, charges, lower=1) / sums - move * move
    # Half the residual makes the value's error second order.
    return Side(potential - residual / 2, move, variance), converged
