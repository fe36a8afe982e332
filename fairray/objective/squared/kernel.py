"""The banded kernel between two measures, and the plan that a correction to the potential gives."""

from dataclasses import dataclass

import numpy as np

from fairray.objective.problem import Floats
from fairray.objective.squared.band import Tile

# Entries stay above exp(-150), because subnormal numbers slow the processor a hundredfold.
LOG_FLOOR = -150.0
# A correction this far from the one inside the entries is taken into them, before the floor could matter.
MAX_DRIFT = 30.0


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
