"""A dense float64 Sinkhorn solution that shares no code with fairray and certifies itself.

A plan of the form `p q exp((f + g - cost) / epsilon)` with the right marginals is the optimum, however
it was found. `test_reference.py` also holds it against POT.
"""

import numpy as np
from scipy.linalg import cho_factor, cho_solve

TOLERANCE = 1e-10


def _plan(costs, p, q, g):
    exponents = g + np.log(q) - costs
    peaks = exponents.max(axis=1)
    kernel = np.exp(np.maximum(exponents - peaks[:, None], -150))
    sums = kernel.sum(axis=1)
    f = -peaks - np.log(sums)
    return f, kernel * (p / sums)[:, None], p @ f + q @ g


def _newton(costs, p, q, tolerance):
    g, damping = np.zeros(len(q)), 1e-3
    f, plan, value = _plan(costs, p, q, g)
    for _ in range(2000):
        marginal = plan.sum(axis=0)
        error = np.abs(marginal - q).sum()
        if error < tolerance:
            return f, g, plan
        scaled = plan / np.sqrt(p)[:, None]
        hessian = np.diag(marginal + (damping * error + 1e-12) * (q + marginal)) - scaled.T @ scaled
        trial = g + cho_solve(cho_factor(hessian, check_finite=False), q - marginal)
        outcome = _plan(costs, p, q, trial)
        if outcome[2] >= value - 1e-14 * (1 + np.abs(g).max() + abs(value)):
            g, (f, plan, value), damping = trial, outcome, max(damping / 4, 1e-3)
        else:
            damping *= 10
    raise AssertionError(f"the reference did not converge: its marginal is off by {error}")


def _symmetric(costs, p):
    f = np.zeros(len(p))
    for _ in range(200):
        image, plan, _ = _plan(costs, p, p, f)
        if np.abs(image - f).max() < TOLERANCE:
            return p @ (f + image), plan
        f = f + 2 / 3 * (image - f)
    raise AssertionError("the reference did not converge")


def _annealed(costs, p, q):
    if len(q) > len(p):
        value, plan = _annealed(costs.T, q, p)
        return value, plan.T
    value, temperature = 0.0, max(costs.max() / 10, 1.0)
    while True:
        f, g, plan = _newton(costs / temperature, p, q, TOLERANCE if temperature == 1 else 0.1 * q.min())
        value += temperature * (p @ f + q @ g)
        if temperature == 1:
            return value, plan
        costs, temperature = costs - temperature * (f[:, None] + g), max(temperature / 4, 1.0)


def transport(x, p, y, q, epsilon, cost):
    """`W_eps`, its gradients in x and y, and the plan."""
    differences = x[:, None] - y
    costs, slopes = (
        (differences**2 / 2, differences) if cost == "squared" else (abs(differences), np.sign(differences))
    )
    value, plan = _symmetric(costs / epsilon, p) if x is y else _annealed(costs / epsilon, p, q)
    return epsilon * value, (plan * slopes).sum(axis=1), -(plan * slopes).sum(axis=0), plan


def _normalised(weights, count):
    return np.full(count, 1 / count) if weights is None else np.asarray(weights) / np.sum(weights)


def distance(x, y, epsilon, cost="squared", debiased=True, p=None, q=None):
    """The value, and the gradient in x followed by that in y."""
    x, y = np.array(x, dtype=float), np.array(y, dtype=float)
    p, q = _normalised(p, len(x)), _normalised(q, len(y))
    value, *gradients, _ = transport(x, p, y, q, epsilon, cost)
    for side, (points, weights) in enumerate([(x, p), (y, q)] if debiased else []):
        own, first, second, _ = transport(points, weights, points, weights, epsilon, cost)
        value, gradients[side] = value - own / 2, gradients[side] - (first + second) / 2
    return value, np.concatenate(gradients)


def penalty(scores, groups, epsilon, cost="squared", debiased=True):
    """The sum over groups of the distance from the batch, and its gradient."""
    total, gradient, p = 0.0, np.zeros(len(scores)), _normalised(None, len(scores))
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        members, q = scores[rows], _normalised(None, len(rows))
        value, by_batch, by_group, _ = transport(scores, p, members, q, epsilon, cost)
        if debiased:
            own, first, second, _ = transport(members, q, members, q, epsilon, cost)
            value, by_group = value - own / 2, by_group - (first + second) / 2
        total += value
        gradient += by_batch
        gradient[rows] += by_group
    if debiased:
        own, first, second, _ = transport(scores, p, scores, p, epsilon, cost)
        half = len(np.unique(groups)) / 2
        total, gradient = total - half * own, gradient - half * (first + second)
    return total, gradient


def relative_error(found, expected):
    """In L2 norm, after forgiving an absolute 1e-12."""
    excess = np.linalg.norm(np.asarray(found) - np.asarray(expected)) - 1e-12
    return 0.0 if excess <= 0 else excess / np.linalg.norm(expected)
