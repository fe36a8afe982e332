"""Dense Sinkhorn through POT: the reference solver, and the one for plans and for points in space."""

import warnings
from dataclasses import dataclass

import numpy as np

from fairray.objective.problem import Floats, Problem, Solution

# In total mass misplaced by the plan.
TOLERANCE = 1e-7
MAX_ROUNDS = 40
SINKHORN_STEPS = 200
SYMMETRIC_STEPS = 3
QUASI_NEWTON_STEPS = 300


@dataclass(frozen=True)
class DenseTerm:
    """One `W_eps`, with its gradient at each point per unit of mass."""

    value: float
    transport_cost: float
    potentials: tuple[Floats, Floats]
    x_slopes: Floats
    y_slopes: Floats
    converged: bool


def solve(problem: Problem, epsilon: float, cost: str, debiased: bool) -> Solution:
    measures, uses = problem.measures, problem.uses
    slopes, converged = np.zeros_like(measures.points), []

    def add_term(first: int, second: int, factor: float) -> float:
        (x, p), (y, q) = measures[first], measures[second]
        term = solve_term(x.reshape(len(x), -1), p, y.reshape(len(y), -1), q, epsilon, cost)
        slopes[measures.span(first)] += factor * term.x_slopes.reshape(x.shape)
        slopes[measures.span(second)] += factor * term.y_slopes.reshape(y.shape)
        converged.append(term.converged)
        return term.value

    values = np.array([add_term(first, second, 1) for first, second in problem.pairs])
    if debiased:
        own = [add_term(index, index, -count / 2) if count else 0.0 for index, count in enumerate(uses)]
        values -= np.array(own)[problem.pairs].mean(axis=1)
    return Solution(values, slopes, all(converged))


def cost_matrix(x: Floats, y: Floats, cost: str) -> Floats:
    """Half the squared Euclidean distance, or the Euclidean distance, between the rows of x and y."""
    from scipy.spatial.distance import cdist  # Slow to import, and not needed by the fast solver.

    return cdist(x, y, "sqeuclidean") / 2 if cost == "squared" else cdist(x, y)


def log_sum_exp(exponents: Floats) -> Floats:
    """Along each row."""
    peaks = exponents.max(axis=1)
    return peaks + np.log(np.exp(np.maximum(exponents - peaks[:, None], -100.0)).sum(axis=1))


def solve_term(x: Floats, p: Floats, y: Floats, q: Floats, epsilon: float, cost: str) -> DenseTerm:
    """Points have shape (count, dimensions); weights are positive and add up to 1."""
    costs = cost_matrix(x, y, cost)
    is_symmetric = np.array_equal(x, y) and np.array_equal(p, q)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # POT warns after each round; the marginals decide instead.
        f, g, plan, converged = _iterate(p, q, costs / epsilon, is_symmetric)
    pulls = plan if cost == "squared" else np.divide(plan, costs, out=np.zeros_like(plan), where=costs > 0)
    centre = np.median(x, axis=0)
    x, y = x - centre, y - centre
    return DenseTerm(
        value=float(epsilon * (p @ f + q @ g)),
        transport_cost=float((plan * costs).sum()),
        potentials=(epsilon * f, epsilon * g),
        x_slopes=(pulls.sum(1)[:, None] * x - pulls @ y) / p[:, None],
        y_slopes=(pulls.sum(0)[:, None] * y - pulls.T @ x) / q[:, None],
        converged=converged,
    )


def _iterate(p: Floats, q: Floats, costs: Floats, is_symmetric: bool) -> tuple[Floats, Floats, Floats, bool]:
    """Call POT in rounds, each on the cost that the potentials so far leave, so that nothing underflows."""
    import ot

    g = np.zeros(len(q)) if is_symmetric else ot.emd(p, q, costs, numItermax=10**7, log=True)[1]["v"]
    for rounds in range(MAX_ROUNDS + 1):
        f = -log_sum_exp(g + np.log(q) - costs)
        remaining = np.minimum(costs - f[:, None] - g - np.log(p)[:, None] - np.log(q), 200.0)
        plan = np.exp(-remaining)
        converged = bool(np.abs(plan.sum(0) - q).sum() < TOLERANCE)
        if converged or rounds == MAX_ROUNDS:
            break
        if rounds % 2 and not is_symmetric:
            # Sinkhorn's steps alone need a number of them that grows like 1 / epsilon.
            _, log = ot.smooth.smooth_ot_semi_dual(
                q, p, remaining.T, 1.0, "kl", stopThr=1e-15, numItermax=QUASI_NEWTON_STEPS, log=True
            )
            step = log["alpha"]
        else:
            steps = SYMMETRIC_STEPS if is_symmetric else SINKHORN_STEPS
            start = (np.zeros(len(p)), np.zeros(len(q)))
            _, log = ot.sinkhorn(
                p, q, remaining, 1.0, numItermax=steps, stopThr=TOLERANCE / 100, warmstart=start, log=True
            )
            step = np.log(log["v"])
            if is_symmetric:  # The slow mode has opposite signs in the two potentials.
                step = (step + f + np.log(log["u"]) - g) / 2
        if not np.isfinite(step).all():
            break
        g = g + step
    return f, g, plan, converged
