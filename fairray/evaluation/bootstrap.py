"""95% intervals from a bootstrap over subjects."""

from collections.abc import Iterator, Sequence

import numpy as np

from fairray.evaluation.gaps import GAP_PARTS, gap_rates
from fairray.evaluation.predictions import MISSING, Groups, Predictions
from fairray.evaluation.tally import Figures, Tally, join, present_targets

TAIL = 0.025
NORMAL_QUANTILE = 1.959964
# With fewer, resampling cannot show how much a figure varies.
FEWEST_SUBJECTS = 5
TOO_FEW = "too few subjects to resample"
# Rows times draws in one batch: bounds the memory, whatever the table's size.
BATCH_CELLS = 1_000_000


def batch_sizes(draws: int, rows: int) -> Iterator[int]:
    size = max(1, BATCH_CELLS // rows)
    return (min(size, draws - done) for done in range(0, draws, size))


def resample(tallies: Sequence[Tally], resamples: int, seed: int) -> list[Figures]:
    """Each tally's figures on the same resamples, so that they can be compared draw by draw."""
    random = np.random.default_rng(seed)
    predictions = tallies[0].predictions
    count, batches = predictions.subject_count, []
    for size in batch_sizes(resamples, len(predictions)):
        drawn = [np.bincount(random.integers(count, size=count), minlength=count) for _ in range(size)]
        weights = np.ascontiguousarray(np.array(drawn).T, dtype=float)
        batches.append([tally(weights) for tally in tallies])
    return [join(parts) for parts in zip(*batches, strict=True)]


def subject_counts(predictions: Predictions, groups: Groups) -> Figures:
    """For each figure and group, the subjects that it rests on: those of the rarest class that it needs."""

    def count(rows: np.ndarray | bool) -> np.ndarray:
        keys = groups.codes * predictions.subject_count + predictions.subjects
        distinct = np.unique(keys[rows & (groups.codes != MISSING)])
        return np.bincount(distinct // predictions.subject_count, minlength=len(groups.names))

    counts = dict.fromkeys(("recall", "recall_at_1", "recall_at_5", "recall_at_10"), count(True))
    if (labels := predictions.labels) is None:
        return counts
    labelled, targets = labels != MISSING, predictions.targets
    counts |= dict.fromkeys(("accuracy", "selection_rate", "calibration_error", "brier"), count(labelled))
    positives = np.column_stack([count(labels == target) for target in targets])
    negatives = np.column_stack([count(labelled & (labels != target)) for target in targets])
    by_class = {"sensitivity": positives, "specificity": negatives, "auc": np.minimum(positives, negatives)}
    for name, values in by_class.items():
        counts[f"class_{name}"], counts[name] = values, values[:, present_targets(predictions)].min(axis=1)
    counts["class_selection_rate"] = np.repeat(counts["accuracy"][:, None], len(targets), axis=1)
    return counts | {"balanced_accuracy": counts["auc"]}


def percentile_interval(draws: np.ndarray) -> list[float] | None:
    """Over the resamples in which the figure exists."""
    finite = draws[np.isfinite(draws)]
    return np.quantile(finite, [TAIL, 1 - TAIL]).tolist() if len(finite) > 1 else None


def rate_interval(value: float, draws: np.ndarray, subjects: int) -> list[float] | None:
    """The percentile interval; at 0 or 1, where every resample agrees, Clopper and Pearson's exact one."""
    if subjects < FEWEST_SUBJECTS:
        return None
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
    """For an equity-scaled figure, from each group's difference to the overall one, observed and resampled.

    Noise alone makes groups differ, so percentiles lie too low. The upper end allows that the sum of the
    differences is smaller by as much as noise can add to it (the triangle inequality).
    """
    low, high = percentile_interval(scaled), percentile_interval(overall)
    if low is None or high is None:
        return None
    noise = np.quantile(np.nansum(np.abs(resampled - differences), axis=0), 1 - 2 * TAIL)
    return [low[0], high[1] / (1 + max(0.0, float(np.nansum(np.abs(differences)) - noise)))]


def gap_interval(gap: str, observed: Figures, resampled: Figures, counts: Figures) -> list[float]:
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
