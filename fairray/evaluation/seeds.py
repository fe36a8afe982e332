"""Intervals for a mean over training seeds, which varies with the subjects and with the seeds."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from fairray.evaluation.bootstrap import TAIL, TOO_FEW, percentile_interval

# Enough that the seeds' part adds no simulation error of note.
SEED_DRAWS = 20_000


@dataclass(frozen=True)
class Estimate:
    """One figure of each run, (runs,), and the same on each resample of the subjects, (runs, draws)."""

    values: np.ndarray
    draws: np.ndarray

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.values - other.values, self.draws - other.draws)

    @property
    def mean(self) -> float | None:
        return float(self.values.mean()) if np.isfinite(self.values).all() else None

    def interval(self, seed: int) -> list[float] | None:
        """95%, for the mean over seeds; None when too many resamples lose the rows that it needs.

        Resampling five seeds would understate their variation, so they get Student's t instead, as a
        normal draw scaled by a chi-squared one. The part of the seeds' scatter that comes from these
        particular subjects is in the bootstrap already, and is taken out so as not to count twice.
        """
        known = np.isfinite(self.draws).all(axis=0)
        if self.mean is None or (~known).mean() > TAIL:
            return None
        draws, runs = self.draws[:, known], len(self.values)
        # Noise widens a gap, and resampling adds noise again: keep the draws' shape but not their shift.
        means = draws.mean(axis=0) - draws.mean() + self.mean
        if runs == 1:
            return percentile_interval(means)
        means = np.tile(means, -(-SEED_DRAWS // len(means)))
        scales, normals = _student_parts(runs - 1, len(means), seed)
        scatter = self.values.var(ddof=1) * scales
        from_subjects = (draws - draws.mean(axis=1, keepdims=True)).var(axis=0, ddof=1).mean()
        error = np.sqrt(np.maximum(scatter - from_subjects, 0) / runs)
        return percentile_interval(means + error * normals)

    def record(self, name: str, seed: int, lowest: float) -> dict[str, Any]:
        if self.mean is None:
            return {name: None, f"{name}_reason": "not estimable: too few rows, or rows of one class only"}
        if (interval := self.interval(seed)) is None:
            return {name: self.mean, f"{name}_interval": None, f"{name}_interval_reason": TOO_FEW}
        low, high = interval
        return {name: self.mean, f"{name}_interval": [max(lowest, low), min(1.0, high)]}


@lru_cache(maxsize=8)
def _student_parts(degrees: int, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Draws of the true variance over the observed one, and of a standard normal."""
    random = np.random.default_rng([seed, 2])
    return degrees / random.chisquare(degrees, count), random.standard_normal(count)
