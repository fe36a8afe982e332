"""Differentiable distances between two weighted samples."""

import warnings

import numpy as np
import torch

from fairray.objective import pot
from fairray.objective.autograd import with_gradient
from fairray.objective.inputs import Pair, Values, check_choice
from fairray.objective.problem import Floats, Problem, Samples
from fairray.objective.settings import NOT_CONVERGED, ConvergenceWarning, Settings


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
    if pair.points.shape[1] > 1:
        value, gradient, converged = _evaluate_in_space(pair, settings)
    else:
        samples = Samples.of_two(pair.points[:, 0], pair.weights, pair.x_size)
        solution = settings.solve(Problem(samples.measures, [(0, 1)]))
        value, converged = solution.values[0], solution.converged
        gradient = samples.gradient(solution.slopes, len(pair.points))
    return with_gradient(pair.tensor, value, gradient), converged


def _evaluate_in_space(pair: Pair, settings: Settings) -> tuple[float, Floats, bool]:
    if settings.distance != "sinkhorn":
        raise ValueError(f"{settings.distance} takes points on the line; sinkhorn takes several dimensions")
    x_rows, y_rows = pair.weighted_rows
    terms = [(x_rows, y_rows, 1.0)]
    if settings.debiased:
        terms += [(x_rows, x_rows, -0.5), (y_rows, y_rows, -0.5)]
    points, weights = pair.points, pair.weights
    value, slopes, converged = 0.0, np.zeros_like(points), True
    for first, second, factor in terms:
        term = pot.solve_term(
            points[first],
            weights[first],
            points[second],
            weights[second],
            float(settings.epsilon),
            settings.cost,
        )
        value, converged = value + factor * term.value, converged and term.converged
        slopes[first] += factor * term.x_slopes
        slopes[second] += factor * term.y_slopes
    return value, weights[:, None] * slopes, converged
