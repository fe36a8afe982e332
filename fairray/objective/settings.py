"""Names a distance, and hands a problem to its solver."""

from dataclasses import dataclass

import numpy as np

from fairray.objective import absolute, kernels, pot, squared, wasserstein
from fairray.objective.inputs import check_choice, check_positive
from fairray.objective.problem import Problem, Solution

DISTANCES = ("sinkhorn", "wasserstein", "kl", "mmd_gaussian", "mmd_laplacian")
COSTS = ("squared", "absolute")
SOLVERS = ("fast", "pot")


class ConvergenceWarning(RuntimeWarning):
    """A Sinkhorn solve stopped short of its tolerance, so its value and gradient are approximate."""


NOT_CONVERGED = (
    "The Sinkhorn solve did not converge, so the distance and its gradient are approximate. "
    "Raise epsilon, or standardise the scores."
)


@dataclass(frozen=True)
class Settings:
    """`epsilon`, `cost`, `debiased` and `solver` apply to Sinkhorn; `bandwidth` to KL and MMD."""

    distance: str = "sinkhorn"
    epsilon: float = 0.01
    cost: str = "squared"
    debiased: bool = True
    solver: str = "fast"
    bandwidth: float = 0.5

    def __post_init__(self) -> None:
        check_choice(self.distance, DISTANCES, "distance")
        check_choice(self.cost, COSTS, "cost")
        check_choice(self.solver, SOLVERS, "solver")
        check_positive(self.epsilon, "epsilon")
        check_positive(self.bandwidth, "bandwidth")

    def solve(self, problem: Problem) -> Solution:
        # Equal measures get an exact zero, not the difference of three rounded solves.
        is_biased = self.distance == "sinkhorn" and not self.debiased
        needed = [is_biased or not problem.measures.are_equal(*pair) for pair in problem.pairs]
        values = np.zeros(len(problem.pairs))
        if not any(needed):
            return Solution(values, np.zeros_like(problem.measures.points))
        pairs = [pair for pair, is_needed in zip(problem.pairs, needed, strict=True) if is_needed]
        solution = self._dispatch(Problem(problem.measures, pairs))
        values[needed] = solution.values
        is_finite = bool(np.isfinite(values).all() and np.isfinite(solution.slopes).all())
        return Solution(values, solution.slopes, solution.converged and is_finite)

    def _dispatch(self, problem: Problem) -> Solution:
        epsilon, bandwidth = float(self.epsilon), float(self.bandwidth)
        match self.distance:
            case "wasserstein":
                return wasserstein.solve(problem)
            case "kl":
                return kernels.solve_kl(problem, bandwidth)
            case "mmd_gaussian":
                return kernels.solve_gaussian_mmd(problem, bandwidth)
            case "mmd_laplacian":
                return kernels.solve_laplacian_mmd(problem, bandwidth)
        if self.solver == "pot":
            return pot.solve(problem, epsilon, self.cost, self.debiased)
        if self.cost == "absolute":
            return absolute.solve(problem, epsilon, self.debiased)
        return squared.solve(problem, epsilon, self.debiased)
