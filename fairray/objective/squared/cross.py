"""Transport between two measures, by damped Newton steps on the semi-dual."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy.linalg import lapack

from fairray.objective.problem import Floats
from fairray.objective.squared.band import Tile, build_tiles, find_crossings
from fairray.objective.squared.term import CrossTerm, Side

# In total mass misplaced by the plan.
TOLERANCE = 1e-10
MAX_STEPS = 100
# The band starts this deep, in the kernel's logarithm, and is deepened if the plan reaches its edge.
DEPTHS = (32.0, 64.0, 256.0, 2048.0)
EDGE_DENSITY = 1e-9
# Newton's model of an exponential fails over long steps.
MAX_JUMP = 3.0
# The Hessian is singular along constants, and nearly so across gaps that no mass crosses.
DAMPING = 1e-12
MAX_HESSIAN_ENTRIES = 30_000_000
# Entries stay above exp(-100), because subnormal numbers slow the processor a hundredfold.
LOG_FLOOR = -100.0


@dataclass(frozen=True)
class _Iterate:
    """A correction to the starting potential on y, and the plan it gives once every row has its mass."""

    correction: Floats
    conditionals: list[Floats]
    log_sums: Floats
    marginal: Floats
    objective: float
    error: float


def solve_cross(x: Floats, p: Floats, y: Floats, q: Floats) -> CrossTerm:
    """`W_1` between two sorted measures, under the cost `(x - y)^2 / 2`."""
    if len(x) < len(y):  # Newton's system has the size of the second measure.
        term = solve_cross(y, q, x, p)
        return CrossTerm(term.value, (term.sides[1], term.sides[0]), term.converged)
    gaps, crossings = y[1:] - y[:-1], find_crossings(x, p, y, q)
    correction = np.zeros(len(y))
    for depth in DEPTHS:
        tiles = build_tiles(x, gaps, crossings, depth)
        iterate = _maximise(tiles, p, q, correction)
        correction, is_inside = iterate.correction, _is_inside(tiles, iterate, q)
        if is_inside:
            break
    f, g = _potentials(x, y, q, crossings, iterate)
    x_moments, y_moments = _moments(x, p, y, q, crossings, tiles, iterate)
    sides = Side(f, *x_moments), Side(g, *y_moments)
    return CrossTerm(float(p @ f + q @ g), sides, is_inside and iterate.error < TOLERANCE)


def _evaluate(tiles: list[Tile], p: Floats, q: Floats, correction: Floats) -> _Iterate:
    shifts, conditionals = correction + np.log(q), []
    log_sums, marginal = np.empty(len(p)), np.zeros(len(q))
    for tile in tiles:
        entries = tile.log_kernel + shifts[tile.columns]
        peaks = entries.max(axis=1)
        entries -= peaks[:, None]
        np.exp(np.maximum(entries, LOG_FLOOR, out=entries), out=entries)
        sums = entries.sum(axis=1)
        entries *= (1 / sums)[:, None]
        log_sums[tile.rows] = peaks + np.log(sums)
        marginal[tile.columns] += p[tile.rows] @ entries
        conditionals.append(entries)
    objective, error = q @ correction - p @ log_sums, np.abs(marginal - q).sum()
    return _Iterate(correction, conditionals, log_sums, marginal, objective, error)


def _maximise(tiles: list[Tile], p: Floats, q: Floats, correction: Floats) -> _Iterate:
    iterate = _evaluate(tiles, p, q, correction)
    for _ in range(MAX_STEPS):
        if not iterate.error >= TOLERANCE:
            break
        iterate = _improve(tiles, p, q, iterate)
    return iterate


def _improve(tiles: list[Tile], p: Floats, q: Floats, iterate: _Iterate) -> _Iterate:
    step = _newton_step(tiles, p, q, iterate)
    if step is not None:
        rounding = 1e-14 * (1 + q @ np.abs(iterate.correction))
        for length in (1.0, 0.4, 0.1, 0.02):
            trial = _evaluate(tiles, p, q, iterate.correction + length * step)
            if trial.objective >= iterate.objective - rounding:
                return trial
    # Sinkhorn's own step is slow, but never goes downhill.
    return _evaluate(tiles, p, q, iterate.correction + np.log(q / iterate.marginal))


def _newton_step(tiles: list[Tile], p: Floats, q: Floats, iterate: _Iterate) -> Floats | None:
    count, width = len(q), max(tile.log_kernel.shape[1] for tile in tiles)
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
    roots = np.sqrt(p)[:, None]
    for tile, conditional in zip(tiles, iterate.conditionals, strict=True):
        scaled = conditional * roots[tile.rows]
        hessian[tile.columns, tile.columns] -= scaled.T @ scaled
    diagonal += iterate.marginal + DAMPING * (q + iterate.marginal)
    residual = q - iterate.marginal
    if is_banded:
        _, step, failure = lapack.dpbsv(storage[:, width - 1 :].T, residual, lower=1)
    else:
        _, step, failure = lapack.dposv(hessian.T, residual, lower=1, overwrite_a=1)
    if failure:
        return None
    jumps = step[1:] - step[:-1]
    if np.abs(jumps).max() > MAX_JUMP:
        step[0], step[1:] = 0.0, np.clip(jumps, -MAX_JUMP, MAX_JUMP).cumsum()
    return step - q @ step


def _is_inside(tiles: list[Tile], iterate: _Iterate, q: Floats) -> bool:
    """Whether the plan has died away wherever a tile cuts it off; it only falls from there."""
    for tile, conditional in zip(tiles, iterate.conditionals, strict=True):
        first, last = tile.columns.start, tile.columns.stop - 1
        if first > 0 and conditional[0, 0] > EDGE_DENSITY * q[first]:
            return False
        if last < len(q) - 1 and conditional[-1, -1] > EDGE_DENSITY * q[last]:
            return False
    return True


def _potentials(
    x: Floats, y: Floats, q: Floats, crossings: Floats, iterate: _Iterate
) -> tuple[Floats, Floats]:
    increments = (y[1:] - y[:-1]) * ((y[1:] + y[:-1]) / 2 - crossings)
    # Summed outwards from the median, so that an outlier's huge potential stays its own.
    middle, start = int(q.cumsum().searchsorted(0.5)), np.zeros(len(y))
    start[middle + 1 :] = increments[middle:].cumsum()
    start[:middle] = -increments[:middle][::-1].cumsum()[::-1]
    peaks = crossings.searchsorted(x)
    return (x - y[peaks]) ** 2 / 2 - start[peaks] - iterate.log_sums, start + iterate.correction


def _moments(
    x: Floats, p: Floats, y: Floats, q: Floats, crossings: Floats, tiles: list[Tile], iterate: _Iterate
) -> tuple[tuple[Floats, Floats], tuple[Floats, Floats]]:
    """The mean and variance of each point's move, measured from its quantile's partner to keep the digits."""
    x_partners = y[crossings.searchsorted(x)]
    y_partners = x[p.cumsum()[:-1].searchsorted(q.cumsum() - q / 2)]
    x_mean, x_square = np.empty((2, len(x)))
    y_mean, y_square = np.zeros((2, len(y)))
    for tile, conditional in zip(tiles, iterate.conditionals, strict=True):
        rows, columns = tile.rows, tile.columns
        offsets = y[columns] - x_partners[rows, None]
        weighted = conditional * offsets
        x_mean[rows], x_square[rows] = weighted.sum(axis=1), np.vecdot(weighted, offsets)
        offsets = x[rows, None] - y_partners[columns]
        weighted = conditional * offsets
        y_mean[columns] += p[rows] @ weighted
        y_square[columns] += p[rows] @ (weighted * offsets)
    y_mean /= iterate.marginal
    y_square /= iterate.marginal
    return (x_partners - x + x_mean, x_square - x_mean**2), (y_partners - y + y_mean, y_square - y_mean**2)
