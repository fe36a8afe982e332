"""95% intervals from a bootstrap over subjects, and for a mean over training seeds.

Subjects are drawn with replacement, each with all its rows. The model and its threshold stay fixed.
Beyond 20,000 rows, subjects are drawn in 4,096 random bundles, and areas are resampled to first order.

- A rate, an AUC or a Brier score gets percentiles, or at exactly 0 or 1 Clopper and Pearson's interval. It
  gets none with fewer than 5 subjects in a class that it needs.
- A gap's interval comes from all pairs of groups. Its lower end holds for all at once, so it reaches 0 when
  groups may be equal.
- A worst group's metric and a calibration error get percentiles, joined with their mirror image about the
  estimate. The upper end of an equity-scaled metric discounts what noise adds to the groups' differences.
- A change has three parts: the bootstrap, centred on the estimate; the seeds' variation by Student's t, less
  what the bootstrap holds of it; and for a gap, the change in its noise floor, added on the cautious side. A
  gap's change also reaches zero if over 2.5% of the resamples show no change at all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fairray.evaluation.metrics import GAP_PARTS, MetricArrays, Tally, gap_rates, join
from fairray.evaluation.predictions import Predictions
from fairray.results import Estimate

TAIL = 0.025
NORMAL_QUANTILE = 1.959964
# With fewer subjects, resampling cannot show how much a metric varies.
FEWEST_SUBJECTS = 5
# Rows times draws in one batch: bounds the memory, whatever the table's size.
BATCH_CELLS = 1_000_000
# Enough draws of the seeds' variation that simulating it adds no error of note.
SEED_DRAWS = 20_000


def batch_sizes(draws: int, rows: int, most: int = BATCH_CELLS) -> Iterator[int]:
    size = max(1, min(most, BATCH_CELLS // rows))
    return (min(size, draws - done) for done in range(0, draws, size))


def unit_weights(predictions: Predictions, resamples: int, seed: int) -> Iterator[np.ndarray]:
    """Batches of resamples, as (units, draws): how often each unit was drawn."""
    random, count = np.random.default_rng(seed), predictions.unit_count
    rows = count if predictions.is_large else len(predictions)
    # A batch that stays in the processor's cache is a third faster, and gives the same draws.
    for size in batch_sizes(resamples, rows, max(32, BATCH_CELLS // 3 // rows)):
        drawn = [np.bincount(random.integers(count, size=count), minlength=count) for _ in range(size)]
        yield np.ascontiguousarray(np.array(drawn).T, dtype=float)


def resample(tallies: Sequence[Tally], resamples: int, seed: int) -> list[MetricArrays]:
    """Each tally's metrics on the same resamples, so that they can be compared draw by draw."""
    batches = unit_weights(tallies[0].predictions, resamples, seed)
    drawn = [[tally(weights) for tally in tallies] for weights in batches]
    return [join(parts) for parts in zip(*drawn, strict=True)]


def with_interval(value: float, interval: list[float] | None) -> Estimate:
    return Estimate(value, interval, None if interval else "too few subjects to resample")


def percentile_interval(draws: np.ndarray) -> list[float] | None:
    """Over the resamples in which the metric exists."""
    if len(finite := np.sort(draws[np.isfinite(draws)])) < 2:
        return None
    # As np.quantile, which takes five times as long, in each of a comparison's hundreds of intervals.
    places = [divmod(share * (len(finite) - 1), 1) for share in (TAIL, 1 - TAIL)]
    return [float(finite[int(at)] + part * (finite[int(at) + 1] - finite[int(at)])) for at, part in places]


def metric_interval(name: str, value: float, draws: np.ndarray, subjects: int) -> list[float] | None:
    """A group's percentiles; at 0 or 1, where every resample agrees, Clopper and Pearson's exact interval."""
    if subjects < FEWEST_SUBJECTS:
        return None
    if name == "calibration_error":
        return two_way_interval(value, draws)
    if value in (0, 1):
        bound = float(TAIL ** (1 / subjects))
        return [bound, 1.0] if value == 1 else [0.0, 1 - bound]
    return percentile_interval(draws)


def two_way_interval(value: float, draws: np.ndarray) -> list[float] | None:
    """The percentile interval joined with its mirror image about the estimate.

    A minimum, or a calibration error, is biased, and resampling adds the bias a second time.
    """
    if (interval := percentile_interval(draws)) is None:
        return None
    reach = max(value - interval[0], interval[1] - value)
    return [max(0.0, value - reach), min(1.0, value + reach)]


def scaled_interval(
    differences: np.ndarray, resampled: np.ndarray, overall: np.ndarray, scaled: np.ndarray
) -> list[float] | None:
    """For an equity-scaled metric, from each group's difference to the overall one, observed and resampled.

    Noise alone makes groups differ, so percentiles lie too low. The upper end allows that the sum of the
    differences is smaller by as much as noise can add to it (the triangle inequality).
    """
    low, high = percentile_interval(scaled), percentile_interval(overall)
    if low is None or high is None:
        return None
    noise = np.quantile(np.nansum(np.abs(resampled - differences), axis=0), 1 - 2 * TAIL)
    return [low[0], high[1] / (1 + max(0.0, float(np.nansum(np.abs(differences)) - noise)))]


def gap_interval(
    gap: str, observed: MetricArrays, resampled: MetricArrays, counts: MetricArrays
) -> list[float]:
    """An interval for the largest difference between two groups, from those of all the differences.

    Percentiles of a resampled max - min never reach zero, so they find a gap between equal groups. Here
    the lower end holds for all pairs at once (max-t); the upper end need only hold for the widest pair.
    """
    rates, draws = gap_rates(gap, observed)[..., 0], gap_rates(gap, resampled)
    subjects = gap_rates(gap, {name: counts[name][..., None] for name in GAP_PARTS[gap]})[..., 0]
    deviations = np.nan_to_num(draws - rates[..., None])
    spread = np.sqrt((deviations**2).sum(axis=-1) / np.maximum(np.isfinite(draws).sum(axis=-1), 1))
    # Resampling a small group whose rate is near 0 or 1 shows too little variation (Agresti and Caffo).
    shrunk = (rates * subjects + 1) / (subjects + 2)
    widening = np.sqrt(ratio_or_one(shrunk * (1 - shrunk) * subjects, rates * (1 - rates) * (subjects + 2)))
    errors = np.where(
        spread > 0, spread * np.maximum(widening, 1), np.sqrt(shrunk * (1 - shrunk) / (subjects + 2))
    )
    deviations *= ratio_or_one(errors, spread)[..., None]
    largest = np.zeros(draws.shape[-1])
    for group in range(1, len(rates)):
        scale = np.hypot(errors[:group], errors[group])[..., None]
        statistics = np.abs(deviations[:group] - deviations[group]) / scale
        largest = np.fmax(largest, np.fmax.reduce(statistics, axis=(0, 1)))
    critical = max(NORMAL_QUANTILE, float(np.quantile(largest, 1 - 2 * TAIL)))
    first, second = np.triu_indices(len(rates), 1)
    differences, scale = np.abs(rates[first] - rates[second]), np.hypot(errors[first], errors[second])
    low, high = np.nanmax(differences - critical * scale), np.nanmax(differences + NORMAL_QUANTILE * scale)
    return [max(0.0, float(low)), min(1.0, float(high))]


def ratio_or_one(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.ones_like(numerator), where=denominator > 0)


@dataclass(frozen=True)
class OverSeeds:
    """One metric of each run, (runs,), and the same on each resample of the subjects, (runs, draws)."""

    values: np.ndarray
    draws: np.ndarray

    def __sub__(self, other: "OverSeeds") -> "OverSeeds":
        return OverSeeds(self.values - other.values, self.draws - other.draws)

    @property
    def mean(self) -> float | None:
        return float(self.values.mean()) if np.isfinite(self.values).all() else None

    def with_many_seeds(self) -> "OverSeeds":
        """As if the seeds' variation were averaged away."""
        return OverSeeds(self.values.mean(keepdims=True), self.draws.mean(axis=0, keepdims=True))

    def interval(self, seed: int, among: int = 1, subjects: float = np.inf) -> list[float] | None:
        """95%, for the mean over seeds; None when too many resamples lose the rows that it needs.

        With `among`, so many intervals hold together (Bonferroni), though this one rests on few `subjects`.

        Resampling five seeds would understate their variation, so they get Student's t instead, as a
        normal draw scaled by a chi-squared one. The part of the seeds' scatter that comes from these
        particular subjects is in the bootstrap already, and is taken out so as not to count twice.
        """
        known = np.isfinite(self.draws).all(axis=0)
        if self.mean is None or (~known).mean() > TAIL:
            return None
        draws, runs = self.draws[:, known], len(self.values)
        # Noise widens a gap, and resampling adds noise again: keep the draws' shape but not their shift.
        stretch = _quantile(max(subjects - 1, 1), among) / _quantile(np.inf, 1)
        means = (draws.mean(axis=0) - draws.mean()) * stretch + self.mean
        if runs == 1:
            return percentile_interval(means)
        means = np.tile(means, -(-SEED_DRAWS // len(means)))
        scales, normals = _student_parts(runs - 1, len(means), seed)
        scatter = self.values.var(ddof=1) * scales
        from_subjects = (draws - draws.mean(axis=1, keepdims=True)).var(axis=0, ddof=1).mean()
        error = np.sqrt(np.maximum(scatter - from_subjects, 0) / runs)
        return percentile_interval(
            means + error * normals * _quantile(runs - 1, among) / _quantile(runs - 1, 1)
        )

    def estimate(self, seed: int, lowest: float, among: int = 1, subjects: float = np.inf) -> Estimate:
        if self.mean is None:
            return Estimate(None, reason="not estimable: too few rows, or rows of one class only")
        ends = self.interval(seed, among, subjects)
        return with_interval(self.mean, ends and [max(lowest, ends[0]), min(1.0, ends[1])])


def _quantile(degrees: float, among: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees, 1 - TAIL / among))


@lru_cache(maxsize=8)
def _student_parts(degrees: int, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Draws of the true variance over the observed one, and of a standard normal."""
    random = np.random.default_rng([seed, 2])
    return degrees / random.chisquare(degrees, count), random.standard_normal(count)
