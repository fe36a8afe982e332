"""All of one model's figures on one split, as JSON. docs/evaluation.md lists the keys."""

from typing import Any

import numpy as np

from fairray.errors import UserError
from fairray.evaluation.bootstrap import (
    FEWEST_SUBJECTS,
    TOO_FEW,
    gap_interval,
    rate_interval,
    resample,
    scaled_interval,
    subject_counts,
    two_way_interval,
)
from fairray.evaluation.decisions import collapse_reason, collapses
from fairray.evaluation.distances import group_distances
from fairray.evaluation.floors import noise_floors
from fairray.evaluation.gaps import GAP_PARTS, across_groups, gap_rates
from fairray.evaluation.predictions import MISSING, Groups, Predictions
from fairray.evaluation.tally import CLASS_FIGURES, Figures, Tally

Record = dict[str, Any]
NO_THRESHOLD = "there is no threshold to turn scores into decisions"
NEEDS_DECISIONS = {
    *("sensitivity", "specificity", "selection_rate", "accuracy", "balanced_accuracy"),
    *("es_accuracy", "eodds", "dpd"),
}
# The group figure behind each figure of an attribute that is not a gap.
SOURCES = {"es_auc": "auc", "es_accuracy": "accuracy", "worst_auc": "auc", "worst_recall": "recall"}


def audit(
    predictions: Predictions, threshold: float | None, *, resamples: int = 1000, seed: int = 0
) -> Record:
    """Overall, per attribute and per group figures, as fractions.

    Beside a figure `x` stand `x_interval` (95%, by a bootstrap over subjects), for a gap `x_floor`, and
    `x_reason` where `x` is null. `resamples=0` gives the figures alone: no intervals, floors or distances.
    """
    if resamples < 0 or seed < 0:
        raise UserError("resamples and seed cannot be negative")
    binary = predictions.labels is not None and not predictions.multiclass
    threshold = float(threshold) if binary and threshold is not None else None
    partitions = [predictions.everyone, *predictions.attributes.values()]
    tallies = [Tally(predictions, threshold, groups) for groups in partitions]
    draws = resample(tallies, resamples, seed) if resamples else [{} for _ in tallies]
    overall, *others = (
        _Partition(predictions, threshold, groups, tally.observed(), drawn)
        for groups, tally, drawn in zip(partitions, tallies, draws, strict=True)
    )
    record = overall.group_record(0)
    if predictions.labels is None:
        record |= {"auc": None, "auc_reason": "there is no label"}
    collapse = collapse_reason(predictions, threshold)
    record |= {"threshold": threshold, "collapsed": collapse is not None}
    if collapse:
        record["collapsed_reason"] = collapse
    if threshold is None:
        record["threshold_reason"] = NO_THRESHOLD if binary else "only a label with two classes has one"
    attributes = {
        name: partition.attribute_record(overall, resamples, seed)
        for name, partition in zip(predictions.attributes, others, strict=True)
    }
    return record | {"classes": predictions.classes, "resamples": resamples, "attributes": attributes}


def left_out(name: str, observed: Figures, groups: Groups) -> list[str]:
    """The groups that an attribute's figure does not cover, or covers in part."""
    rates = gap_rates(name, observed) if name in GAP_PARTS else observed[SOURCES[name]][:, None]
    unknown = np.isnan(rates[..., 0])
    # A class that no group has is missing from the split, which is no fault of any one group.
    lacking = unknown[:, ~unknown.all(axis=0)].any(axis=1) | unknown.all(axis=1)
    return [group for group, lacks in zip(groups.names, lacking, strict=True) if lacks]


class _Partition:
    """Turns the arrays of one division into groups into records."""

    def __init__(
        self,
        predictions: Predictions,
        threshold: float | None,
        groups: Groups,
        observed: Figures,
        draws: Figures,
    ) -> None:
        self.predictions, self.threshold, self.groups = predictions, threshold, groups
        self.observed, self.draws = observed, draws
        self.subjects = subject_counts(predictions, groups) if draws else {}
        self.undecided = threshold is None and not predictions.multiclass

    def group_record(self, code: int) -> Record:
        predictions, rows = self.predictions, self.groups.codes == code
        subjects = int(np.count_nonzero(np.bincount(predictions.subjects[rows])))
        record: Record = {"count": int(rows.sum()), "subjects": subjects}
        if predictions.labels is not None:
            missing, *counts = np.bincount(
                predictions.labels[rows] + 1, None, len(predictions.classes) + 1
            ).tolist()
            record |= {
                "labels": dict(zip(predictions.classes, counts, strict=True)),
                "missing_labels": missing,
            }
        for name in self.observed:
            if not name.startswith("class_"):
                record |= self._figure(name, (code,), record)
        if predictions.multiclass:
            record["by_class"] = {name: {} for name in predictions.classes}
            for target, of_class in enumerate(record["by_class"].values()):
                for name in CLASS_FIGURES:
                    of_class |= self._figure(f"class_{name}", (code, target), record)
        return record

    def _figure(self, source: str, index: tuple[int, ...], counts: Record) -> Record:
        name, value = source.removeprefix("class_"), float(self.observed[source][index][0])
        if np.isnan(value):
            return {name: None, f"{name}_reason": self._why_unknown(source, counts)}
        if not self.draws:
            return {name: value}
        draws, subjects = self.draws[source][index], self.subjects[source][index]
        if name == "calibration_error" and subjects >= FEWEST_SUBJECTS:
            return _with_interval(name, value, two_way_interval(value, draws))
        return _with_interval(name, value, rate_interval(value, draws, subjects))

    def _why_unknown(self, name: str, counts: Record) -> str:
        if counts["count"] < 2:
            return f"not estimable: {'one row' if counts['count'] else 'no rows'}"
        if (labelled := counts["count"] - counts["missing_labels"]) < 2:
            return f"not estimable: {labelled} of {counts['count']} rows have a label"
        if name in NEEDS_DECISIONS and self.undecided:
            return NO_THRESHOLD
        if name in ("calibration_error", "brier"):
            return "the scores are not probabilities: some lie outside 0 to 1"
        if name == "selection_rate":
            return "each class has its own: see by_class"
        absent = " or ".join(repr(label) for label, count in counts["labels"].items() if count == 0)
        return f"not estimable: none of {labelled} rows is labelled {absent}"

    def attribute_record(self, overall: "_Partition", resamples: int, seed: int) -> Record:
        values = {name: float(of[0]) for name, of in across_groups(overall.observed, self.observed).items()}
        failures = collapses(self.predictions, self.threshold)
        known = [name for name, value in values.items() if np.isfinite(value) and name not in failures]
        draws, floors = {}, {}
        if self.draws:
            draws = across_groups(overall.draws, self.draws)
            gaps = [name for name in known if name in GAP_PARTS]
            floors = noise_floors(self.predictions, self.threshold, self.groups, gaps, resamples, seed)
        record: Record = {}
        for name, value in values.items():
            if name not in known:
                record |= {name: None, f"{name}_reason": failures.get(name) or self._why_no_gap(name)}
            elif name in floors:
                record |= _with_interval(
                    name, value, gap_interval(name, self.observed, self.draws, self.subjects)
                )
                record[f"{name}_floor"] = floors[name]
            elif draws and name.startswith("es_"):
                source = SOURCES[name]
                differences = self.observed[source] - overall.observed[source]
                resampled = self.draws[source] - overall.draws[source]
                interval = scaled_interval(differences, resampled, overall.draws[source], draws[name])
                record |= _with_interval(name, value, interval)
            elif draws:
                record |= _with_interval(name, value, two_way_interval(value, draws[name]))
            else:
                record[name] = value
            if name in known and (omitted := left_out(name, self.observed, self.groups)):
                record[f"{name}_left_out"] = omitted
        groups = [self.group_record(code) for code in range(len(self.groups.names))]
        if resamples:
            for group, distances in zip(groups, group_distances(self.predictions, self.groups), strict=True):
                group |= distances
        record["missing"] = int((self.groups.codes == MISSING).sum())
        return record | {"groups": dict(zip(self.groups.names, groups, strict=True))}

    def _why_no_gap(self, name: str) -> str:
        if name in NEEDS_DECISIONS and self.undecided:
            return NO_THRESHOLD
        return (
            f"not estimable: {'no group has' if 'worst' in name else 'no two groups have'} the rows it needs"
        )


def _with_interval(name: str, value: float, interval: list[float] | None) -> Record:
    record: Record = {name: value, f"{name}_interval": interval}
    if interval is None:
        record[f"{name}_interval_reason"] = TOO_FEW
    return record
