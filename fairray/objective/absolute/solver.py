"""Sinkhorn on the line under the absolute cost, exactly and in linear time.

Merge the two samples. The kernel `exp(-|x - y|)` has no memory, so the best plan is fixed by the mass
that crosses each gap rightwards (R) and leftwards (L). Their difference is the difference of the two
distribution functions, which leaves one unknown for each gap: the counterflow `min(R, L)`. Cost plus
entropy is convex in these, with a tridiagonal Hessian.
"""

import numpy as np

from fairray.objective.absolute.chain import Chain
from fairray.objective.absolute.interior import solve_flows
from fairray.objective.absolute.symmetric import solve_symmetric
from fairray.objective.problem import Measures, Problem, Solution, Term

# Small pairs share one solve; beyond this many nodes the arrays would leave the cache.
BATCH_NODES = 4096


def solve(problem: Problem, epsilon: float, debiased: bool) -> Solution:
    measures = problem.measures
    parts, gradient, converged = [], np.zeros_like(measures.points), True
    for batch in _batches(measures, problem.pairs):
        flows = solve_flows(Chain.link(measures, batch, epsilon))
        parts.append(epsilon * np.add(*flows.cost_and_entropy()))
        gradient += np.bincount(flows.chain.origins, flows.gradient(), len(gradient))
        converged = converged and flows.converged
    values, slopes = np.concatenate(parts), gradient / measures.weights
    if debiased:
        halves, own_slopes, own_converged = solve_symmetric(measures, epsilon)
        values -= halves[np.array(problem.pairs)].sum(axis=1)
        slopes -= problem.uses.repeat(measures.sizes) * own_slopes
        converged = converged and own_converged
    return Solution(values, slopes, converged)


def solve_term(measures: Measures, epsilon: float) -> Term:
    """`W_eps` between two measures, with the potentials at their points."""
    chain = Chain.link(measures, [(0, 1)], epsilon)
    flows = solve_flows(chain)
    (cost,), (entropy,) = flows.cost_and_entropy()
    potentials = np.empty(len(chain.origins))
    potentials[chain.origins] = epsilon * flows.potentials()
    return Term(
        value=float(epsilon * (cost + entropy)),
        transport_cost=float(epsilon * cost),
        support=measures,
        potentials=(potentials[measures.span(0)], potentials[measures.span(1)]),
        converged=flows.converged,
    )


def _batches(measures: Measures, pairs: list[tuple[int, int]]) -> list[list[tuple[int, int]]]:
    batches: list[list[tuple[int, int]]] = []
    sizes, room = measures.sizes, 0
    for first, second in pairs:
        if sizes[first] + sizes[second] > room:
            batches.append([])
            room = BATCH_NODES
        batches[-1].append((first, second))
        room -= sizes[first] + sizes[second]
    return batches
