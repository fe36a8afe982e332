"""Compress, solve on the nodes, refine where the plan is sharp, and interpolate the gradient."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy.linalg import blas

from fairray.objective.fixed_point import balance
from fairray.objective.problem import CrossTerm, Measures, Problem, Side, Solution, Term
from fairray.objective.squared.cells import Cells, plan_cuts
from fairray.objective.squared.cross import solve_cross

MAX_REFINEMENTS = 12
# A divergence below this, in squared cell scales, is mostly cancellation between its three terms.
NEARLY_EQUAL = 1e-3
# Beyond this distance the kernel is below 1e-14.
REACH = 8.0


@dataclass(frozen=True)
class Precision:
    """Measures of at most `exact_size` points are not compressed. `tolerance` is in misplaced mass."""

    cell_width: float
    exact_size: int
    tolerance: float


USUAL = Precision(cell_width=0.5, exact_size=32, tolerance=1e-7)
# For nearly equal measures, and for a plan, whose marginals are looked at point by point.
FINE = Precision(cell_width=0.125, exact_size=512, tolerance=1e-11)


def solve(problem: Problem, epsilon: float, debiased: bool) -> Solution:
    problem = _rescaled(problem, epsilon)
    scale = _cell_scale(problem.measures)
    solution = _solve(problem, debiased, scale, USUAL)
    if debiased and solution.values.sum() < NEARLY_EQUAL * scale**2:
        solution = _solve(problem, debiased, scale, FINE)
    return Solution(epsilon * solution.values, math.sqrt(epsilon) * solution.slopes, solution.converged)


def _solve(problem: Problem, debiased: bool, scale: float, precision: Precision) -> Solution:
    """A point's slope is its mean move in the self term, less that in the cross term."""
    cells, terms, converged = _solve_crosses(problem, scale, precision)
    nodes = cells.nodes
    values = np.array([term.value for term in terms])
    uses = problem.uses.repeat(nodes.sizes)
    if debiased:
        # On the same nodes as the cross terms: errors cancel, and the difference cannot be negative.
        own, own_converged = solve_symmetric(nodes, precision.tolerance)
        halves = np.add.reduceat(nodes.weights * own.potential, nodes.offsets[:-1])
        values -= halves[np.array(problem.pairs)].sum(axis=1)
        slopes, curvatures, converged = uses * own.move, uses * own.variance, converged and own_converged
    else:
        slopes, curvatures = np.zeros(len(uses)), uses.astype(np.float64)
    for index, side in _sides(problem, terms):
        slopes[nodes.span(index)] -= side.move
        curvatures[nodes.span(index)] -= side.variance
    return Solution(values, cells.interpolate(slopes, curvatures), converged)


def solve_term(measures: Measures, epsilon: float) -> Term:
    """`W_eps` between two measures, with the potentials on their nodes."""
    problem = _rescaled(Problem(measures, [(0, 1)]), epsilon)
    cells, (term,), converged = _solve_crosses(problem, _cell_scale(problem.measures), FINE)
    nodes, (first, second) = cells.nodes, term.sides
    return Term(
        value=epsilon * term.value,
        transport_cost=float(epsilon * nodes[0][1] @ (first.move**2 + first.variance) / 2),
        support=Measures(nodes.points * math.sqrt(epsilon) + _origin(measures), nodes.weights, nodes.offsets),
        potentials=(epsilon * first.potential, epsilon * second.potential),
        converged=converged,
    )


def _origin(measures: Measures) -> float:
    return measures.points[measures.offsets[1] // 2]


def _rescaled(problem: Problem, epsilon: float) -> Problem:
    measures = problem.measures
    points = (measures.points - _origin(measures)) / math.sqrt(epsilon)
    return Problem(Measures(points, measures.weights, measures.offsets), problem.pairs)


def _cell_scale(measures: Measures) -> float:
    """1, or the spread if that is less: then the distance lies in differences that one cell would blur."""
    points, weights = measures[0]
    spread = math.sqrt((weights * (points - (weights * points).sum()) ** 2).sum())
    return min(1.0, max(spread, (measures.points.max() - measures.points.min()) / 16) or 1.0)


def _solve_crosses(
    problem: Problem, scale: float, precision: Precision
) -> tuple[Cells, list[CrossTerm], bool]:
    measures = problem.measures
    cuts = plan_cuts(problem, scale * precision.cell_width, precision.exact_size)
    for _ in range(MAX_REFINEMENTS + 1):
        cells = Cells.compress(measures, cuts)
        terms = [
            solve_cross(*cells.nodes[first], *cells.nodes[second], precision.tolerance)
            for first, second in problem.pairs
        ]
        further = () if cuts.all() else cells.further_cuts(_sides(problem, terms))
        if len(further) == 0:
            return cells, terms, all(term.converged for term in terms)
        cuts[further] = True
    return cells, terms, False


def _sides(problem: Problem, terms: list[CrossTerm]) -> list[tuple[int, Side]]:
    return [
        (index, side)
        for pair, term in zip(problem.pairs, terms, strict=True)
        for index, side in zip(pair, term.sides, strict=True)
    ]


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
