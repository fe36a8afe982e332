"""Sinkhorn on the line under the absolute cost, exactly and in linear time.

Merge the two samples. The kernel `exp(-|x - y|)` has no memory, so the best plan is fixed by the mass
that crosses each gap rightwards (R) and leftwards (L). Their difference is the difference of the two
distribution functions, which leaves one unknown for each gap: the counterflow `min(R, L)`. Cost plus
entropy is convex in these, with a tridiagonal Hessian.
"""

import numpy as np

from fairray.objective.absolute.chain import Chain
from fairray.objective.absolute.interior import solve_flows
from fairray.objective.problem import Measures, Problem, Solution, Term

# Small pairs share one solve; beyond this many nodes the arrays would leave the cache.
BATCH_NODES = 4096


def solve(problem: Problem, epsilon: float, debiased: bool) -> Solution:
    measures, uses = problem.measures, problem.uses
    own = np.flatnonzero(uses).tolist() if debiased else []
    pairs = [*problem.pairs, *((index, index) for index in own)]
    factors = iter([1.0] * len(problem.pairs) + [-uses[index] / 2 for index in own])
    values, gradient, converged = [], np.zeros_like(measures.points), True
    for batch in _batches(measures, pairs):
        chain = Chain.link(measures, batch, epsilon)
        flows = solve_flows(chain)
        values.extend(epsilon * np.add(*flows.cost_and_entropy()))
        scales = np.repeat([next(factors) for _ in batch], chain.sizes)
        gradient += np.bincount(chain.origins, scales * flows.gradient(), len(gradient))
        converged = converged and flows.converged
    own_values = np.zeros(len(measures))
    own_values[own] = values[len(problem.pairs) :]
    distances = values[: len(problem.pairs)] - own_values[np.array(problem.pairs)].sum(axis=1) / 2
    return Solution(distances, gradient / measures.weights, converged)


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
