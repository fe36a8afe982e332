"""The noise floor: the gap that equally served groups of these sizes would show by chance.

Subjects swap groups at random; for `eodds` and `auc_gap` they swap within a label. The *noise floor* is the
`mean` of the gap that results, and the *chance limit* its 95th percentile, `p95`. Beyond 20,000 rows, swaps
are replaced by their normal approximation. One tiny group lifts both for the whole attribute. Each finding is
shuffled separately, and the interval of a mean gap is the mean of the findings' intervals, which errs on the
wide side.
"""

from collections.abc import Iterator

import numpy as np

from fairray.evaluation.bootstrap import batch_sizes
from fairray.evaluation.metrics import (
    MetricArrays,
    area_within_folds,
    gap_size,
    join,
    present_targets,
    ratio,
    row_recall,
    usable_codes,
)
from fairray.evaluation.predictions import MISSING, Groups, Predictions
from fairray.results import NoiseFloor


def noise_floors(
    predictions: Predictions, groups: Groups, gaps: list[str], draws: int, seed: int
) -> dict[str, NoiseFloor | None]:
    """The mean and 95th percentile of each gap by chance."""
    each = [chance_gaps(of, groups, gaps, draws, seed) for of in predictions.judged]
    return {gap: floor_of(np.mean([sizes[gap] for sizes in each], axis=0)) for gap in gaps}


def chance_gaps(
    predictions: Predictions, groups: Groups, gaps: list[str], draws: int, seed: int
) -> MetricArrays:
    """Draws of each gap when subjects swap groups at random.

    For EOdds and the AUC gap they swap within a label, so that each group keeps its mix of labels.
    """
    if predictions.is_large:
        normal = _normal_rates(predictions, groups, gaps, draws, seed)
        return {gap: gap_size(gap, normal) for gap in gaps}
    metrics: MetricArrays = {}
    task, labels, decisions = predictions.task, predictions.labels, predictions.decisions
    if "recall_gap" in gaps and predictions.rank is not None:
        shuffler = _Shuffler(predictions, groups, True, None)
        recall = row_recall(predictions.rank)[shuffler.rows]
        metrics |= join({"recall": shuffler.means(codes, recall)} for codes in shuffler(draws, seed))
    if "dpd" in gaps and labels is not None and decisions is not None:
        shuffler = _Shuffler(predictions, groups, labels != MISSING, None)
        counts = (shuffler.sums(codes, decisions, len(task.classes)) for codes in shuffler(draws, seed))
        rates = (ratio(count[:, task.targets], count.sum(axis=1, keepdims=True)) for count in counts)
        metrics |= join({"class_selection_rate": batch} for batch in rates)
    if labels is not None and {"eodds", "auc_gap"} & set(gaps):
        shuffler = _Shuffler(predictions, groups, labels != MISSING, labels)
        errors = _Errors(predictions, decisions if "eodds" in gaps else None, shuffler, "auc_gap" in gaps)
        metrics |= join(map(errors, shuffler(draws, seed)))
    return {gap: gap_size(gap, metrics) for gap in gaps}


def _normal_rates(
    predictions: Predictions, groups: Groups, gaps: list[str], draws: int, seed: int
) -> MetricArrays:
    """Each metric is a mean over some rows, which in a random group of subjects is nearly normal."""
    random, count = np.random.default_rng([seed, 1]), len(groups.names)

    def drawn(values: np.ndarray, rows: np.ndarray | bool) -> np.ndarray:
        codes = usable_codes(groups, rows)
        kept = codes != MISSING
        keys, units = np.unique(predictions.subjects[kept] * count + codes[kept], return_inverse=True)
        if not len(keys):
            return np.full((count, draws), np.nan)
        mean = values[kept].mean()
        spread = np.bincount(units, values[kept] - mean).std() * len(keys) / len(units)
        errors = ratio(np.array(spread), np.sqrt(np.bincount(keys % count, minlength=count)))
        return (mean + errors[:, None] * random.standard_normal((count, draws))).clip(0, 1)

    metrics: MetricArrays = {}
    if "recall_gap" in gaps and predictions.rank is not None:
        metrics["recall"] = drawn(row_recall(predictions.rank), True)
    if predictions.labels is None or predictions.scores is None:
        return metrics
    outcomes, decisions = predictions.task.outcomes(predictions.labels), predictions.decisions
    if decisions is not None:
        pairs = list(zip((decisions == target for target in predictions.task.targets), outcomes, strict=True))
        parts = {
            "class_selection_rate": [(selected, truth >= 0) for selected, truth in pairs],
            "class_sensitivity": [(selected, truth == 1) for selected, truth in pairs],
            "class_specificity": [(~selected, truth == 0) for selected, truth in pairs],
        }
        metrics |= {name: np.stack([drawn(*each) for each in of], axis=1) for name, of in parts.items()}
    if "auc_gap" in gaps:
        labels, (area, parts_of_area) = predictions.labels, _parts_of_the_area(predictions)
        classes = (labels == label for label in np.unique(labels[labels != MISSING]))
        metrics["auc"] = area + np.sum(
            [drawn(parts_of_area, rows) - parts_of_area[rows].mean() for rows in classes], axis=0
        )
    return metrics


def _parts_of_the_area(predictions: Predictions) -> tuple[float, np.ndarray]:
    """The AUC, and a value for each row whose means within the classes add up to it, but for a constant."""
    labels, present = np.asarray(predictions.labels), present_targets(predictions)
    columns = np.asarray(predictions.scores).reshape(len(labels), -1).T[present]
    sizes, areas, parts = np.bincount(labels + 1)[labels + 1], [], []
    for scores, target in zip(columns, np.array(predictions.task.targets)[present], strict=True):
        own, others = labels == target, (labels != target) & (labels != MISSING)
        beats, beaten = _share_below(scores, others), 1 - _share_below(scores, own)
        areas.append(beats[own].mean())
        parts.append(np.where(own, beats, beaten * sizes / others.sum()))
    return float(np.mean(areas)), np.mean(parts, axis=0)


def _share_below(scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each score, the share of those of `rows` that lie below it. A tie counts half."""
    levels, level = np.unique(scores, return_inverse=True)
    counts = np.bincount(level[rows], minlength=len(levels))
    return (counts.cumsum() - counts / 2)[level] / rows.sum()


def floor_of(sizes: np.ndarray) -> NoiseFloor | None:
    sizes = sizes[np.isfinite(sizes)]
    return NoiseFloor(mean=float(sizes.mean()), p95=float(np.quantile(sizes, 0.95))) if len(sizes) else None


class _Shuffler:
    """Yields batches of permuted group codes, (draws, rows), for the rows that have a group."""

    def __init__(
        self, predictions: Predictions, groups: Groups, rows: np.ndarray | bool, strata: np.ndarray | None
    ) -> None:
        codes, self.count = usable_codes(groups, rows), len(groups.names)
        self.rows = np.flatnonzero(codes != MISSING)
        stratum = np.zeros_like(codes) if strata is None else strata
        # A subject's rows move together, as far as they share a group and a stratum.
        keys = (stratum * predictions.subject_count + predictions.subjects) * self.count + codes
        _, first, self.unit = np.unique(keys[self.rows], return_index=True, return_inverse=True)
        # NumPy's stable sort takes linear time on 16 bits.
        unit_codes = codes[self.rows][first].astype(np.uint16 if self.count < 2**16 else np.int64)
        self.strata = np.split(unit_codes, np.flatnonzero(np.diff(stratum[self.rows][first])) + 1)

    def __call__(self, draws: int, seed: int) -> Iterator[np.ndarray]:
        # Seeded here, so that a gap's floor does not depend on which other gaps are asked for.
        random = np.random.default_rng([seed, 1])
        for size in batch_sizes(draws, len(self.rows)):
            parts = [random.permuted(np.tile(codes, (size, 1)), axis=1) for codes in self.strata]
            yield np.concatenate(parts, axis=1).take(self.unit, axis=1)

    def sums(self, codes: np.ndarray, cells: np.ndarray, of: int) -> np.ndarray:
        """Rows in each group and cell, as (groups, cells, draws); `cells` covers the whole split."""
        offsets = cells[self.rows] * self.count
        counts = [np.bincount(draw + offsets, minlength=of * self.count) for draw in codes]
        return np.array(counts).reshape(-1, of, self.count).T

    def means(self, codes: np.ndarray, values: np.ndarray) -> np.ndarray:
        totals = [np.bincount(draw, values, self.count) for draw in codes]
        return ratio(np.array(totals), np.array([np.bincount(draw, None, self.count) for draw in codes])).T


class _Errors:
    """Each permuted group's sensitivity, specificity and AUC."""

    def __init__(
        self, predictions: Predictions, decisions: np.ndarray | None, shuffler: _Shuffler, with_auc: bool
    ) -> None:
        assert predictions.labels is not None and predictions.scores is not None
        self.predictions, self.shuffler = predictions, shuffler
        decided = 0 if decisions is None else decisions
        self.outcomes = predictions.labels * len(predictions.task.classes) + decided
        self.orders: list[list[tuple[np.ndarray, np.ndarray]]] = []
        columns = predictions.scores.reshape(len(predictions), -1)[shuffler.rows].T
        for scores, target in zip(columns, predictions.task.targets, strict=True) if with_auc else ():
            positive = predictions.labels[shuffler.rows] == target
            # A tie counts half: the mean of breaking all ties one way, and all the other way.
            tied = np.intersect1d(scores[positive], scores[~positive]).size > 0
            orders = [np.lexsort((last, scores)) for last in [positive, ~positive][: 1 + tied]]
            self.orders.append([(order, positive[order]) for order in orders])

    def __call__(self, codes: np.ndarray) -> MetricArrays:
        count, targets = len(self.predictions.task.classes), self.predictions.task.targets
        confusion = self.shuffler.sums(codes, self.outcomes, count**2).reshape(-1, count, count, len(codes))
        rows = confusion.sum(axis=(1, 2))
        hits, positives = confusion[:, targets, targets], confusion.sum(axis=2)[:, targets]
        negatives = rows[:, None] - positives
        metrics = {
            "class_sensitivity": ratio(hits, positives),
            "class_specificity": ratio(negatives - confusion.sum(axis=1)[:, targets] + hits, negatives),
        }
        if self.orders:
            metrics["auc"] = self._areas(codes)[:, present_targets(self.predictions)].mean(axis=1)
        return metrics

    def _areas(self, codes: np.ndarray) -> np.ndarray:
        predictions = self.predictions
        count, folds = len(predictions.task.classes), predictions.fold_count
        assert predictions.labels is not None
        labels = self.shuffler.sums(codes, predictions.fold_codes * count + predictions.labels, folds * count)
        labels = labels.reshape(-1, count, len(codes))
        positives, rows = labels[:, predictions.task.targets], labels.sum(axis=1, keepdims=True)
        if folds > 1:
            codes = codes.astype(np.int64) * folds + predictions.fold_codes[self.shuffler.rows]
        places = np.stack([self._places(codes, orders) for orders in self.orders], axis=1)
        wins = places - positives * (rows.cumsum(axis=0) - rows) - positives * (positives - 1) / 2
        return area_within_folds(wins, *(of.reshape(-1, folds, *of.shape[1:]) for of in (positives, rows)))

    def _places(self, codes: np.ndarray, orders: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """Per group and fold, the sum of its positives' places once rows are sorted by those, then score."""
        sums = np.zeros((self.shuffler.count * self.predictions.fold_count, len(codes)))
        for order, positive in orders:
            for index, draw in enumerate(codes.take(order, axis=1)):
                grouped = draw.argsort(kind="stable")
                places = np.flatnonzero(positive[grouped])
                sums[:, index] += np.bincount(draw[grouped[places]], places, len(sums))
        return sums / len(orders)
