"""The audit: all of one model's metrics on one split."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fairray.config import Job
from fairray.errors import UserError
from fairray.evaluation.bootstrap import (
    gap_interval,
    metric_interval,
    resample,
    scaled_interval,
    two_way_interval,
    with_interval,
)
from fairray.evaluation.counts import calibration_curve, confusion
from fairray.evaluation.floors import chance_gaps, floor_of
from fairray.evaluation.metrics import (
    CLASS_METRICS,
    GAP_PARTS,
    NEEDS_DECISIONS,
    MetricArrays,
    Tally,
    across_groups,
    gap_rates,
    subject_counts,
    usable_codes,
)
from fairray.evaluation.predictions import MISSING, Groups, Predictions, is_flat
from fairray.evaluation.requirements import checked_in_audit
from fairray.evaluation.tasks import LABEL
from fairray.evaluation.wording import COLLAPSED
from fairray.results import AttributeMetrics, Audit, Estimate, GroupMetrics, Metrics

NO_THRESHOLD = "there is no threshold to turn scores into decisions"
# The group metric behind each metric of an attribute that is not a gap.
SOURCES = {"es_auc": "auc", "es_accuracy": "accuracy", "worst_auc": "auc", "worst_recall": "recall"}
# The blur of the distances. It is fixed, whatever the job trained with, so that runs can be compared.
EPSILON = 0.01


def audit(predictions: Predictions, *, resamples: int = 1000, seed: int = 0) -> Audit:
    """With `resamples=0` there are no intervals, noise floors, distances or calibration curves."""
    if resamples < 0 or seed < 0:
        raise UserError("resamples and seed cannot be negative")
    findings = {name: _divisions(rows, resamples, seed) for name, rows in predictions.findings.items()}
    audits = {
        name: _audit_of(overall.predictions, overall.groups[0], [of.attribute for of in others], resamples)
        for name, (overall, *others) in findings.items()
    }
    if LABEL in audits:
        return audits[LABEL]
    judged = predictions.task.judged
    overall, *others = (
        dict(zip(judged, same, strict=True)) for same in zip(*map(findings.__getitem__, judged), strict=True)
    )
    mean = _audit_of(predictions, _mean_group(overall, 0), list(map(_mean_attribute, others)), resamples)
    return mean.replace(findings=audits, judged=list(judged))


def audit_of_run(job: Job, judged: Predictions, probe: Predictions | None, resamples: int) -> Audit:
    """With what the job asks for besides: its probe, its sites and its requirements."""
    found = audit(judged, resamples=resamples)
    further = {
        "probe": probe and audit(probe, resamples=resamples),
        "sites": {site: audit(of, resamples=resamples) for site, of in judged.by_site(job.data.site).items()},
        "requirements": resamples and checked_in_audit(job, found),
    }
    return found.replace(**{key: part for key, part in further.items() if part})


def _divisions(predictions: Predictions, resamples: int, seed: int) -> list["_Division"]:
    """Everyone, then each attribute. The seed gives every finding the same resamples."""
    partitions = [predictions.everyone, *predictions.attributes.values()]
    tallies = [Tally(predictions, groups) for groups in partitions]
    draws = resample(tallies, resamples, seed) if resamples else [{} for _ in tallies]
    divisions: list[_Division] = []
    for groups, tally, drawn in zip(partitions, tallies, draws, strict=True):
        divisions.append(division := _Division(predictions, groups, tally.observed(), drawn))
        if groups is not predictions.everyone:
            division.compare_groups(divisions[0], resamples, seed)
    return divisions


def _audit_of(
    predictions: Predictions, everyone: GroupMetrics, attributes: list[AttributeMetrics], resamples: int
) -> Audit:
    task, fields = predictions.task, everyone.stated() | predictions.rule.stored()
    if not task.classes:
        fields["estimates"] = everyone.estimates | {"auc": Estimate(None, reason="there is no label")}
    if predictions.collapse:
        fields["collapsed_reason"] = COLLAPSED.format(predictions.collapse)
    if fields["threshold"] is None:
        fields["threshold_reason"] = (
            NO_THRESHOLD if task.has_threshold else "only a label with two classes has one"
        )
    return Audit(
        **fields,
        collapsed=bool(predictions.collapse),
        classes=task.classes,
        resamples=resamples,
        attributes=dict(zip(predictions.attributes, attributes, strict=True)),
    )


def _mean_group(findings: Mapping[str, "_Division"], code: int) -> GroupMetrics:
    """Every finding had the same resamples, so the mean's interval allows for how they go together."""
    first, *_ = divisions = list(findings.values())
    group, estimates = first.groups[code], {}
    for name in group.estimates:
        estimates[name] = mean = _mean({finding: of.groups[code] for finding, of in findings.items()}, name)
        if mean.value is not None and name in first.draws:
            draws = np.mean([of.draws[name][code] for of in divisions], axis=0)
            subjects = min(of.subjects[name][code] for of in divisions)
            estimates[name] = with_interval(mean.value, metric_interval(name, mean.value, draws, subjects))
    return GroupMetrics(count=group.count, subjects=group.subjects, estimates=estimates)


def _mean_attribute(findings: Mapping[str, "_Division"]) -> AttributeMetrics:
    """An interval here is the mean of the findings' own, which errs on the wide side."""
    first, *_ = divisions = list(findings.values())
    names, estimates = first.partition.names, {}
    for name in first.attribute.estimates:
        estimates[name] = mean = _mean({finding: of.attribute for finding, of in findings.items()}, name)
        if mean.value is not None:
            parts = [of.attribute.estimate(name) for of in divisions]
            ends = [part.interval for part in parts if part.interval]
            chance = [of.chance[name] for of in divisions if name in of.chance]
            estimates[name] = Estimate(
                mean.value,
                np.mean(ends, axis=0).tolist() if len(ends) == len(parts) else None,
                floor=floor_of(np.mean(chance, axis=0)) if chance else None,
                left_out=[group for group in names if any(group in (of.left_out or ()) for of in parts)]
                or None,
            )
    groups = {group: _mean_group(findings, code) for code, group in enumerate(names)}
    return AttributeMetrics(estimates=estimates, missing=first.attribute.missing, groups=groups)


def _mean(findings: Mapping[str, Metrics], name: str) -> Estimate:
    """A mean that dropped the findings which cannot be estimated would differ in kind from group to group."""
    values = []
    for finding, metrics in findings.items():
        if (estimate := metrics.estimate(name)).value is None:
            return Estimate(None, reason=f"{estimate.reason} ({finding})")
        values.append(estimate.value)
    return Estimate(float(np.mean(values)))


def left_out(name: str, observed: MetricArrays, groups: Groups) -> list[str]:
    """The groups that an attribute's metric does not cover, or covers in part."""
    rates = gap_rates(name, observed) if name in GAP_PARTS else observed[SOURCES[name]][:, None]
    unknown = np.isnan(rates[..., 0])
    # A class that no group has is missing from the split, which is no fault of any one group.
    lacking = unknown[:, ~unknown.all(axis=0)].any(axis=1) | unknown.all(axis=1)
    return [group for group, lacks in zip(groups.names, lacking, strict=True) if lacks]


class _Division:
    """One finding's rows, divided into groups: the arrays of their metrics, and the estimates from those."""

    attribute: AttributeMetrics

    def __init__(
        self, predictions: Predictions, partition: Groups, observed: MetricArrays, draws: MetricArrays
    ) -> None:
        self.predictions, self.partition, self.observed, self.draws = predictions, partition, observed, draws
        self.subjects = subject_counts(predictions, partition) if draws else {}
        self.chance: MetricArrays = {}
        self.groups = [self._group(code) for code in range(len(partition.names))]

    def _group(self, code: int) -> GroupMetrics:
        predictions, rows = self.predictions, self.partition.codes == code
        classes = predictions.task.classes
        subjects = int(np.count_nonzero(np.bincount(predictions.subjects[rows])))
        fields: dict[str, Any] = {"count": int(rows.sum()), "subjects": subjects}
        if predictions.labels is not None:
            missing, *counts = np.bincount(predictions.labels[rows] + 1, None, len(classes) + 1).tolist()
            fields |= {"labels": dict(zip(classes, counts, strict=True)), "missing_labels": missing}
        counted = GroupMetrics(**fields)
        if predictions.task.scores_each_class:
            fields["by_class"] = {
                name: Metrics(
                    estimates={
                        key: self._estimate(f"class_{key}", (code, target), counted) for key in CLASS_METRICS
                    },
                    confusion=confusion(predictions, rows, target),
                )
                for target, name in enumerate(classes)
            }
        elif classes:
            fields["confusion"] = confusion(predictions, rows)
        if self.draws and classes:
            fields["calibration_curve"] = calibration_curve([predictions], rows)
        names = (name for name in self.observed if not name.startswith("class_"))
        return GroupMetrics(
            **fields, estimates={name: self._estimate(name, (code,), counted) for name in names}
        )

    def _estimate(self, name: str, index: tuple[int, ...], counts: GroupMetrics) -> Estimate:
        if np.isnan(value := float(self.observed[name][index][0])):
            return Estimate(None, reason=self._why_unknown(name, counts))
        if not self.draws:
            return Estimate(value)
        draws, subjects = self.draws[name][index], self.subjects[name][index]
        return with_interval(value, metric_interval(name, value, draws, subjects))

    def _why_unknown(self, name: str, counts: GroupMetrics) -> str:
        if counts.count < 2:
            return f"not estimable: {'one row' if counts.count else 'no rows'}"
        if (labelled := counts.count - counts.missing_labels) < 2:
            return f"not estimable: {labelled} of {counts.count} rows have a label"
        if name in NEEDS_DECISIONS and self.predictions.decisions is None:
            return NO_THRESHOLD
        if name in ("calibration_error", "brier"):
            return "the scores are not probabilities: some lie outside 0 to 1"
        if name == "selection_rate":
            return "each class has its own: see by_class"
        if name in ("ppv", "npv"):
            some = " for some class" * self.predictions.task.scores_each_class
            return f"not estimable: {'no' if name == 'ppv' else 'every'} row is selected{some}"
        absent = " or ".join(repr(label) for label, count in (counts.labels or {}).items() if count == 0)
        return f"not estimable: none of {labelled} rows is labelled {absent}"

    def compare_groups(self, overall: "_Division", resamples: int, seed: int) -> None:
        """Measures what lies between the groups: their gaps, and their distances from the whole."""
        predictions, partition, causes = self.predictions, self.partition, self.predictions.collapses
        values = {name: float(of[0]) for name, of in across_groups(overall.observed, self.observed).items()}
        known = [name for name, value in values.items() if np.isfinite(value) and name not in causes]
        if draws := across_groups(overall.draws, self.draws):
            self.chance = chance_gaps(
                predictions, partition, [*filter(GAP_PARTS.get, known)], resamples, seed
            )
        estimates = {}
        for name, value in values.items():
            if name not in known:
                reason = COLLAPSED.format(causes[name]) if name in causes else self._why_no_gap(name)
                estimates[name] = Estimate(None, reason=reason)
                continue
            estimates[name] = replace(
                with_interval(value, self._interval(name, value, draws[name], overall))
                if draws
                else Estimate(value),
                floor=floor_of(self.chance[name]) if name in self.chance else None,
                left_out=left_out(name, self.observed, partition) or None,
            )
        if resamples:
            self.groups = [
                group.replace(estimates=group.estimates | distances)
                for group, distances in zip(self.groups, group_distances(predictions, partition), strict=True)
            ]
        self.attribute = AttributeMetrics(
            estimates=estimates,
            missing=int((partition.codes == MISSING).sum()),
            groups=dict(zip(partition.names, self.groups, strict=True)),
        )

    def _interval(
        self, name: str, value: float, draws: np.ndarray, overall: "_Division"
    ) -> list[float] | None:
        if name in GAP_PARTS:
            return gap_interval(name, self.observed, self.draws, self.subjects)
        if not name.startswith("es_"):
            return two_way_interval(value, draws)
        source = SOURCES[name]
        differences = self.observed[source] - overall.observed[source]
        return scaled_interval(
            differences, self.draws[source] - overall.draws[source], overall.draws[source], draws
        )

    def _why_no_gap(self, name: str) -> str:
        if name in NEEDS_DECISIONS and self.predictions.decisions is None:
            return NO_THRESHOLD
        who = "no group has" if "worst" in name else "no two groups have"
        return f"not estimable: {who} the rows it needs"


def group_distances(predictions: Predictions, groups: Groups) -> Iterator[dict[str, Estimate]]:
    """How far each group's scores and similarities lie from the whole split's."""
    columns = {"score_distance": predictions.scores, "similarity_distance": predictions.similarity}
    measured = {name: _measure(of, usable_codes(groups)) for name, of in columns.items() if of is not None}
    for code in range(len(groups.names)):
        yield {
            name: Estimate(distances[code]) if code in distances else Estimate(None, reason=reason)
            for name, (distances, reason) in measured.items()
        }


def _measure(values: np.ndarray, codes: np.ndarray) -> tuple[dict[int, float], str]:
    """The distances by group code (the largest over classes), and why any other group has none."""
    import torch

    from fairray.objective import FairnessPenalty

    if is_flat(values):
        return {}, COLLAPSED.format("every row has the same value")
    penalty = FairnessPenalty(epsilon=EPSILON, standardize=True)
    distances: dict[int, float] = {}
    for column in values.reshape(len(values), -1).T:
        if is_flat(column):
            continue
        result = penalty.measure(torch.tensor(column), torch.tensor(codes))
        if not (result.converged and np.isfinite(list(result.by_group.values())).all()):
            return {}, "the Sinkhorn solver did not converge"
        for code, distance in result.by_group.items():
            distances[int(code)] = max(distances.get(int(code), 0.0), distance)
    return distances, "not estimable: fewer than two rows"
