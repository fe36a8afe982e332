"""Each group's figures, for many weightings of the subjects at once.

A bootstrap resample is a whole-number weight per subject. Rows are sorted once, so that a resample costs
one sparse product and one running sum, and no sorting.
"""

from collections.abc import Iterable

import numpy as np

from fairray.evaluation.decisions import decide
from fairray.evaluation.predictions import MISSING, Groups, Predictions

RECALL_RANKS = (1, 5, 10)
CALIBRATION_BINS = 10
CLASS_FIGURES = ("auc", "sensitivity", "specificity", "selection_rate")

# Name -> (groups, draws); "class_auc" and its like -> (groups, targets, draws). NaN: cannot be estimated.
Figures = dict[str, np.ndarray]


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """NaN where there is nothing to divide by."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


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
    present = np.isin(predictions.targets, predictions.labels)
    return present if present.any() else ~present


class Tally:
    """Called with weights of shape (subjects, draws), gives each group's figures in each draw."""

    def __init__(self, predictions: Predictions, threshold: float | None, groups: Groups) -> None:
        self.predictions, self.group_count = predictions, len(groups.names)
        self._entries: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._blocks: dict[str, tuple[int, int]] = {}
        self._height = 0
        self._areas: list[_Area] = []
        if predictions.rank is not None:
            codes = usable_codes(groups)
            self._add("ranked", codes, 1.0)
            for limit in RECALL_RANKS:
                self._add(f"recall_at_{limit}", codes, predictions.rank <= limit)
        if predictions.labels is not None:
            self._add_classification(usable_codes(groups, predictions.labels != MISSING), threshold)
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
        self._entries.append((amounts[kept], places[kept], self.predictions.subjects[kept]))
        self._blocks[name] = (self._height, of)
        self._height += self.group_count * of

    def _add_classification(self, codes: np.ndarray, threshold: float | None) -> None:
        predictions, class_count = self.predictions, len(self.predictions.classes)
        labels, scores = predictions.labels, predictions.scores
        assert labels is not None and scores is not None
        self._add("labels", codes, 1.0, labels, class_count)
        columns = scores.reshape(len(scores), -1)
        self._areas = [
            _Area(column, labels == target, codes, self.group_count, predictions.subjects)
            for column, target in zip(columns.T, predictions.targets, strict=True)
        ]
        if (decisions := decide(predictions, threshold)) is not None:
            self._add("decisions", codes, 1.0, decisions, class_count)
            self._add("hits", codes, decisions == labels, labels, class_count)
        if scores.min() >= 0 and scores.max() <= 1:
            outcomes = labels[:, None] == np.array(predictions.targets)
            self._add("brier", codes, ((columns - outcomes) ** 2).sum(axis=1))
            top = np.arange(len(scores)), columns.argmax(axis=1)
            bins = np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], columns[top])
            self._add("surplus", codes, columns[top] - outcomes[top], bins, CALIBRATION_BINS)

    def _assemble(self) -> object:
        from scipy.sparse import csc_array

        amounts, places, subjects = (np.concatenate(part) for part in zip(*self._entries, strict=True))
        self._entries.clear()
        return csc_array((amounts, (places, subjects)), shape=(self._height, self.predictions.subject_count))

    def observed(self) -> Figures:
        """The figures of the split as it is: a single draw."""
        return self(np.ones((self.predictions.subject_count, 1)))

    def __call__(self, weights: np.ndarray) -> Figures:
        if self._matrix is None:
            return {}
        totals = self._matrix @ weights
        sums = {
            name: totals[start : start + self.group_count * of].reshape(
                self.group_count, of, weights.shape[1]
            )
            for name, (start, of) in self._blocks.items()
        }
        figures = self._classification(sums, weights) if "labels" in sums else {}
        if "ranked" in sums:
            names = [f"recall_at_{limit}" for limit in RECALL_RANKS]
            figures |= {name: ratio(sums[name], sums["ranked"])[:, 0] for name in names}
            figures["recall"] = np.mean([figures[name] for name in names], axis=0)
        return figures

    def _classification(self, sums: Figures, weights: np.ndarray) -> Figures:
        targets, present = self.predictions.targets, present_targets(self.predictions)
        rows = sums["labels"].sum(axis=1)
        unknown = np.full_like(sums["labels"], np.nan)
        hits, decisions = sums.get("hits", unknown), sums.get("decisions", unknown)
        positives = sums["labels"][:, targets]
        negatives = rows[:, None] - positives
        wins = np.stack([area.wins(weights) for area in self._areas], axis=1)
        by_class = {
            "auc": ratio(wins, positives * negatives),
            "sensitivity": ratio(hits[:, targets], positives),
            "specificity": ratio(negatives - (decisions - hits)[:, targets], negatives),
            "selection_rate": ratio(decisions[:, targets], rows[:, None]),
        }
        figures = {name: values[:, present].mean(axis=1) for name, values in by_class.items()}
        if self.predictions.multiclass:
            # Its mean over the classes is a constant.
            figures["selection_rate"] = unknown[:, 0]
            balanced = figures["sensitivity"] if present.sum() > 1 else unknown[:, 0]
        else:
            balanced = (figures["sensitivity"] + figures["specificity"]) / 2
        return {
            **figures,
            "accuracy": ratio(hits.sum(axis=1), rows),
            "balanced_accuracy": balanced,
            "calibration_error": ratio(np.abs(sums.get("surplus", unknown)).sum(axis=1), rows),
            "brier": ratio(sums.get("brier", unknown)[:, 0], rows),
            **{f"class_{name}": values for name, values in by_class.items()},
        }


class _Area:
    """In each group, the weighted pairs in which the positive row outscores the negative; a tie is half."""

    def __init__(
        self, scores: np.ndarray, positive: np.ndarray, codes: np.ndarray, count: int, subjects: np.ndarray
    ) -> None:
        keys = codes * len(scores) + np.unique(scores, return_inverse=True)[1]
        order = np.argsort(keys)
        order = order[codes[order] != MISSING]
        positives, negatives = order[positive[order]], order[~positive[order]]
        self.positives, self.negatives = subjects[positives], subjects[negatives]
        self.below = np.searchsorted(keys[negatives], keys[positives], side="left")
        self.not_above = np.searchsorted(keys[negatives], keys[positives], side="right")
        self.first_negative = np.searchsorted(codes[negatives], np.arange(count))
        self.bounds = np.searchsorted(codes[positives], np.arange(count + 1))

    def wins(self, weights: np.ndarray) -> np.ndarray:
        passed = np.zeros((len(self.negatives) + 1, weights.shape[1]))
        np.cumsum(weights.take(self.negatives, axis=0), axis=0, out=passed[1:])
        own = weights.take(self.positives, axis=0)
        beaten = passed.take(self.below, axis=0)
        beaten += passed.take(self.not_above, axis=0)
        beaten *= own
        # The running sum also holds the negatives of the groups that come earlier.
        return self._by_group(beaten) / 2 - self._by_group(own) * passed[self.first_negative]

    def _by_group(self, values: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(self.bounds) - 1, values.shape[1]))
        filled = np.diff(self.bounds) > 0
        sums[filled] = np.add.reduceat(values, self.bounds[:-1][filled], axis=0)
        return sums


def join(batches: Iterable[Figures]) -> Figures:
    """Several batches of draws as one."""
    parts = list(batches)
    return {name: np.concatenate([part[name] for part in parts], axis=-1) for name in parts[0]}
