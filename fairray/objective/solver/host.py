"""Solves on the host, to convergence: compress, solve on the nodes, and refine where the plan is sharp.

The self terms are solved on the same nodes as the cross terms. The result is then the exact divergence of the
compressed samples, in which the errors of compression cancel and which cannot be negative.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from fairray.objective import wasserstein
from fairray.objective.problem import Measures, Problem, Solution
from fairray.objective.solver import cells, iteration, terms
from fairray.objective.solver.gibbs import COSTS

# A solve has converged if it misplaces less of the mass than this. A fine one goes on towards the second.
TOLERANCE, FINE_TOLERANCE = 1e-7, 1e-11
CELL_WIDTH, FINE_CELL_WIDTH = 0.5, 0.125
# A divergence below this is mostly cancellation between its three terms, and is solved again finely.
NEARLY_EQUAL = 1e-3
MAX_ROUNDS, MAX_SELF_STEPS, MAX_REFINEMENTS = 60, 200, 12
# The first cells are nearly always cut further, and so few steps show where.
TRIAL_STEPS = 2
# One kernel takes 800 MB at most.
MAX_NODES = 10_000


def solve(problem: Problem, epsilon: float, cost: str, debiased: bool) -> Solution:
    measures, unit = problem.measures, epsilon ** (1 / COSTS[cost].power)
    points, scale = cells.in_units(measures.points, measures.weights, measures.offsets, unit)
    problem = Problem(Measures(points, measures.weights, measures.offsets), problem.pairs)
    solve_on = partial(_solve, problem, cost, debiased)
    if cost == "absolute":  # It takes linear time as it is, and its kink would not survive compression.
        solution = solve_on(0.0, FINE_TOLERANCE)
    else:
        solution = solve_on(scale * CELL_WIDTH, TOLERANCE)
        if debiased and solution.values.sum() < NEARLY_EQUAL * scale**2:
            solution = solve_on(scale * FINE_CELL_WIDTH, FINE_TOLERANCE)
    slopes = np.multiply(solution.slopes, epsilon / unit, out=solution.slopes)
    return Solution(epsilon * solution.values, slopes, solution.converged)


def _solve(problem: Problem, cost: str, debiased: bool, width: float, aim: float) -> Solution:
    """`aim` is the misplaced mass at which to stop. Cells of `width` 0 compress nothing."""
    measures, pairs, limits = problem.measures, problem.pairs, iteration.limits(aim)
    points, cuts = measures.points, cells.even_cuts(measures.points, measures.offsets, width)
    for refinement in range(MAX_REFINEMENTS + 1):
        runs, nodes = cells.compress(points, measures.weights, measures.offsets, cuts)
        if width and len(nodes.points) > MAX_NODES and np.diff(nodes.offsets).max() > MAX_NODES:
            # So many nodes mean a tiny epsilon, whose limit is the best estimate that fits in memory.
            return replace(wasserstein.solve(problem, power=2), converged=False)
        is_trial = refinement == 0 and len(nodes.points) < len(points)
        budget = (limits._replace(steps=TRIAL_STEPS), 1) if is_trial else (limits, MAX_ROUNDS)
        sums, values, error = terms.CROSS[cost](COSTS[cost], nodes, pairs, *budget, TOLERANCE)
        is_coarse = cells.cut_further(points, runs, nodes.points, sums.sharpness, cuts)
        if not (is_coarse or is_trial):
            break
    if debiased:
        error = max(error, terms.SELF[cost](COSTS[cost], nodes, pairs, sums, values, MAX_SELF_STEPS, aim))
    slopes = cells.interpolate(points, runs, nodes.points, sums.slopes, sums.curvatures)
    return Solution(values, slopes, not is_coarse and error < TOLERANCE)
