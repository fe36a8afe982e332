"""Runs the iteration to convergence on each term `W_eps` of a problem in turn, in compiled code."""

import math
from typing import NamedTuple

import numpy as np

from fairray.objective.compiler import compilable, compiled
from fairray.objective.problem import Floats, Integers
from fairray.objective.solver.cells import Nodes
from fairray.objective.solver.gibbs import COSTS, Cost, kernel_of
from fairray.objective.solver.iteration import Limits, Side, solve_cross, solve_self, start
from fairray.objective.solver.vectors import total

# The length of a step and its momentum, round by round. The last is for the rare pair that is slow to settle.
PACES = ((0.75, 0.05), (0.9, 0.15), (0.9, 0.15), (0.6, 0.7))
# The entries that a kernel leaves out must carry less than exp(-HEADROOM) of any point's mass.
HEADROOM = 27.0


class NodeSums(NamedTuple):
    """What the terms add up to at each node.

    `sharpness` is how sharply any plan switches between a node and the one before: how far apart they send
    their mass, or how widely either spreads its own. It is 0 where a measure starts or ends.
    """

    slopes: Floats
    curvatures: Floats
    sharpness: Floats


def _cross_terms(
    cost: Cost, nodes: Nodes, pairs: Integers, limits: Limits, rounds: int, tolerance: float
) -> tuple[NodeSums, Floats, float]:
    """The sums at the nodes, each pair's value, and the most mass that any pair misplaces."""
    offsets, size = nodes.offsets, len(nodes.points)
    values, errors = np.empty(len(pairs)), np.empty(len(pairs))
    sums = NodeSums(np.zeros(size), np.zeros(size), np.zeros(size + 1))
    for pair in range(len(pairs)):
        a, b = pairs[pair, 0], pairs[pair, 1]
        # The iteration is on the potential of the second measure, and is steadier if that is the smaller.
        if offsets[b + 1] - offsets[b] > offsets[a + 1] - offsets[a]:
            a, b = b, a
        (x, p), (y, q) = _measure(nodes, a), _measure(nodes, b)
        first, second, errors[pair] = _solve_pair(cost, x, p, y, q, limits, rounds, tolerance)
        values[pair] = _mean(p, first.potential) + _mean(q, second.potential)
        for side, points, offset in (first, x, offsets[a]), (second, y, offsets[b]):
            _add_slopes(sums, offset, side, 1.0)
            _raise_sharpness(sums.sharpness[offset:], side, points)
    return sums, values, _peak(errors)


@compilable
def _solve_pair(
    cost: Cost, x: Floats, p: Floats, y: Floats, q: Floats, limits: Limits, rounds: int, tolerance: float
) -> tuple[Side, Side, float]:
    """In rounds, each on a kernel that has taken in the potentials so far, so that nothing overflows."""
    f, g, gaps = start(cost, x, p, y, q)
    depth, caution, done, was_converged = cost.depth, 1.0, 0, False
    while True:
        length, momentum = PACES[min(done, len(PACES) - 1)]
        kernel = kernel_of(cost, x, y, f, g, depth)
        first, second, error = solve_cross(kernel, p, q, gaps, (caution * length, momentum), limits)
        growth = _peak(first.potential) + _peak(second.potential)
        if depth < math.inf and not growth < depth - HEADROOM:
            depth = math.inf  # The entries left out may have come to count: the round is done again with all.
            continue
        done += 1
        if not growth < math.inf and done < rounds:
            caution /= 2  # It overflowed, and is done again in shorter steps.
            continue
        f, g, caution = f + first.potential, g + second.potential, 1.0
        # Rounding may keep a solve from a fine aim, so it gets one round beyond the tolerance.
        if done >= rounds or error < (tolerance if was_converged else limits.tolerance):
            return Side(f, first.slope, first.variance), Side(g, second.slope, second.variance), error
        was_converged = error < tolerance


def _self_terms(
    cost: Cost, nodes: Nodes, pairs: Integers, sums: NodeSums, values: Floats, steps: int, aim: float
) -> float:
    """Takes half of each pair's two self terms from `sums` and `values`. Gives the most mass misplaced."""
    count = len(nodes.offsets) - 1
    uses, halves, errors = np.zeros(count), np.zeros(count), np.zeros(count)
    for pair in range(len(pairs)):
        uses[pairs[pair, 0]] += 1
        uses[pairs[pair, 1]] += 1
    for k in range(count):
        if uses[k]:
            x, p = _measure(nodes, k)
            side, errors[k] = solve_self(cost, x, p, steps, aim)
            halves[k] = _mean(p, side.potential)
            _add_slopes(sums, nodes.offsets[k], side, -uses[k])
    for pair in range(len(pairs)):
        values[pair] -= halves[pairs[pair, 0]] + halves[pairs[pair, 1]]
    return _peak(errors)


@compilable
def _measure(nodes: Nodes, k: int) -> tuple[Floats, Floats]:
    first, end = nodes.offsets[k], nodes.offsets[k + 1]
    return nodes.points[first:end], nodes.weights[first:end]


@compilable
def _mean(weights: Floats, values: Floats) -> float:
    return total(weights * values)


@compilable
def _peak(values: Floats) -> float:
    """Infinite if any is NaN."""
    peak = -math.inf
    for value in values:
        peak = math.inf if math.isnan(value) else max(peak, value)
    return peak


@compilable
def _add_slopes(sums: NodeSums, offset: int, side: Side, factor: float) -> None:
    for i in range(len(side.slope)):
        sums.slopes[offset + i] += factor * side.slope[i]
        sums.curvatures[offset + i] += factor * (1 - side.variance[i])


@compilable
def _raise_sharpness(sharpness: Floats, side: Side, points: Floats) -> None:
    for i in range(1, len(points)):
        parting = (points[i] - side.slope[i]) - (points[i - 1] - side.slope[i - 1])
        spread = 2 * math.sqrt(max(abs(side.variance[i]), abs(side.variance[i - 1])))
        sharpness[i] = max(sharpness[i], parting, spread)


CROSS = {cost: compiled(_cross_terms, cost) for cost in COSTS}
SELF = {cost: compiled(_self_terms, cost) for cost in COSTS}
