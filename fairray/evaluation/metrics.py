"""Each group's metrics and the gaps between groups, for many weightings of the subjects at once.

Overall and for each group:

- `count`, `subjects`, `labels` and `missing_labels` are the rows, distinct subjects, rows of each class, and
  rows without a label.
- `auc` is the area under the ROC curve, in which a tie counts half.
- `sensitivity`, `specificity`, `selection_rate` and `accuracy` are rates of the decisions.
  `balanced_accuracy` is the mean accuracy of the classes.
- `confusion` counts `true_positives`, `false_negatives`, `false_positives` and `true_negatives`.
- `net_benefit`, in a comparison, is the true positives less the false positives over `miss_cost`, as a share
  of the rows (Vickers and Elkin, 2006).
- `patients`, in a comparison, counts subjects: the `cases`, which have the positive label, the `others`, and
  of those the `missed` and the `false_alarms`. A subject with several rows counts once, by the share of them
  that were wrong.
- `ppv` and `npv` are the predictive values, which follow the group's prevalence.
- `average_precision` runs high with few positive rows, and so with folds, within which it is taken.
- `calibration_error` is the mean distance of `score` from `frequency` in the ten equal bins of
  `calibration_curve`, weighted by rows. `brier` is the mean squared error. They need scores from 0 to 1.
- `recall_at_1`, `recall_at_5` and `recall_at_10` are the shares of images whose own text is among the first
  so many of the split's distinct texts. `recall` is their mean.
- `score_distance` and `similarity_distance` are a group's debiased Sinkhorn distance from the whole split, on
  standardised values at epsilon 0.01. They have no interval, and are larger by chance in a small group.

For each attribute:

- `eodds`, the error-rate gap, is the largest minus the smallest sensitivity, or specificity, whichever is
  wider. `dpd`, `auc_gap` and `recall_gap` are the same for the selection rate, AUC and recall.
- `worst_auc` and `worst_recall` are the lowest group's.
- `es_auc` and `es_accuracy` are equity-scaled: `overall / (1 + sum over groups of abs(group - overall))`.
- `missing` counts the rows that are in no group.

With three classes or more, each is set against the rest (`by_class`). AUC, the rates and average precision
are means over the classes that occur; `eodds`, `dpd` and `score_distance` are the largest. Calibration is
that of the highest score, and `brier` sums over the classes.

What cannot be estimated is null, and never 0: a rate whose class is absent, any metric of a group of one row,
a gap of fewer than two groups, or a distance that did not converge. If every row gets the same decision,
`collapsed` is true and `eodds` and `dpd` are null, where fairlearn gives 0.
"""

# A bootstrap resample is a whole-number weight for each unit, so its sums are one sparse product.

from collections.abc import Iterable

import numpy as np

from fairray.evaluation.areas import ExactArea, LinearArea
from fairray.evaluation.predictions import MISSING, Groups, Predictions

RECALL_RANKS = (1, 5, 10)
CALIBRATION_BINS = 10
CLASS_METRICS = ("auc", "sensitivity", "specificity", "selection_rate", "ppv", "npv", "average_precision")
NEEDS_DECISIONS = {
    *("sensitivity", "specificity", "selection_rate", "accuracy", "balanced_accuracy"),
    *("ppv", "npv", "es_accuracy", "eodds", "dpd"),
}

# Name -> (groups, draws); "class_auc" and its like -> (groups, targets, draws). NaN: cannot be estimated.
MetricArrays = dict[str, np.ndarray]
# A gap is the widest spread between groups in any of these metrics.
GAP_PARTS = {
    "eodds": ("class_sensitivity", "class_specificity"),
    "dpd": ("class_selection_rate",),
    "auc_gap": ("auc",),
    "recall_gap": ("recall",),
}


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """NaN where there is nothing to divide by."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def area_within_folds(wins: np.ndarray, positives: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The AUC over the pairs that one model scored. `positives` is (groups, folds, targets, draws).

    A fold weighs its pairs divided by its rows (van Elteren): by pairs alone, a small site would not count.
    """
    weights = rows.sum(axis=1, keepdims=True) / np.maximum(rows, 1)
    pairs = positives * (rows - positives)
    return ratio((wins.reshape(positives.shape) * weights).sum(axis=1), (pairs * weights).sum(axis=1))


def precision_within_folds(precisions: np.ndarray, positives: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The average precision: each positive row's is taken among the rows that its own model scored.

    Without a negative row it would be 1 whatever the scores, so such a fold is left out.
    """
    mixed = positives < rows
    return ratio((precisions.reshape(positives.shape) * mixed).sum(axis=1), (positives * mixed).sum(axis=1))


def calibration_bins(predictions: Predictions) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Each row's bin, its highest score, and whether that came true. None unless scores are probabilities."""
    scores, labels = predictions.scores, predictions.labels
    if scores is None or labels is None or scores.min() < 0 or scores.max() > 1:
        return None
    columns = scores.reshape(len(scores), -1)
    highest, named = columns.max(axis=1), np.array(predictions.task.targets)[columns.argmax(axis=1)]
    return np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], highest), highest, labels == named


def row_recall(rank: np.ndarray) -> np.ndarray:
    """Each row's part in the mean of recall at 1, 5 and 10."""
    return np.mean([rank <= limit for limit in RECALL_RANKS], axis=0)


def usable_codes(groups: Groups, rows: np.ndarray | bool = True) -> np.ndarray:
    """The codes of the chosen rows, -1 elsewhere and for a group of one row, which estimates nothing."""
    codes = np.where(rows, groups.codes, MISSING)
    return np.where(np.bincount(codes + 1)[codes + 1] > 1, codes, MISSING)


def present_targets(predictions: Predictions) -> np.ndarray:
    """The targets that a mean over classes covers: those that occur in the split."""
    assert predictions.labels is not None
    present = np.isin(predictions.task.targets, predictions.labels)
    return present if present.any() else ~present


class Tally:
    """Called with weights of shape (units, draws), gives each group's metrics in each draw."""

    def __init__(self, predictions: Predictions, groups: Groups) -> None:
        self.predictions, self.group_count = predictions, len(groups.names)
        self._entries: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._blocks: dict[str, tuple[slice, int]] = {}
        self._height = 0
        self._areas: list[ExactArea | LinearArea] = []
        if predictions.rank is not None:
            codes = usable_codes(groups)
            self._add("ranked", codes, 1.0)
            for limit in RECALL_RANKS:
                self._add(f"recall_at_{limit}", codes, predictions.rank <= limit)
        if predictions.unfamiliar is not None:
            self._add("screened", usable_codes(groups), 1.0)
            self._add("unfamiliar", usable_codes(groups), predictions.unfamiliar)
        if predictions.labels is not None:
            self._add_classification(usable_codes(groups, predictions.labels != MISSING))
        self._matrix = self._assemble() if self._entries else None

    def _add(
        self,
        name: str,
        codes: np.ndarray,
        values: np.ndarray | float,
        cells: np.ndarray | int = 0,
        of: int = 1,
    ) -> None:
        """Ask for the sum of `values` in each group, in each `of` so many cells."""
        amounts = np.broadcast_to(np.asarray(values, dtype=float), codes.shape)
        kept = (codes != MISSING) & (amounts != 0)
        places = self._height + codes * of + cells
        self._entries.append((amounts[kept], places[kept], self.predictions.units[kept]))
        self._blocks[name] = slice(self._height, self._height + self.group_count * of), of
        self._height += self.group_count * of

    def _add_classification(self, codes: np.ndarray) -> None:
        predictions, class_count = self.predictions, len(self.predictions.task.classes)
        labels, scores = predictions.labels, predictions.scores
        assert labels is not None and scores is not None
        folds, fold_count = predictions.fold_codes, predictions.fold_count
        self._add("labels", codes, 1.0, folds * class_count + labels, fold_count * class_count)
        cells = np.where(codes == MISSING, MISSING, codes * fold_count + folds)
        columns = scores.reshape(len(scores), -1)
        area = LinearArea if predictions.is_large else ExactArea
        self._areas = [
            area(column, labels == target, cells, self.group_count * fold_count, predictions.units)
            for column, target in zip(columns.T, predictions.task.targets, strict=True)
        ]
        if (decisions := predictions.decisions) is not None:
            self._add("decisions", codes, 1.0, decisions, class_count)
            self._add("hits", codes, decisions == labels, labels, class_count)
        if binned := calibration_bins(predictions):
            outcomes = labels[:, None] == np.array(predictions.task.targets)
            self._add("brier", codes, ((columns - outcomes) ** 2).sum(axis=1))
            bins, highest, came_true = binned
            self._add("surplus", codes, highest - came_true, bins, CALIBRATION_BINS)

    def _assemble(self) -> object:
        from scipy.sparse import csc_array

        amounts, places, units = (np.concatenate(part) for part in zip(*self._entries, strict=True))
        self._entries.clear()
        return csc_array((amounts, (places, units)), shape=(self._height, self.predictions.unit_count))

    def observed(self) -> MetricArrays:
        """The metrics of the split as it is: a single draw."""
        return self(np.ones((self.predictions.unit_count, 1)))

    def __call__(self, weights: np.ndarray) -> MetricArrays:
        if self._matrix is None:
            return {}
        totals, groups, draws = self._matrix @ weights, self.group_count, weights.shape[1]
        sums = {name: totals[block].reshape(groups, of, draws) for name, (block, of) in self._blocks.items()}
        metrics = self._classification(sums, weights) if "labels" in sums else {}
        if "screened" in sums:
            metrics["unfamiliar"] = ratio(sums["unfamiliar"], sums["screened"])[:, 0]
        if "ranked" in sums:
            names = [f"recall_at_{limit}" for limit in RECALL_RANKS]
            metrics |= {name: ratio(sums[name], sums["ranked"])[:, 0] for name in names}
            metrics["recall"] = np.mean([metrics[name] for name in names], axis=0)
        return metrics

    def _classification(self, sums: MetricArrays, weights: np.ndarray) -> MetricArrays:
        task, folds = self.predictions.task, self.predictions.fold_count
        targets, present = task.targets, present_targets(self.predictions)
        by_fold = sums["labels"].reshape(self.group_count, folds, len(task.classes), weights.shape[1])
        labels = by_fold.sum(axis=1)
        rows, unknown = labels.sum(axis=1), np.full_like(labels, np.nan)
        hits, decisions = sums.get("hits", unknown), sums.get("decisions", unknown)
        positives = labels[:, targets]
        negatives = rows[:, None] - positives
        true_negatives = negatives - (decisions - hits)[:, targets]
        wins, precisions = np.stack([area.sums(weights) for area in self._areas], axis=2)
        in_folds = by_fold[:, :, targets], by_fold.sum(axis=2, keepdims=True)
        by_class = {
            "auc": area_within_folds(wins, *in_folds),
            "sensitivity": ratio(hits[:, targets], positives),
            "specificity": ratio(true_negatives, negatives),
            "selection_rate": ratio(decisions[:, targets], rows[:, None]),
            "ppv": ratio(hits[:, targets], decisions[:, targets]),
            "npv": ratio(true_negatives, rows[:, None] - decisions[:, targets]),
            "average_precision": precision_within_folds(precisions, *in_folds),
        }
        metrics = {name: values[:, present].mean(axis=1) for name, values in by_class.items()}
        if task.scores_each_class:
            # The selection rate's mean over the classes is a constant.
            metrics["selection_rate"] = unknown[:, 0]
            balanced = metrics["sensitivity"] if present.sum() > 1 else unknown[:, 0]
        else:
            balanced = (metrics["sensitivity"] + metrics["specificity"]) / 2
        return {
            **metrics,
            "accuracy": ratio(hits.sum(axis=1), rows),
            "balanced_accuracy": balanced,
            "calibration_error": ratio(np.abs(sums.get("surplus", unknown)).sum(axis=1), rows),
            "brier": ratio(sums.get("brier", unknown)[:, 0], rows),
            **{f"class_{name}": values for name, values in by_class.items()},
            "class_prevalence": ratio(positives, rows[:, None]),
        }


def subject_counts(predictions: Predictions, groups: Groups) -> MetricArrays:
    """For each metric and group, the subjects that it rests on: those of the rarest class that it needs."""

    def count(rows: np.ndarray | bool) -> np.ndarray:
        keys = groups.codes * predictions.subject_count + predictions.subjects
        keys = np.sort(keys[rows & (groups.codes != MISSING)])
        distinct = keys[np.diff(keys, prepend=-1) > 0]
        return np.bincount(distinct // predictions.subject_count, minlength=len(groups.names))

    counts = dict.fromkeys(
        ("recall", "recall_at_1", "recall_at_5", "recall_at_10", "unfamiliar"), count(True)
    )
    if (labels := predictions.labels) is None:
        return counts
    labelled, targets = labels != MISSING, predictions.task.targets
    counts |= dict.fromkeys(("accuracy", "selection_rate", "calibration_error", "brier"), count(labelled))
    positives = np.column_stack([count(labels == target) for target in targets])
    negatives = np.column_stack([count(labelled & (labels != target)) for target in targets])
    by_class = {"sensitivity": positives, "specificity": negatives, "auc": np.minimum(positives, negatives)}
    by_class["average_precision"] = by_class["auc"]
    decisions = labels if predictions.decisions is None else predictions.decisions
    by_class["ppv"] = np.column_stack([count(labelled & (decisions == target)) for target in targets])
    by_class["npv"] = np.column_stack([count(labelled & (decisions != target)) for target in targets])
    for name, values in by_class.items():
        counts[f"class_{name}"], counts[name] = values, values[:, present_targets(predictions)].min(axis=1)
    counts["class_selection_rate"] = np.repeat(counts["accuracy"][:, None], len(targets), axis=1)
    return counts | {"balanced_accuracy": counts["auc"]}


def join(batches: Iterable[MetricArrays]) -> MetricArrays:
    """Several batches of draws as one."""
    parts = list(batches)
    return {name: np.concatenate([part[name] for part in parts], axis=-1) for name in parts[0]}


def gap_rates(gap: str, metrics: MetricArrays) -> np.ndarray:
    """What the gap compares, as (groups, rates, draws)."""
    parts = [metrics[name] for name in GAP_PARTS[gap]]
    return np.concatenate([part if part.ndim == 3 else part[:, None] for part in parts], axis=1)


def gap_size(gap: str, metrics: MetricArrays) -> np.ndarray:
    """Largest minus smallest among the groups that can be estimated; NaN with fewer than two of them."""
    rates = gap_rates(gap, metrics)
    spreads = np.fmax.reduce(rates, axis=0, initial=-np.inf) - np.fmin.reduce(rates, axis=0, initial=np.inf)
    spreads[np.isfinite(rates).sum(axis=0) < 2] = np.nan
    # The false positive rate alone would pass for a small EOdds: some class must have both of its rates.
    complete = np.isfinite(spreads).reshape(len(GAP_PARTS[gap]), -1, rates.shape[-1]).all(axis=0).any(axis=0)
    return np.where(complete, np.fmax.reduce(spreads, axis=0), np.nan)


def equity_scaled(overall: np.ndarray, by_group: np.ndarray) -> np.ndarray:
    """overall / (1 + sum over groups of |group - overall|), from Luo et al., arXiv 2403.19949."""
    scaled = overall / (1 + np.nansum(np.abs(by_group - overall), axis=0))
    # With one group left there is no disparity to see, which must not read as none.
    return np.where(np.isfinite(by_group).sum(axis=0) < 2, np.nan, scaled)


def across_groups(overall: MetricArrays, by_group: MetricArrays) -> MetricArrays:
    """An attribute's metrics, each of shape (draws,)."""
    metrics = {}
    if "auc" in by_group:
        metrics["es_auc"] = equity_scaled(overall["auc"][0], by_group["auc"])
        metrics["es_accuracy"] = equity_scaled(overall["accuracy"][0], by_group["accuracy"])
    for name in ("auc", "recall"):
        if name in by_group:
            # fmin passes over the groups that cannot be estimated.
            metrics[f"worst_{name}"] = np.fmin.reduce(by_group[name], axis=0, initial=np.nan)
    return metrics | {
        gap: gap_size(gap, by_group) for gap, parts in GAP_PARTS.items() if parts[0] in by_group
    }
