"""Transport between two measures: its value, and each point's potential and move."""

import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy.linalg import lapack

from fairray.objective.problem import CrossTerm, Floats, Side
from fairray.objective.squared.kernel import Kernel, Plan, build_tiles, find_crossings

# The band starts this deep, in the kernel's logarithm, and is deepened if the plan reaches its edge.
DEPTHS = (30.0, 60.0, 240.0, 2000.0)
MAX_STEPS = 100
# Newton's model of an exponential fails over long steps, so neighbours may move apart by only this much.
MAX_JUMP = 3.0
# The Hessian is singular along constants, and nearly so across gaps that no mass crosses.
DAMPING = 1e-12
MAX_HESSIAN_ENTRIES = 30_000_000


def solve_cross(x: Floats, p: Floats, y: Floats, q: Floats, tolerance: float) -> CrossTerm:
    """The entropic cost between two sorted measures, for `(x - y)^2 / 2` and an epsilon of 1."""
    if len(x) < len(y):  # Newton's system has the size of the second measure.
        term = solve_cross(y, q, x, p, tolerance)
        return CrossTerm(term.value, (term.sides[1], term.sides[0]), term.converged)
    gaps, crossings = y[1:] - y[:-1], find_crossings(x, p, y, q)
    correction = np.zeros(len(y))
    for depth in DEPTHS:
        plan = maximise(Kernel(build_tiles(x, gaps, crossings, depth), p, q), correction, tolerance)
        correction, is_inside = plan.correction, _edge_density(plan, p, q) < 10 * tolerance
        if is_inside:
            break

    # Each point is measured from its partner in the matching of quantiles, which keeps the digits.
    peaks, levels = crossings.searchsorted(x), q.cumsum()
    x_partners, y_partners = y[peaks], x[p.cumsum()[:-1].searchsorted(levels - q / 2)]
    start = _starting_potential(y, gaps, crossings, int(levels.searchsorted(0.5)))
    f, g = (x - x_partners) ** 2 / 2 - start[peaks] - plan.log_sums, start + correction
    x_mean, x_square, y_mean, y_square = _moments(x, p, y, x_partners, y_partners, plan)
    sides = (
        Side(f, x_partners - x + x_mean, x_square - x_mean * x_mean),
        Side(g, y_partners - y + y_mean, y_square - y_mean * y_mean),
    )
    return CrossTerm(float(p.dot(f) + q.dot(g)), sides, bool(is_inside and plan.error < tolerance))


def _edge_density(plan: Plan, p: Floats, q: Floats) -> float:
    """The largest `plan / (p q)` where a tile cuts the plan off. It bounds the mass that lies beyond."""
    densities = [0.0]
    for tile, entries in zip(plan.tiles, plan.entries, strict=True):
        corners = ((0, tile.rows.start, tile.columns.start), (-1, tile.rows.stop - 1, tile.columns.stop - 1))
        for corner, row, column in corners:
            if 0 < column < len(q) - 1:
                mass = plan.row_scales[row] * entries[corner, corner] * plan.column_scales[column]
                densities.append(mass / (p[row] * q[column]))
    return max(densities)


def _starting_potential(y: Floats, gaps: Floats, crossings: Floats, middle: int) -> Floats:
    """Summed outwards from the median, so that an outlier's huge potential stays its own."""
    increments, potential = gaps * (y[:-1] + gaps / 2 - crossings), np.zeros(len(y))
    potential[middle + 1 :] = increments[middle:].cumsum()
    potential[:middle] = -increments[:middle][::-1].cumsum()[::-1]
    return potential


def _moments(
    x: Floats, p: Floats, y: Floats, x_partners: Floats, y_partners: Floats, plan: Plan
) -> tuple[Floats, Floats, Floats, Floats]:
    """The mean and mean square of where each point's mass goes, measured from its partner."""
    by_row, by_column = np.empty((2, len(x))), np.zeros((2, len(y)))
    for tile, entries in zip(plan.tiles, plan.entries, strict=True):
        rows, columns = tile.rows, tile.columns
        row_scales, column_scales = plan.row_scales[rows], plan.column_scales[columns]
        offsets = y[columns] - x_partners[rows, None]
        weighted = entries * offsets
        by_row[0, rows], by_row[1, rows] = (
            weighted.dot(column_scales),
            (weighted * offsets).dot(column_scales),
        )
        offsets = x[rows, None] - y_partners[columns]
        weighted = entries * offsets
        by_column[0, columns] += row_scales.dot(weighted)
        by_column[1, columns] += row_scales.dot(weighted * offsets)
    by_row *= plan.row_scales / p
    by_column *= plan.column_scales / plan.marginal
    return by_row[0], by_row[1], by_column[0], by_column[1]


def maximise(kernel: Kernel, correction: Floats, tolerance: float) -> Plan:
    """The semi-dual, `q.g - p.log(K (q exp(g)))`, by damped Newton steps.

    Stops when the plan misplaces less than `tolerance` of the mass, or when the steps run out.
    """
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
