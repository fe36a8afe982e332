"""Maximises the semi-dual, `q.g - p.log(K (q exp(g)))`, by damped Newton steps."""

import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy.linalg import lapack

from fairray.objective.problem import Floats
from fairray.objective.squared.kernel import Kernel, Plan

MAX_STEPS = 100
# Newton's model of an exponential fails over long steps, so neighbours may move apart by only this much.
MAX_JUMP = 3.0
# The Hessian is singular along constants, and nearly so across gaps that no mass crosses.
DAMPING = 1e-12
MAX_HESSIAN_ENTRIES = 30_000_000


def maximise(kernel: Kernel, correction: Floats, tolerance: float) -> Plan:
    """Stops when the plan misplaces less than `tolerance` of the mass, or when the steps run out."""
    plan = kernel.plan(correction)
    for _ in range(MAX_STEPS):
        if not plan.error >= tolerance:
            break
        plan = _improve(kernel, plan)
    return plan


def _improve(kernel: Kernel, plan: Plan) -> Plan:
    step = _newton_step(plan, kernel.p, kernel.q)
    if step is not None:
        for length in (1.0, 0.4, 0.1, 0.02):
            trial = kernel.plan(plan.correction + length * step)
            loss = plan.objective - trial.objective
            if loss <= 0 or loss < 1e-14 * (10 + kernel.q.dot(np.abs(plan.correction))):
                return trial
    # Sinkhorn's own step is slow, but never goes downhill.
    return kernel.plan(plan.correction + np.log(kernel.q / plan.marginal))


def _newton_step(plan: Plan, p: Floats, q: Floats) -> Floats | None:
    """Solves `(diag(marginal) - plan' diag(1 / p) plan) step = q - marginal`, column scales left outside."""
    count, width = len(q), max(entries.shape[1] for entries in plan.entries)
    if count * min(count, 2 * width) > MAX_HESSIAN_ENTRIES:
        return None
    is_banded = 2 * width < count
    if is_banded:  # A square view of band storage, so that tiles add to either kind alike.
        storage = np.zeros((count, 2 * width - 1))
        hessian = as_strided(storage[0, width - 1 :], (count, count), (8 * (2 * width - 2), 8))
        diagonal = storage[:, width - 1]
    else:
        hessian = np.zeros((count, count))
        diagonal = hessian.ravel()[:: count + 1]
    row_factors, inverses = (plan.row_scales / np.sqrt(p))[:, None], 1 / plan.column_scales
    for tile, entries in zip(plan.tiles, plan.entries, strict=True):
        scaled = entries * row_factors[tile.rows]
        hessian[tile.columns, tile.columns] -= scaled.T.dot(scaled)
    diagonal += (plan.marginal + DAMPING * (q + plan.marginal)) * inverses * inverses
    residual = (q - plan.marginal) * inverses
    if is_banded:
        _, step, failure = lapack.dpbsv(storage[:, width - 1 :].T, residual, lower=1)
    else:
        _, step, failure = lapack.dposv(hessian.T, residual, lower=1, overwrite_a=1)
    if failure:
        return None
    step *= inverses
    jumps = step[1:] - step[:-1]
    if np.abs(jumps).max(initial=0.0) > MAX_JUMP:
        step[0], step[1:] = 0.0, np.minimum(np.maximum(jumps, -MAX_JUMP), MAX_JUMP).cumsum()
    return step - q.dot(step)
