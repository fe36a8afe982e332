"""Distances between smoothed samples: MMD and KL, each in time linear in the number of points."""

import math
from collections.abc import Callable

import numpy as np
from scipy.linalg import blas

from fairray.objective.problem import Floats, Problem, Solution

# The share of the first density mixed into the second, which keeps KL finite where the second has no mass.
KL_FLOOR = 1e-6
# Lattice sites per standard deviation, and standard deviations after which a Gaussian counts as zero.
KL_SITES, MMD_SITES, REACH = 4.0, 2.0, 8.0

# Takes two densities on the lattice; gives a value, and its derivative in each of them.
Comparison = Callable[[Floats, Floats], tuple[float, Floats, Floats]]


def solve_kl(problem: Problem, bandwidth: float) -> Solution:
    """`KL(p || (1 - floor) q + floor p)` between Gaussian kernel density estimates."""

    def compare(p: Floats, q: Floats) -> tuple[float, Floats, Floats]:
        ratio = np.divide(p, (1 - KL_FLOOR) * q + KL_FLOOR * p, out=np.zeros_like(p), where=p > 0)
        logarithm = np.log(ratio, out=np.zeros_like(p), where=p > 0)
        return (p * logarithm).sum(), logarithm + 1 - KL_FLOOR * ratio, (KL_FLOOR - 1) * ratio

    return _solve_on_lattice(problem, bandwidth, KL_SITES, compare)


def solve_gaussian_mmd(problem: Problem, bandwidth: float) -> Solution:
    """Squared MMD under `exp(-(x - y)^2 / (2 bandwidth^2))`.

    That kernel is the convolution of two Gaussians of half its variance, so the squared MMD is the
    squared L2 distance between the samples smoothed by one of them: never negative, and not quadratic.
    """
    scale = 2 * math.sqrt(math.pi) * MMD_SITES

    def compare(p: Floats, q: Floats) -> tuple[float, Floats, Floats]:
        difference = p - q
        return scale * (difference * difference).sum(), 2 * scale * difference, -2 * scale * difference

    return _solve_on_lattice(problem, bandwidth / math.sqrt(2), MMD_SITES, compare)


def _solve_on_lattice(problem: Problem, deviation: float, sites: float, compare: Comparison) -> Solution:
    """Smooth every measure onto an even lattice, where sums integrate Gaussians almost exactly."""
    measures, reach = problem.measures, math.ceil(REACH * sites)
    positions = measures.points * (sites / deviation)
    nearest = np.rint(positions)
    # Empty stretches are cut out, so that a far outlier costs no more than any other point.
    occupied, site_of_point = np.unique(nearest, return_inverse=True)
    centres = np.append(0, np.minimum(np.diff(occupied), 2 * reach + 1).cumsum()).astype(np.intp)
    starts, residues, size = centres[site_of_point], positions - nearest, centres[-1] + 2 * reach + 1
    bases = starts + np.repeat(np.arange(len(measures)) * size, measures.sizes)

    def bump(step: int) -> tuple[Floats, Floats]:
        distances = (step - reach - residues) / sites
        return distances, np.exp(-0.5 * distances * distances) / (sites * math.sqrt(2 * math.pi))

    densities = np.zeros(len(measures) * size)
    for step in range(2 * reach + 1):
        densities += np.bincount(bases + step, measures.weights * bump(step)[1], len(densities))
    densities = densities.reshape(len(measures), size)

    values, derivatives = [], np.zeros_like(densities)
    for first, second in problem.pairs:
        value, by_first, by_second = compare(densities[first], densities[second])
        values.append(value)
        derivatives[first] += by_first
        derivatives[second] += by_second

    slopes = np.zeros_like(positions)
    for step in range(2 * reach + 1):
        distances, heights = bump(step)
        slopes += derivatives.take(bases + step) * distances * heights
    return Solution(np.array(values), slopes / deviation)


def solve_laplacian_mmd(problem: Problem, bandwidth: float) -> Solution:
    """Squared MMD under `exp(-|x - y| / bandwidth)`, whose sums are one recursion in each direction."""
    measures = problem.measures
    values, slopes = [], np.zeros_like(measures.points)
    for first, second in problem.pairs:
        (x, p), (y, q) = measures[first], measures[second]
        points, place = np.unique(np.concatenate([x, y]), return_inverse=True)
        charges = np.bincount(place, np.concatenate([p, -q]))
        recursion = np.ones((2, len(points)), order="F")
        recursion[1, :-1] = -np.exp(-np.diff(points) / bandwidth)
        from_left = blas.dtbsv(1, recursion, charges, lower=1)
        from_right = blas.dtbsv(1, recursion, charges, lower=1, trans=1)
        values.append((charges * (from_left + from_right - charges)).sum())
        field = (2 / bandwidth * (from_right - from_left))[place]
        slopes[measures.span(first)] += field[: len(x)]
        slopes[measures.span(second)] -= field[len(x) :]
    return Solution(np.array(values), slopes)
