"""Differentiable distances between two weighted samples, and the choice of their solver."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch

from fairray.objective import kernels, pot, wasserstein
from fairray.objective.problem import Measures, Problem, Solution
from fairray.objective.samples import EmpiricalMeasures
from fairray.objective.solver import host
from fairray.objective.tensors import Pair, Values, check_choice, check_positive, with_gradient

DISTANCES = ("sinkhorn", "wasserstein", "kl", "mmd_gaussian", "mmd_laplacian")
COSTS = ("squared", "absolute")
SOLVERS = ("fast", "pot")
NOT_CONVERGED = (
    "The Sinkhorn solve did not converge, so the distance and its gradient are approximate. "
    "Raise epsilon, or standardise the scores."
)


class ConvergenceWarning(RuntimeWarning):
    """A Sinkhorn solve stopped short of its tolerance, so its value and gradient are approximate."""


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
        needed = [is_biased or not problem.measures.are_equal(*pair) for pair in problem.pairs.tolist()]
        if all(needed):
            solution = self._dispatch(problem)
            values = solution.values
        elif any(needed):
            solution = self._dispatch(Problem(problem.measures, problem.pairs[needed]))
            values = np.zeros(len(needed))
            values[needed] = solution.values
        else:
            return Solution(np.zeros(len(needed)), np.zeros_like(problem.measures.points))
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
        solver = pot if self.solver == "pot" or problem.measures.points.ndim > 1 else host
        return solver.solve(problem, epsilon, self.cost, self.debiased)


def sinkhorn_distance(
    x: Values,
    y: Values,
    *,
    epsilon: float,
    x_weights: Values | None = None,
    y_weights: Values | None = None,
    cost: str = "squared",
    debiased: bool = True,
    solver: str = "fast",
) -> torch.Tensor:
    """The Sinkhorn distance between two samples, as a 0-d tensor that is differentiable in x and y.

    `W_eps(P, Q)` is the least `E[c(x, y)] + epsilon * KL(plan || P (x) Q)` over plans with marginals P
    and Q. The debiased form is `W_eps(P, Q) - W_eps(P, P) / 2 - W_eps(Q, Q) / 2`.

    Args:
        x, y: shape (points,), or (points, dimensions), which POT solves.
        epsilon: the regularisation, in units of the cost.
        x_weights, y_weights: non-negative, on any scale; uniform by default. They get no gradient.
        cost: `squared` is `|x - y|^2 / 2`; `absolute` is `|x - y|`.
        debiased: subtract the self terms, so that equal samples are at distance zero.
        solver: `fast`, or `pot` for the dense reference solver.

    Warns:
        ConvergenceWarning: if a solve stopped short of its tolerance.
    """
    settings = Settings("sinkhorn", epsilon, cost, debiased, solver)
    value, converged = evaluate(Pair.read(x, y, x_weights, y_weights), settings)
    if not converged:
        warnings.warn(NOT_CONVERGED, ConvergenceWarning, stacklevel=2)
    return value


def wasserstein_distance(
    x: Values, y: Values, *, x_weights: Values | None = None, y_weights: Values | None = None
) -> torch.Tensor:
    """Exact W1 on the line: the area between the two distribution functions."""
    return evaluate(Pair.read(x, y, x_weights, y_weights), Settings("wasserstein"))[0]


def mmd_distance(
    x: Values,
    y: Values,
    *,
    bandwidth: float,
    kernel: str = "gaussian",
    x_weights: Values | None = None,
    y_weights: Values | None = None,
) -> torch.Tensor:
    """The squared maximum mean discrepancy on the line, `E k(x, x') + E k(y, y') - 2 E k(x, y)`.

    `gaussian` is `exp(-(x - y)^2 / (2 bandwidth^2))`; `laplacian` is `exp(-|x - y| / bandwidth)`.
    The square is smooth at zero, which suits a loss; its root is a metric.
    """
    check_choice(kernel, ("gaussian", "laplacian"), "kernel")
    return evaluate(Pair.read(x, y, x_weights, y_weights), Settings(f"mmd_{kernel}", bandwidth=bandwidth))[0]


def kl_distance(
    x: Values,
    y: Values,
    *,
    bandwidth: float,
    x_weights: Values | None = None,
    y_weights: Values | None = None,
) -> torch.Tensor:
    """`KL(p || q)` in nats, between Gaussian kernel density estimates p of x and q of y on the line.

    `bandwidth` is the kernel's standard deviation. A millionth of p is mixed into q, which caps the
    result at `log(1e6)` where the samples do not overlap.
    """
    return evaluate(Pair.read(x, y, x_weights, y_weights), Settings("kl", bandwidth=bandwidth))[0]


def evaluate(pair: Pair, settings: Settings) -> tuple[torch.Tensor, bool]:
    """The distance, and whether every solve converged."""
    both = np.array([[0, 1]])
    if pair.points.shape[1] == 1:
        scores, size = pair.points[:, 0], pair.x_size
        rows = np.concatenate([scores[:size].argsort(), size + scores[size:].argsort()])
        on_line = EmpiricalMeasures.collect(scores, pair.weights, rows, np.array([0, size, len(rows)]))
        solution = settings.solve(Problem(on_line.measures, both))
        gradient = on_line.gradient(solution.slopes)
    elif settings.distance == "sinkhorn":
        rows, gradient = np.concatenate(pair.weighted_rows), np.zeros_like(pair.points)
        offsets = rows.searchsorted([0, pair.x_size, len(pair.points)])
        solution = settings.solve(Problem(Measures(pair.points[rows], pair.weights[rows], offsets), both))
        gradient[rows] = pair.weights[rows, None] * solution.slopes
    else:
        raise ValueError(f"{settings.distance} takes points on the line; sinkhorn takes several dimensions")
    return with_gradient(pair.tensor, solution.values[0], gradient), solution.converged
