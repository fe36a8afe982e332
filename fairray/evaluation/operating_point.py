"""What a threshold says about the cost of errors, and what moving it alone would do."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fairray.data.groups import Groups
from fairray.evaluation.metrics import NEEDS_DECISIONS, MetricArrays, Tally, gap_size
from fairray.evaluation.predictions import MISSING, Predictions
from fairray.evaluation.rules import Threshold

# The share of the rows that may change places, as by rounding, between two rankings that are the same.
REORDERED = 1e-3


def net_benefit(metrics: MetricArrays, miss_cost: float) -> np.ndarray:
    """Of a label with two classes, as (groups, draws). A class that is absent adds nothing."""
    prevalence = metrics["class_prevalence"][:, 0]
    found, false_alarms = np.nan_to_num(metrics["sensitivity"]), np.nan_to_num(1 - metrics["specificity"])
    return prevalence * found - (1 - prevalence) * false_alarms / miss_cost


def implied_miss_cost(runs: Sequence[Predictions]) -> float:
    """Whoever acts on a risk of 1 in 10 holds a miss to be as bad as 9 false alarms.

    Scores need not be calibrated, so the risk is read from the labels of the rows next to the threshold.
    """
    counts = np.zeros(2)
    for run in runs:
        # The width that balances the bias and the noise of such a local mean.
        share = len(run) ** -0.2 / 2
        for fold in run.each_fold():
            labels, scores = np.asarray(fold.labels), np.asarray(fold.scores)
            labelled = labels != MISSING
            cut = int((np.asarray(fold.decisions)[labelled] == 0).sum())
            reach = int(max(1, min(share * labelled.sum(), cut / 2, (labelled.sum() - cut) / 2)))
            # Tied rows share their risk, or it would depend on the order of the table.
            _, level, sizes = np.unique(scores[labelled], return_inverse=True, return_counts=True)
            risks = np.repeat(np.bincount(level, labels[labelled]) / sizes, sizes)
            near = risks[max(0, cut - reach) : cut + reach]
            counts += (1 - near).sum(), near.sum()
    others, cases = counts / len(runs) + 0.5
    return float(others / cases)


def gap_if_moved(
    control: Sequence[Predictions], candidate: Sequence[Predictions], groups: Groups, gap: str
) -> float | None:
    """The control's gap at the threshold at which it selects as many rows as the candidate."""
    if not control[0].task.has_threshold or gap not in NEEDS_DECISIONS:
        return None
    folds, sizes = control[0].fold_codes, []
    passed = 1 - np.mean([np.asarray(run.decisions) for run in candidate], axis=0)
    for run in control:
        rules = [
            Threshold(np.quantile(np.asarray(run.scores)[rows], passed[rows].mean()) if rows.any() else 0)
            for rows in (folds == fold for fold in range(run.fold_count))
        ]
        sizes.append(gap_size(gap, Tally(replace(run, fold_rules=rules), groups).observed())[0])
    return float(np.mean(sizes)) if np.isfinite(sizes).all() else None


def only_decides_otherwise(control: Sequence[Predictions], candidate: Sequence[Predictions]) -> bool:
    """Whether each candidate ranks the rows as its control does, and yet makes other decisions."""
    if not control[0].judged[0].task.has_threshold:
        return False
    pairs = [
        pair
        for before, after in zip([*control] * (len(candidate) // len(control)), candidate, strict=True)
        for pair in zip(before.judged, after.judged, strict=True)
    ]
    differs = any(
        not np.array_equal(np.asarray(old.decisions), np.asarray(new.decisions)) for old, new in pairs
    )
    return differs and all(_same_ranking(*pair) for pair in pairs)


def _same_ranking(first: Predictions, second: Predictions) -> bool:
    ours, theirs = np.asarray(first.scores), np.asarray(second.scores)
    order = np.lexsort((theirs, ours, first.fold_codes))
    reordered = (np.diff(theirs[order]) < 0) & (np.diff(first.fold_codes[order]) == 0)
    return bool(reordered.mean() <= REORDERED) and second.collapse is None and first.collapse is None
