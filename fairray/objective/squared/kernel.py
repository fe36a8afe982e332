"""The Gibbs kernel where it carries mass, as dense tiles along the matching of quantiles, and its plans."""

from dataclasses import dataclass

import numpy as np

from fairray.objective.problem import Floats

TILE_ROWS = 64
# Below this many entries, finding the band costs more than it saves.
DENSE_ENTRIES = 12_000
# Cumulative masses that differ by less than this are equal.
ROUNDING = 1e-13
# Entries stay above exp(-150), because subnormal numbers slow the processor a hundredfold.
LOG_FLOOR = -150.0
# A correction this far from the one inside the entries is taken into them, before the floor could matter.
MAX_DRIFT = 30.0


@dataclass(frozen=True)
class Tile:
    rows: slice
    columns: slice
    log_kernel: Floats


def find_crossings(x: Floats, p: Floats, y: Floats, q: Floats) -> Floats:
    """For each two neighbours in y, the place in x that is indifferent between them.

    These describe a potential on y by its increments. Without regularisation the place is the point of x
    whose mass the two share. It is moved so as to share that mass in the right ratio, which makes the
    potential exact when points are far apart.
    """
    x_levels, y_levels = p.cumsum(), q.cumsum()[:-1]
    shared = x_levels[:-1].searchsorted(y_levels)
    beyond = x_levels[shared] - y_levels
    before = p[shared] - beyond
    left = np.minimum(np.maximum(before, ROUNDING) / q[:-1], 1.0)
    right = np.minimum(np.maximum(beyond, ROUNDING) / q[1:], 1.0)
    midpoints = np.concatenate([x[:1], (x[1:] + x[:-1]) / 2, x[-1:]])
    moved = x[shared] + np.log(left / right) / np.maximum(y[1:] - y[:-1], 1e-100)
    # Where no point is shared, the place is midway between two.
    moved[before < ROUNDING], moved[beyond < ROUNDING] = -np.inf, np.inf
    return np.maximum.accumulate(np.minimum(np.maximum(moved, midpoints[shared]), midpoints[shared + 1]))


def build_tiles(x: Floats, gaps: Floats, crossings: Floats, depth: float) -> list[Tile]:
    """Tiles that hold every entry within `exp(-depth)` of its row's largest, and a column more each side."""
    count = len(gaps) + 1
    if len(x) * count <= DENSE_ENTRIES:
        return [Tile(slice(0, len(x)), slice(0, count), _log_kernel(x, gaps, crossings))]
    tiles, height = [], max(TILE_ROWS, DENSE_ENTRIES // (2 * count))
    for top in range(0, len(x), height):
        rows = x[top : top + height]
        first, last = crossings.searchsorted(rows[0]), crossings.searchsorted(rows[-1])
        first -= _reach(rows[0], gaps[:first][::-1], crossings[:first][::-1], depth)
        last += _reach(rows[-1], gaps[last:], crossings[last:], depth)
        log_kernel = _log_kernel(rows, gaps[first:last], crossings[first:last])
        tiles.append(Tile(slice(top, top + len(rows)), slice(first, last + 1), log_kernel))
    return tiles


def _reach(point: float, gaps: Floats, crossings: Floats, depth: float) -> int:
    """How many columns from its peak a row's logarithm takes to fall by `depth`."""
    window = 128
    while True:
        steps = int(np.abs((crossings[:window] - point) * gaps[:window]).cumsum().searchsorted(depth)) + 1
        if steps <= window or window >= len(gaps):
            return min(steps, len(gaps))
        window *= 4


def _log_kernel(x: Floats, gaps: Floats, crossings: Floats) -> Floats:
    """`g(y) - (x - y)^2 / 2`, less each row's largest value.

    It is summed outwards from that peak. Subtracting the cost from the potential instead would lose
    every digit beside a far outlier, where both are huge.
    """
    increments = (x[:, None] - crossings) * gaps
    result = np.zeros((len(x), len(gaps) + 1))
    np.minimum(increments, 0.0).cumsum(axis=1, out=result[:, 1:])
    result[:, :-1] -= np.maximum(increments, 0.0)[:, ::-1].cumsum(axis=1)[:, ::-1]
    return result


@dataclass(frozen=True)
class Plan:
    """`row_scales[i] * entries[i, j] * column_scales[j]`, tile by tile. Every row has exactly its mass."""

    tiles: list[Tile]
    entries: list[Floats]
    row_scales: Floats
    column_scales: Floats
    correction: Floats
    log_sums: Floats
    marginal: Floats
    objective: float
    error: float


class Kernel:
    """Keeps the exponentials between Newton steps, so that trying a correction costs two products."""

    def __init__(self, tiles: list[Tile], p: Floats, q: Floats) -> None:
        self.tiles, self.p, self.q = tiles, p, q
        self.absorbed, self.peaks = np.zeros(len(q)), np.zeros(len(p))
        self.entries = [np.exp(np.maximum(tile.log_kernel, LOG_FLOOR)) for tile in tiles]

    def plan(self, correction: Floats) -> Plan:
        if np.abs(correction - self.absorbed).max() > MAX_DRIFT:
            self._absorb(correction)
        p, q = self.p, self.q
        column_scales = q * np.exp(correction - self.absorbed)
        sums, marginal = np.empty(len(p)), np.zeros(len(q))
        for tile, entries in zip(self.tiles, self.entries, strict=True):
            sums[tile.rows] = row_sums = entries.dot(column_scales[tile.columns])
            marginal[tile.columns] += (p[tile.rows] / row_sums).dot(entries)
        marginal *= column_scales
        log_sums = self.peaks + np.log(sums)
        objective, error = q.dot(correction) - p.dot(log_sums), np.abs(marginal - q).sum()
        return Plan(
            self.tiles,
            self.entries,
            p / sums,
            column_scales,
            correction,
            log_sums,
            marginal,
            objective,
            error,
        )

    def _absorb(self, correction: Floats) -> None:
        self.absorbed, self.entries = correction, []
        for tile in self.tiles:
            exponents = tile.log_kernel + correction[tile.columns]
            self.peaks[tile.rows] = exponents.max(axis=1)
            self.entries.append(np.exp(np.maximum(exponents - self.peaks[tile.rows, None], LOG_FLOOR)))
