"""The two arms of a comparison, measured on each seed and each resample."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fairray.data.groups import MISSING_NAME
from fairray.evaluation.auditing import left_out
from fairray.evaluation.bootstrap import TAIL, OverSeeds, gap_interval, metric_interval, with_interval
from fairray.evaluation.counts import mean_confusion, patients
from fairray.evaluation.extremes import unmoved_pair
from fairray.evaluation.floors import chance_gaps, floor_of
from fairray.evaluation.metrics import GAP_PARTS, MetricArrays, across_groups, gap_rates, subject_counts
from fairray.evaluation.operating_point import gap_if_moved, net_benefit
from fairray.evaluation.predictions import MISSING, Groups, Predictions
from fairray.evaluation.tasks import LABEL
from fairray.evaluation.wording import COLLAPSED, of_class
from fairray.results import ArmMetrics, Contrast, Estimate, MeanMetrics, Metrics, NoiseFloor, WorstServed

# A group, or None for the whole split, and a metric.
Place = tuple[str | None, str]
GAP: Place = None, "gap"

FEWEST_RESAMPLES = 100
# With fewer subjects behind a rate, one of them moves it by over five points.
FEWEST_TO_JUDGE = 20
JUDGED_RATES = ("sensitivity", "specificity", "recall")
# These metrics are reported, but no verdict rests on them.
ONLY_SHOWN = ("ppv", "npv", "average_precision", "calibration_error", "unfamiliar")
OVERALL_METRICS = ("auc", "balanced_accuracy", "sensitivity", "specificity", "recall", *ONLY_SHOWN)
GROUP_METRICS = (
    "auc",
    "sensitivity",
    "specificity",
    "balanced_accuracy",
    "selection_rate",
    "recall",
    *ONLY_SHOWN,
)


def with_ungrouped(groups: Groups) -> Groups:
    """With the rows that have no group as a last one. They may not be harmed, but are part of no gap."""
    if (ungrouped := groups.codes == MISSING).any():
        return Groups(np.where(ungrouped, len(groups.names), groups.codes), [*groups.names, MISSING_NAME])
    return groups


@dataclass(frozen=True)
class ResampledRun:
    """Draw 0 of each metric is the split as it is, and the resamples follow.

    `by_part` has the `groups`, and after them any rows without one.
    """

    predictions: Predictions
    groups: Groups
    overall: MetricArrays
    by_part: MetricArrays
    miss_cost: float | None

    @property
    def by_group(self) -> MetricArrays:
        return {name: draws[: len(self.groups.names)] for name, draws in self.by_part.items()}

    def by_place(self, parts: Sequence[str], gap: str) -> dict[Place, np.ndarray]:
        task, across = self.predictions.task, across_groups(self.overall, self.by_group)
        table = {GAP: across[gap]}
        table |= {(None, name): self.overall[name][0] for name in OVERALL_METRICS if name in self.overall}
        table |= {(None, name): across[name] for name in ("worst_auc", "worst_recall") if name in across}
        by_class_only = ["selection_rate"] * task.scores_each_class
        by_part = {name: self.by_part.get(name) for name in GROUP_METRICS if name not in by_class_only}
        if self.miss_cost:
            table[None, "net_benefit"] = net_benefit(self.overall, self.miss_cost)[0]
            by_part["net_benefit"] = net_benefit(self.by_part, self.miss_cost)
        for code, name in enumerate(task.classes if task.scores_each_class else ()):
            table[None, of_class("sensitivity", name)] = self.overall["class_sensitivity"][0, code]
            by_part[of_class("sensitivity", name)] = self.by_part["class_sensitivity"][:, code]
        for name, draws in by_part.items():
            if draws is not None:
                table |= {(part, name): draws[code] for code, part in enumerate(parts)}
        return table

    def gap_interval(self, gap: str, subjects: MetricArrays) -> list[float]:
        observed = {name: draws[..., :1] for name, draws in self.by_group.items()}
        resampled = {name: draws[..., 1:] for name, draws in self.by_group.items()}
        return gap_interval(gap, observed, resampled, subjects)


@dataclass(frozen=True)
class ResampledArm:
    """For each run: why it collapsed, its gaps by chance, and its gap's interval. The last two need a gap."""

    by_seed: dict[Place, OverSeeds]
    collapses: list[str | None]
    chance: np.ndarray
    intervals: np.ndarray
    # The mean counts of decisions and of patients, by group.
    counts: Mapping[str | None, dict[str, Any]]

    @classmethod
    def from_runs(
        cls, runs: Sequence[ResampledRun], subjects: MetricArrays, gap: str, seed: int
    ) -> "ResampledArm":
        groups, parts = runs[0].groups, with_ungrouped(runs[0].groups)
        tables, models = [run.by_place(parts.names, gap) for run in runs], [run.predictions for run in runs]
        shared = (place for place in tables[0] if all(place in table for table in tables))
        stacked = {place: np.array([table[place] for table in tables]) for place in shared}
        by_seed = {place: OverSeeds(values[:, 0], values[:, 1:]) for place, values in stacked.items()}
        collapses = [model.collapse or model.collapses.get(gap) for model in models]
        by_seed[GAP].values[[cause is not None for cause in collapses]] = np.nan
        chance, intervals, counts = [], [], {}
        if by_seed[GAP].mean is not None:
            draws = max(FEWEST_RESAMPLES, by_seed[GAP].draws.shape[1] // len(runs))
            chance = [chance_gaps(model, groups, [gap], draws, seed)[gap] for model in models]
            in_groups = {name: of[: len(groups.names)] for name, of in subjects.items()}
            intervals = [run.gap_interval(gap, in_groups) for run in runs]
        if models[0].task.has_threshold:
            rows = {None: np.ones(len(groups.codes), dtype=bool)}
            members = {name: parts.codes == code for code, name in enumerate(parts.names)}
            counts = {
                group: {"confusion": mean_confusion(models, kept), "patients": patients(models, kept)}
                for group, kept in (rows | members).items()
            }
        return cls(by_seed, collapses, np.array(chance), np.array(intervals), counts)

    @classmethod
    def over_findings(cls, findings: Mapping[str, "ResampledArm"]) -> "ResampledArm":
        arms = list(findings.values())
        by_seed = {
            place: OverSeeds(
                np.mean([arm.by_seed[place].values for arm in arms], axis=0),
                np.mean([arm.by_seed[place].draws for arm in arms], axis=0),
            )
            for place in arms[0].by_seed
        }
        collapses = [
            next((f"{cause} for {name}" for name, cause in zip(findings, causes, strict=True) if cause), None)
            for causes in zip(*(arm.collapses for arm in arms), strict=True)
        ]
        if by_seed[GAP].mean is None:
            return cls(by_seed, collapses, np.empty(0), np.empty(0), {})
        chance = np.mean([arm.chance for arm in arms], axis=0)
        return cls(by_seed, collapses, chance, np.mean([arm.intervals for arm in arms], axis=0), {})

    def metrics(self, seed: int, subjects: Mapping[Place, int]) -> ArmMetrics:
        estimates = {
            place: values.estimate(seed, lowest=-np.inf if place[1] == "net_benefit" else 0.0)
            for place, values in self.by_seed.items()
        }
        for place, estimate in estimates.items():
            # At 0 or 1 all resamples agree, which would pass for certainty.
            if place[1] in (*JUDGED_RATES, "unfamiliar") and place in subjects and estimate.value in (0, 1):
                ends = metric_interval(place[1], estimate.value or 0, np.empty(0), subjects[place])
                estimates[place] = with_interval(estimate.value or 0, ends)
        gap, causes = estimates[GAP], list(filter(None, self.collapses))
        if causes:
            estimates[GAP] = Estimate(None, reason=COLLAPSED.format(causes[0]))
        elif gap.value is not None:
            floors = list(filter(None, map(floor_of, self.chance)))
            mean, p95 = (float(np.mean([getattr(of, part) for of in floors])) for part in ("mean", "p95"))
            # Percentiles of a resampled gap never reach zero: see gap_interval.
            ends = [*self.intervals.mean(axis=0).tolist(), *(gap.interval or ())]
            estimates[GAP] = Estimate(
                gap.value, [min(ends[::2]), max(ends[1::2])], floor=NoiseFloor(mean=mean, p95=p95)
            )
        means = _nested(estimates, self.by_seed[GAP], self.counts)
        arm = ArmMetrics(**means.stated(), runs=len(self.collapses), collapsed=len(causes))
        return arm.replace(collapse_cause=causes[0]) if causes else arm


@dataclass(frozen=True)
class PairedArms:
    """Both arms by one attribute. `subjects` lie behind each group's metrics; `unmoved` may be two groups."""

    control: ResampledArm
    candidate: ResampledArm
    subjects: Mapping[Place, int]
    left_out: list[str]
    unmoved: list[str] = field(default_factory=list)
    # Each with its change.
    worst_served: Sequence[tuple[WorstServed, OverSeeds]] = ()
    miss_cost: float | None = None
    gap_if_moved: float | None = None

    @classmethod
    def from_runs(
        cls, arms: Sequence[Sequence[ResampledRun]], gap: str, seed: int, comparisons: int
    ) -> "PairedArms":
        first = arms[0][0]
        groups, parts = first.groups, with_ungrouped(first.groups)
        counts = subject_counts(first.predictions, parts)
        counts |= {"net_benefit": counts["accuracy"]} if first.miss_cost else {}
        classes = first.predictions.task.classes if first.predictions.task.scores_each_class else []
        counts |= {
            of_class("sensitivity", name): counts["class_sensitivity"][:, code]
            for code, name in enumerate(classes)
        }
        subjects: dict[Place, int] = {
            (group, name): count
            for name, of in counts.items()
            for group, count in zip(parts.names, of, strict=True)
        }
        control, candidate = (ResampledArm.from_runs(runs, counts, gap, seed) for runs in arms)
        pair = cls(control, candidate, subjects, left_out(gap, first.by_group, groups))
        pair = replace(pair, miss_cost=first.miss_cost)
        if pair.changes[GAP].mean is None:
            return pair
        before, after = (np.array([gap_rates(gap, run.by_group) for run in runs]) for runs in arms)
        pair = replace(pair, worst_served=list(_worst_served(before, after, groups, gap, classes)))
        if not pair.narrowed:
            return pair
        models = [[run.predictions for run in runs] for runs in arms]
        unmoved = unmoved_pair(before.mean(axis=0), after.mean(axis=0), comparisons) or ()
        return replace(
            pair,
            unmoved=[groups.names[code] for code in unmoved],
            gap_if_moved=gap_if_moved(models[0], models[1], groups, gap),
        )

    @classmethod
    def over_findings(cls, findings: Mapping[str, "PairedArms"]) -> "PairedArms":
        """A mean gap may only seem to fall, so in some finding the furthest groups must have moved."""
        if LABEL in findings:
            return findings[LABEL]
        pairs = list(findings.values())
        narrowed = [pair.unmoved for pair in pairs if pair.narrowed]
        moved = [of.gap_if_moved if of.narrowed else of.control.by_seed[GAP].mean for of in pairs]
        return cls(
            ResampledArm.over_findings({name: pair.control for name, pair in findings.items()}),
            ResampledArm.over_findings({name: pair.candidate for name, pair in findings.items()}),
            {place: np.min([pair.subjects[place] for pair in pairs]) for place in pairs[0].subjects},
            list(dict.fromkeys(group for pair in pairs for group in pair.left_out)),
            narrowed[0] if narrowed and all(narrowed) else [],
            [each for pair in pairs for each in pair.worst_served],
            pairs[0].miss_cost if len(pairs) == 1 else None,
            float(np.mean(moved)) if narrowed and None not in moved else None,  # type: ignore[arg-type]
        )

    @property
    def changes(self) -> dict[Place, OverSeeds]:
        before, after = self.control.by_seed, self.candidate.by_seed
        return {place: after[place] - before[place] for place in before if place in after}

    @property
    def narrowed(self) -> bool:
        return (self.changes[GAP].mean or 0) < 0

    def contrast(self, seed: int, findings: int = 1, claims: Mapping[str, int] | None = None) -> Contrast:
        """The intervals of change hold at once for so many `findings`, and a metric's for all its groups.

        `claims` gives some overall metrics a number of their own to hold for.
        """
        control, candidate = (arm.metrics(seed, self.subjects) for arm in (self.control, self.candidate))
        changes = self.changes
        groups = Counter(
            name for (group, name), of in changes.items() if group is not None and of.mean is not None
        )
        claims, estimates = claims or {}, dict[Place, Estimate]()
        for (group, name), change in changes.items():
            among = claims.get(name, findings) if group is None else groups[name] * findings
            subjects = np.inf if group is None else self.subjects[group, name]
            estimates[group, name] = change.estimate(seed, -1.0, among, subjects)
        gap = allowing_for_floors(estimates[GAP], control, candidate)
        # Where few decisions differ, many resamples show no change, and centring would move those off zero.
        tied = np.isclose(changes[GAP].draws.mean(axis=0), 0).mean()
        if gap.interval and tied > TAIL / claims.get("gap", 1):
            gap = replace(gap, interval=[min(gap.interval[0], 0.0), max(gap.interval[1], 0.0)])
        means = _nested(estimates | {GAP: gap}, changes[GAP], {})
        among = len(self.worst_served) * claims.get("gap", 1)
        optional = {
            "worst_served": [
                worst.replace(estimates={"gain": gain.estimate(seed, -1.0, among, self._behind(worst))})
                for worst, gain in self.worst_served
            ],
            "too_few": {group: rates for group in means.groups if (rates := self._too_few(group))},
            "miss_cost": self.miss_cost,
            "gap_if_moved": self.gap_if_moved,
        }
        contrast = Contrast(left_out=self.left_out, control=control, candidate=candidate, change=means)
        contrast = contrast.replace(**{key: of for key, of in optional.items() if of or of == 0})
        return contrast.replace(unmoved=self.unmoved) if gap.is_below(0) else contrast

    def _behind(self, worst: WorstServed) -> int:
        return self.subjects[worst.group, worst.metric]

    def _too_few(self, group: str) -> list[str]:
        counts = {rate: self.subjects.get((group, rate), FEWEST_TO_JUDGE) for rate in JUDGED_RATES}
        return [rate for rate, count in counts.items() if count < FEWEST_TO_JUDGE]


def _worst_served(
    before: np.ndarray, after: np.ndarray, groups: Groups, gap: str, classes: list[str]
) -> Iterator[tuple[WorstServed, OverSeeds]]:
    """The lowest group in each rate that spreads at least half as far as the widest.

    Each arm is (runs, groups, rates, draws).
    """
    rates = before[..., 0].mean(axis=0)
    spreads = np.nan_to_num(np.fmax.reduce(rates) - np.fmin.reduce(rates))
    names = np.repeat(GAP_PARTS[gap], len(spreads) // len(GAP_PARTS[gap]))
    for rate in np.flatnonzero((spreads >= spreads.max() / 2) & (spreads > 0)):
        group, metric = int(np.nanargmin(rates[:, rate])), str(names[rate]).removeprefix("class_")
        gains = after[:, group, rate] - before[:, group, rate]
        worst = WorstServed(group=groups.names[group], metric=metric, widest=bool(rate == spreads.argmax()))
        if classes and len(spreads) > 1:
            worst = worst.replace(of_class=classes[rate % len(classes)])
        yield worst, OverSeeds(gains[:, 0], gains[:, 1:])


def allowing_for_floors(change: Estimate, control: ArmMetrics, candidate: ArmMetrics) -> Estimate:
    """A model whose rates lie nearer to 0 or 1 shows smaller gaps by chance alone.

    The interval reaches further by the floor's change, so that a change in noise is not taken for fairness.
    """
    if change.value is None:
        return Estimate(None, reason=candidate.estimate("gap").reason or control.estimate("gap").reason)
    if not (change.interval and control.gap_floor and candidate.gap_floor):
        return change
    (low, high), shift = change.interval, control.gap_floor.mean - candidate.gap_floor.mean
    return replace(change, interval=[max(-1.0, low + min(shift, 0)), min(1.0, high + max(shift, 0))])


def _nested(
    estimates: Mapping[Place, Estimate], gaps: OverSeeds, counts: Mapping[str | None, dict[str, Any]]
) -> MeanMetrics:
    by_group: dict[str | None, dict[str, Estimate]] = {}
    for (group, name), estimate in estimates.items():
        by_group.setdefault(group, {})[name] = estimate
    metrics = {group: Metrics(estimates=found) for group, found in by_group.items()}
    metrics |= {group: metrics[group].replace(**counted) for group, counted in counts.items()}
    return MeanMetrics(
        **metrics[None].stated(),
        groups={group: found for group, found in metrics.items() if group is not None},
        gap_by_seed=[float(size) if np.isfinite(size) else None for size in gaps.values],
    )
