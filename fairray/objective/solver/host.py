"""Solves on the host, to convergence: compress, solve on the nodes, and refine where the plan is sharp.

The self terms are solved on the same nodes as the cross terms. The result is then the exact divergence of the
compressed samples, in which the errors of compression cancel and which cannot be negative.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fairray.objective import wasserstein
from fairray.objective.problem import Floats, Integers, Measures, Problem, Solution
from fairray.objective.solver import iteration
from fairray.objective.solver.cells import Cells, even_cuts
from fairray.objective.solver.gibbs import KERNELS, Kernel

# A solve has converged if it misplaces less of the mass than this. A fine one goes on towards the second.
TOLERANCE, FINE_TOLERANCE = 1e-7, 1e-11
CELL_WIDTH, FINE_CELL_WIDTH = 0.5, 0.125
# A divergence below this is mostly cancellation between its three terms, and is solved again finely.
NEARLY_EQUAL = 1e-3
# The length of a step and its momentum, round by round. The last is for the rare pair that is slow to settle.
PACES = ((0.75, 0.05), (0.9, 0.15), (0.9, 0.15), (0.6, 0.7))
MAX_ROUNDS, MAX_SELF_STEPS, MAX_REFINEMENTS = 60, 200, 12
# A stack's kernels stay in the processor's cache. One kernel takes 800 MB at most.
STACK_ENTRIES, MAX_NODES = 200_000, 10_000

SolvedStack = tuple[iteration.Side, iteration.Side, Floats]


class Terms(NamedTuple):
    """`W_eps` for each pair; and end to end, each node of each pair with its slope and variance."""

    values: Floats
    nodes: Integers
    slopes: Floats
    variances: Floats
    converged: bool


def solve(problem: Problem, epsilon: float, cost: str, debiased: bool) -> Solution:
    measures, unit = problem.measures, math.sqrt(epsilon) if cost == "squared" else epsilon
    centred = measures.points - measures.points[measures.offsets[1] // 2]
    problem = Problem(replace(measures, points=centred / unit), problem.pairs)
    solve_on = partial(_solve, problem, KERNELS[cost], debiased)
    if cost == "absolute":  # It takes linear time as it is, and its kink would not survive compression.
        solution = solve_on(0.0, FINE_TOLERANCE)
    else:
        scale = _cell_scale(problem.measures)
        solution = solve_on(scale * CELL_WIDTH, TOLERANCE)
        if debiased and solution.values.sum() < NEARLY_EQUAL * scale**2:
            solution = solve_on(scale * FINE_CELL_WIDTH, FINE_TOLERANCE)
    return Solution(epsilon * solution.values, epsilon / unit * solution.slopes, solution.converged)


def _cell_scale(measures: Measures) -> float:
    """1, or the spread if that is less: then the distance lies in differences that one cell would blur."""
    points, weights = measures[0]
    spread = math.sqrt(weights @ (points - weights @ points) ** 2)
    return min(1.0, max(spread, np.ptp(measures.points) / 16) or 1.0)


def _solve(problem: Problem, kind: type[Kernel], debiased: bool, width: float, aim: float) -> Solution:
    """`aim` is the misplaced mass at which to stop. Cells of `width` 0 compress nothing."""
    cuts = even_cuts(problem.measures, width)
    for _ in range(MAX_REFINEMENTS + 1):
        cells = Cells.compress(problem.measures, cuts)
        if width and cells.nodes.sizes.max() > MAX_NODES:
            # So many nodes mean a tiny epsilon, whose limit is the best estimate that fits in memory.
            return replace(wasserstein.solve(problem, power=2), converged=False)
        cross = _solve_terms(cells.nodes, problem.pairs, partial(_solve_cross, kind, aim))
        further = cells.further_cuts(cross.nodes, cross.slopes, cross.variances)
        if not further.size:
            break
        cuts[further] = True
    nodes, values, parts = cells.nodes, cross.values, [(cross, np.ones(1))]
    if debiased:
        each_with_itself = np.arange(len(nodes)).repeat(2).reshape(-1, 2)
        own = _solve_terms(nodes, each_with_itself, partial(_solve_self, kind, aim))
        values = values - own.values[problem.pairs].mean(axis=1)
        parts.append((own, -problem.uses.repeat(nodes.sizes) / 2))
    slopes, curvatures = np.zeros((2, len(nodes.points)))
    for terms, factors in parts:
        slopes += factors * np.bincount(terms.nodes, terms.slopes, len(slopes))
        curvatures += factors * np.bincount(terms.nodes, 1 - terms.variances, len(slopes))
    converged = not further.size and all(terms.converged for terms, _ in parts)
    return Solution(values, cells.interpolate(slopes, curvatures), converged)


@np.errstate(all="ignore")  # A pair that overflows is reported as unconverged.
def _solve_terms(measures: Measures, pairs: Integers, solve_stack: Callable[..., SolvedStack]) -> Terms:
    # The iteration is on the potential of the second measure, and is steadier if that is the smaller.
    pairs = np.where(measures.sizes[pairs[:, 1:]] > measures.sizes[pairs[:, :1]], pairs[:, ::-1], pairs)
    values, sides, converged = np.zeros(len(pairs)), [], True
    for stack in _stacks(measures.sizes[pairs]):
        padded = [_padded(measures, numbers) for numbers in pairs[stack].T]
        *solved, errors = solve_stack(*(part for _, *parts in padded for part in parts))
        converged &= bool(errors.max() < TOLERANCE)
        for (nodes, _, weights), (potentials, slopes, variances) in zip(padded, solved, strict=True):
            real = weights > 0
            values[stack] += (weights * potentials).sum(axis=(1, 2))
            sides.append((nodes[real], slopes[real], variances[real]))
    nodes, slopes, variances = map(np.concatenate, zip(*sides, strict=True))
    return Terms(values, nodes, slopes, variances, converged)


def _stacks(sizes: Integers) -> Iterator[Integers]:
    """The numbers of pairs that are solved together: small ones, or those of about the same sizes."""
    classes = np.log2(np.maximum(sizes, 64)).astype(np.intp) @ np.array([64, 1])
    for size_class in set(classes.tolist()):
        members = np.flatnonzero(classes == size_class)
        count = max(1, STACK_ENTRIES // sizes[members].max(axis=0).prod())
        yield from (members[first : first + count] for first in range(0, len(members), count))


def _padded(measures: Measures, numbers: Integers) -> tuple[Integers, Floats, Floats]:
    """The nodes, points and weights of these measures, each filled up with weightless copies of its last."""
    sizes, offsets = measures.sizes[numbers, None, None], measures.offsets[numbers, None, None]
    places = np.arange(sizes.max())
    nodes = offsets + np.minimum(places, sizes - 1)
    return nodes, measures.points[nodes], measures.weights[nodes] * (places < sizes)


def _solve_cross(kind: type[Kernel], aim: float, x: Floats, p: Floats, y: Floats, q: Floats) -> SolvedStack:
    """In rounds, each on a kernel that has taken in the potentials so far, so that nothing overflows."""
    (f, g, gaps), was_converged = iteration.start(kind, x, p, y, q), False
    for rounds in range(MAX_ROUNDS):
        pace = PACES[min(rounds, len(PACES) - 1)]
        first, second, errors = iteration.solve_cross(kind(x, y, f, g), p, q, gaps, pace, aim)
        f, g, worst = f + first.potential, g + second.potential, float(errors.max())
        # Rounding may keep a solve from a fine aim, so it gets one round beyond the tolerance.
        if worst < (TOLERANCE if was_converged else aim):
            break
        was_converged = worst < TOLERANCE
    return first._replace(potential=f), second._replace(potential=g), errors


def _solve_self(kind: type[Kernel], aim: float, x: Floats, p: Floats, *same_again: Floats) -> SolvedStack:
    side, errors = iteration.solve_self(kind, x, p, MAX_SELF_STEPS, aim)
    return side, side, errors
