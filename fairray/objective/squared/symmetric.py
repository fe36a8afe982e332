"""Transport of each measure onto itself, all of them in one banded fixed-point iteration."""

import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy.linalg import blas

from fairray.objective.fixed_point import balance
from fairray.objective.problem import Measures
from fairray.objective.squared.term import Side

# Beyond this distance the kernel is below 1e-14.
REACH = 8.0


def solve_symmetric(measures: Measures, tolerance: float) -> tuple[Side, bool]:
    """Each point's potential and move under the Gaussian kernel, and whether they converged."""
    count = len(measures.points)
    # Lay the measures along one line, out of each other's reach, with every wide gap shortened.
    gaps = np.minimum(measures.points[1:] - measures.points[:-1], 2 * REACH)
    gaps[measures.offsets[1:-1] - 1] = 2 * REACH
    line = np.concatenate([[0.0], gaps.cumsum()])
    width = int((line.searchsorted(line + REACH) - np.arange(count)).max())
    padded = np.concatenate([line, np.full(width, np.inf)])
    distances = np.minimum(as_strided(padded, (count, width), (8, 8)) - line[:, None], 2 * REACH).T
    kernel, bands = np.exp(-0.5 * distances * distances), width - 1

    potential, charges, sums, converged = balance(
        lambda charges: blas.dsbmv(bands, 1.0, kernel, charges, lower=1), measures.weights, tolerance
    )

    kernel *= distances
    rightwards = blas.dtbmv(bands, kernel, charges, lower=1, trans=1)
    move = (rightwards - blas.dtbmv(bands, kernel, charges, lower=1)) / sums
    kernel *= distances
    variance = blas.dsbmv(bands, 1.0, kernel, charges, lower=1) / sums - move * move
    return Side(potential, move, variance), converged
