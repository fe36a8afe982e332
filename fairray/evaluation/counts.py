"""What is counted and not resampled: right and wrong decisions, and the rows in each bin of scores."""

from collections.abc import Sequence

import numpy as np

from fairray.evaluation.metrics import CALIBRATION_BINS, calibration_bins
from fairray.evaluation.predictions import MISSING, Predictions
from fairray.results import CalibrationBin, Patients

CONFUSION = ("true_positives", "false_negatives", "false_positives", "true_negatives")


def confusion(predictions: Predictions, rows: np.ndarray, target: int = 1) -> dict[str, float] | None:
    """Of one class against the rest, over those of the rows that have a label. None without decisions."""
    if predictions.labels is None or predictions.decisions is None:
        return None
    rows = rows & (predictions.labels != MISSING)
    cells = 2 * (predictions.labels[rows] != target) + (predictions.decisions[rows] != target)
    return dict(zip(CONFUSION, np.bincount(cells, minlength=4).tolist(), strict=True))


def mean_confusion(runs: Sequence[Predictions], rows: np.ndarray) -> dict[str, float]:
    """The counts of decisions as means over seeds, which need not be whole numbers."""
    each = [counts for run in runs if (counts := confusion(run, rows))]
    return {name: sum(counts[name] for counts in each) / len(each) for name in CONFUSION}


def patients(runs: Sequence[Predictions], rows: np.ndarray) -> Patients:
    """A subject counts once in each class that it has. The errors are means over the seeds."""
    counted: list[float] = []
    for label in (1, 0):
        own = np.flatnonzero(rows & (runs[0].labels == label))
        subjects = runs[0].subjects[own]
        sizes = np.bincount(subjects)
        wrong = np.mean([np.asarray(run.decisions)[own] != label for run in runs], axis=0)
        counted += [int(np.count_nonzero(sizes)), (wrong / sizes[subjects]).sum()]
    cases, missed, others, false_alarms = map(float, counted)
    return Patients(cases=int(cases), missed=missed, others=int(others), false_alarms=false_alarms)


def calibration_curve(runs: Sequence[Predictions], rows: np.ndarray) -> list[CalibrationBin] | None:
    """The bins of the calibration error that hold any of the rows, with the seeds pooled."""
    sums = np.zeros((3, CALIBRATION_BINS))
    for run in runs:
        if not (binned := calibration_bins(run)):
            return None
        bins, scores, came_true = (each[rows & (run.labels != MISSING)] for each in binned)
        sums += [np.bincount(bins, values, CALIBRATION_BINS) for values in (None, scores, came_true)]
    return [
        CalibrationBin(count=int(count), score=scores / count, frequency=came_true / count)
        for count, scores, came_true in sums.T.tolist()
        if count
    ]
