"""From scores to decisions, and whether a model still tells rows apart."""

import numpy as np

from fairray.errors import UserError
from fairray.evaluation.predictions import MISSING, Predictions

# Relative to the values' size: a few roundings in float32.
FLAT_RANGE = 1e-6


def choose_threshold(predictions: Predictions) -> float | None:
    """The threshold with the highest balanced accuracy, halfway between two neighbouring scores.

    A row is selected when its score exceeds it. None without labels, with three classes or more
    (the highest score decides), and when the rows hold one class only.
    """
    labels, scores = predictions.labels, predictions.scores
    if labels is None or scores is None or predictions.multiclass:
        return None
    labelled = labels != MISSING
    levels, level = np.unique(scores[labelled], return_inverse=True)
    negatives, positives = (
        np.bincount(level[labels[labelled] == code], minlength=len(levels)).cumsum() for code in (0, 1)
    )
    if not (negatives.any() and positives.any()):
        return None
    # Balanced accuracy up to scale and shift, in whole numbers so that ties are exact.
    merit = negatives * positives[-1] - positives * negatives[-1]
    if len(levels) == 1 or merit[:-1].max() < 0:
        return float(levels[-1])
    best = np.flatnonzero(merit[:-1] == merit.max())
    cut = best[len(best) // 2]
    halfway = levels[cut] / 2 + levels[cut + 1] / 2
    return float(halfway if halfway < levels[cut + 1] else levels[cut])


def decide(predictions: Predictions, threshold: float | None) -> np.ndarray | None:
    """Each row's predicted class; None without scores, or with two classes and no threshold."""
    if predictions.scores is None:
        return None
    if predictions.multiclass:
        return predictions.scores.argmax(axis=1)
    if threshold is not None and not np.isfinite(threshold):
        raise UserError(f"the threshold must be a finite number, not {threshold}")
    return None if threshold is None else (predictions.scores > threshold).astype(np.int64)


def is_flat(values: np.ndarray | None) -> bool:
    """Whether all rows hold the same value, up to rounding."""
    if values is None or len(values) < 2:
        return False
    return bool(np.ptp(values, axis=0).max() <= FLAT_RANGE * np.abs(values).max())


def collapses(predictions: Predictions, threshold: float | None) -> dict[str, str]:
    """The gaps that would be zero only because the model has failed, each with the reason."""
    found: dict[str, str] = {}
    if is_flat(predictions.similarity):
        found["recall_gap"] = "the model has collapsed: every image matches its text equally"
    elif predictions.rank is not None and predictions.rank.min() > 10:
        found["recall_gap"] = "the model has collapsed: no image finds its own text among the first 10"
    if predictions.labels is None or predictions.scores is None:
        return found
    labelled = predictions.labels != MISSING
    decisions = decide(predictions, threshold)
    if is_flat(predictions.scores[labelled]):
        reason = "the model has collapsed: it gives every row the same score"
        found |= dict.fromkeys(("eodds", "dpd", "auc_gap"), reason)
    elif decisions is not None and labelled.sum() > 1 and np.ptp(decisions[labelled]) == 0:
        found |= dict.fromkeys(("eodds", "dpd"), "the model has collapsed: every row gets the same decision")
    return found


def collapse_reason(predictions: Predictions, threshold: float | None) -> str | None:
    """Why the model fails at its task, which is retrieval only when there is no label."""
    return collapses(predictions, threshold).get("recall_gap" if predictions.labels is None else "eodds")
