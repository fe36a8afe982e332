"""A candidate against its control, paired over subjects and seeds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fairray.errors import UserError
from fairray.evaluation.auditing import left_out
from fairray.evaluation.bootstrap import TAIL, OverSeeds, gap_interval, resample
from fairray.evaluation.extremes import unmoved_pair
from fairray.evaluation.floors import noise_floors
from fairray.evaluation.metrics import (
    GAP_PARTS,
    MetricArrays,
    Tally,
    across_groups,
    gap_rates,
    join,
    subject_counts,
)
from fairray.evaluation.predictions import MISSING, Predictions
from fairray.evaluation.verdict import advice_on, caveats_of, judge
from fairray.results import ArmMetrics, Comparison, MeanMetrics, Metrics, NoiseFloor

# (group or None for the whole split, metric) -> its value on each seed
BySeed = dict[tuple[str | None, str], OverSeeds]

FEWEST_RESAMPLES = 100
OVERALL_METRICS = ("auc", "balanced_accuracy", "sensitivity", "specificity", "recall")
GROUP_METRICS = ("auc", "sensitivity", "specificity", "balanced_accuracy", "selection_rate", "recall")


@dataclass(frozen=True)
class _Run:
    predictions: Predictions
    # Draw 0 is the split as it is; the resamples follow.
    overall: MetricArrays
    by_group: MetricArrays


def compare(
    control: Sequence[Predictions],
    candidate: Sequence[Predictions],
    *,
    attribute: str,
    gap: str = "eodds",
    margin: float = 0.02,
    group_margin: float = 0.0,
    site: str | None = None,
    resamples: int = 1000,
    seed: int = 0,
) -> Comparison:
    """Whether the candidate narrowed the gap without harm. docs/evaluation.md gives the rule and the keys.

    Each arm holds a run per training seed, paired by position, all on the same rows. A single control
    beside several candidates is taken as a fixed model. Changes are candidate minus control.
    `site` is an attribute, within each of whose groups the metrics are given too.
    """
    predictions = [*control, *candidate]
    if not candidate or len(control) not in (1, len(candidate)):
        raise UserError("give a control run for each candidate run, or a single control")
    if resamples < FEWEST_RESAMPLES or not 0 < margin < 1:
        raise UserError(
            f"a comparison needs {FEWEST_RESAMPLES} resamples or more, and a margin between 0 and 1"
        )
    if not 0 <= group_margin <= margin:
        raise UserError(f"the group margin is {group_margin}; give one from 0 to the margin, {margin}")
    _check_comparable(predictions, attribute, gap)
    first, groups = predictions[0], predictions[0].attributes[attribute]
    tallies = [Tally(run, partition) for run in predictions for partition in (first.everyone, groups)]
    drawn = resample(tallies, resamples, seed)
    metrics = [join([tally.observed(), draws]) for tally, draws in zip(tallies, drawn, strict=True)]
    runs = list(map(_Run, predictions, metrics[::2], metrics[1::2]))
    before, control_arm = _describe_arm(runs[: len(control)], attribute, gap, seed)
    after, candidate_arm = _describe_arm(runs[len(control) :], attribute, gap, seed)
    changes = {key: after[key] - before[key] for key in before if key in after}
    counts = subject_counts(first, groups)
    subjects = {
        (group, name): counts[name][groups.names.index(group)] for group, name in changes if group is not None
    }
    change = _means(changes, seed, lowest=-1.0, subjects=subjects)
    _allow_for_floors(change, control_arm, candidate_arm)
    _allow_for_ties(change, changes[None, "gap"])
    comparison = Comparison(
        attribute=attribute,
        gap=gap,
        margin=margin,
        group_margin=group_margin,
        claim="method" if len(candidate) > 1 else "models",
        folds=first.fold_count,
        resamples=resamples,
        **first.task.stored(),
        count=len(first),
        subjects=first.subject_count,
        missing=int((groups.codes == MISSING).sum()),
        missing_labels=0 if first.labels is None else int((first.labels == MISSING).sum()),
        counts={name: int((groups.codes == code).sum()) for code, name in enumerate(groups.names)},
        left_out=left_out(gap, runs[0].by_group, groups),
        control=control_arm,
        candidate=candidate_arm,
        change=change,
    )
    if change.estimate("gap").is_below(0):
        arms = runs[: len(control)], runs[len(control) :]
        pair = unmoved_pair(*(np.mean([gap_rates(gap, run.by_group) for run in arm], axis=0) for arm in arms))
        comparison.unmoved = [groups.names[code] for code in pair or ()]
    if site != attribute and (sites := [run.by_site(site) for run in predictions])[0]:
        comparison.sites = {}
        for name in sites[0]:
            there = [run[name] for run in sites]
            found = compare(
                there[: len(control)],
                there[len(control) :],
                attribute=attribute,
                gap=gap,
                resamples=resamples,
                seed=seed,
            )
            # No verdict: one of several sites would often earn it by chance.
            comparison.sites[name] = Comparison(
                {key: found[key] for key in ("count", "control", "candidate", "change")}
            )
    comparison = Comparison(judge(comparison) | {"caveats": caveats_of(comparison)} | comparison)
    if comparison.verdict == "inconclusive":
        at_best = _means({key: of.with_many_seeds() for key, of in changes.items()}, seed, lowest=-1.0)
        _allow_for_floors(at_best, control_arm, candidate_arm)
        comparison.advice = advice_on(comparison, at_best)
    return comparison


def difference(first: Predictions, second: Predictions, attribute: str) -> str | None:
    """What keeps two runs' rows from being paired, if anything."""
    if len(first) != len(second) or not np.array_equal(first.subjects, second.subjects):
        return "rows"
    if first.task.classes != second.task.classes or not np.array_equal(
        np.asarray(first.labels), np.asarray(second.labels)
    ):
        return "labels"
    if not np.array_equal(first.fold_codes, second.fold_codes):
        return "folds"
    ours, theirs = first.attributes[attribute], second.attributes[attribute]
    return None if ours.names == theirs.names and np.array_equal(ours.codes, theirs.codes) else "groups"


def _check_comparable(runs: list[Predictions], attribute: str, gap: str) -> None:
    if gap not in GAP_PARTS:
        raise UserError(f"there is no gap called {gap!r}; choose among {list(GAP_PARTS)}")
    for run in runs:
        if attribute not in run.attributes:
            raise UserError(f"there is no attribute {attribute!r}; choose among {list(run.attributes)}")
        if (run.rank if gap == "recall_gap" else run.labels) is None:
            raise UserError(
                f"{gap} needs {'retrieval ranks' if gap == 'recall_gap' else 'a label'} in every run"
            )
        if run.task.classes and run.decisions is None:
            raise UserError(
                "a run has no threshold; give its validation split both classes, or fix a threshold"
            )
        if differing := difference(runs[0], run, attribute):
            raise UserError(f"the runs have different {differing}; evaluate them all on the same rows")


def _describe_arm(runs: list[_Run], attribute: str, gap: str, seed: int) -> tuple[BySeed, ArmMetrics]:
    groups = runs[0].predictions.attributes[attribute]
    tables = [_metrics_of(run, groups.names, gap) for run in runs]
    stacked = {
        key: np.array([of[key] for of in tables]) for key in tables[0] if all(key in of for of in tables)
    }
    by_seed = {key: OverSeeds(values[:, 0], values[:, 1:]) for key, values in stacked.items()}
    failures = [run.predictions.collapse or run.predictions.collapses.get(gap) for run in runs]
    sizes = by_seed[None, "gap"]
    sizes.values[[failure is not None for failure in failures]] = np.nan
    arm = ArmMetrics(runs=len(runs), collapsed=sum(map(bool, failures)), **_means(by_seed, seed, lowest=0.0))
    arm.thresholds = [run.predictions.rule.threshold for run in runs]
    if any(failures):
        arm["gap_reason"] = next(filter(None, failures))
    if sizes.mean is not None:
        draws = max(FEWEST_RESAMPLES, sizes.draws.shape[1] // len(runs))
        floors = [
            floor for run in runs if (floor := noise_floors(run.predictions, groups, [gap], draws, seed)[gap])
        ]
        arm.gap_floor = NoiseFloor(
            {key: float(np.mean([of[key] for of in floors])) for key in ("mean", "p95")}
        )
        subjects = subject_counts(runs[0].predictions, groups)
        intervals = [gap_interval(gap, *_apart(run.by_group), subjects) for run in runs]
        # Percentiles of a resampled gap never reach zero: see gap_interval.
        low, high = np.mean(intervals, axis=0).tolist()
        spread = arm.estimate("gap").interval or [low, high]
        arm["gap_interval"] = [min(low, spread[0]), max(high, spread[1])]
        arm.pop("gap_interval_reason", None)
    return by_seed, arm


def _apart(metrics: MetricArrays) -> tuple[MetricArrays, MetricArrays]:
    return {name: of[..., :1] for name, of in metrics.items()}, {
        name: of[..., 1:] for name, of in metrics.items()
    }


def _metrics_of(run: _Run, names: list[str], gap: str) -> dict[tuple[str | None, str], np.ndarray]:
    across = across_groups(run.overall, run.by_group)
    table: dict[tuple[str | None, str], np.ndarray] = {(None, "gap"): across[gap]}
    table |= {(None, name): run.overall[name][0] for name in OVERALL_METRICS if name in run.overall}
    table |= {(None, name): across[name] for name in ("worst_auc", "worst_recall") if name in across}
    for name in GROUP_METRICS:
        if name in run.by_group and not (name == "selection_rate" and run.predictions.task.scores_each_class):
            table |= {(group, name): values for group, values in zip(names, run.by_group[name], strict=True)}
    return table


def _means(
    by_seed: BySeed, seed: int, lowest: float, subjects: Mapping[tuple[str, str], int] | None = None
) -> MeanMetrics:
    """Given the `subjects` behind each, the groups' intervals of one metric hold all at once."""
    means, groups = MeanMetrics(), dict[str, Metrics]()
    estimable = Counter(
        name for (group, name), of in by_seed.items() if group is not None and of.mean is not None
    )
    for (group, name), values in by_seed.items():
        if group is None:
            means.put(name, values.estimate(seed, lowest))
        else:
            jointly = (estimable[name], subjects[group, name]) if subjects else (1, np.inf)
            groups.setdefault(group, Metrics()).put(name, values.estimate(seed, lowest, *jointly))
    means.groups = groups
    means.gap_by_seed = [float(size) if np.isfinite(size) else None for size in by_seed[None, "gap"].values]
    return means


def _allow_for_floors(change: MeanMetrics, control: ArmMetrics, candidate: ArmMetrics) -> None:
    """A model whose rates lie nearer to 0 or 1 shows smaller gaps by chance alone.

    The interval reaches further by the floor's change, so that a change in noise is not taken for fairness.
    """
    if change.gap is None:
        change["gap_reason"] = candidate.estimate("gap").reason or control.estimate("gap").reason
    elif (interval := change.estimate("gap").interval) and control.gap_floor and candidate.gap_floor:
        shift = control.gap_floor.mean - candidate.gap_floor.mean
        change["gap_interval"] = [
            max(-1.0, interval[0] + min(shift, 0)),
            min(1.0, interval[1] + max(shift, 0)),
        ]


def _allow_for_ties(change: MeanMetrics, gaps: OverSeeds) -> None:
    """Where few decisions differ, many resamples show no change, and centring would move those off zero."""
    if (interval := change.estimate("gap").interval) and np.isclose(gaps.draws.mean(axis=0), 0).mean() > TAIL:
        change["gap_interval"] = [min(interval[0], 0.0), max(interval[1], 0.0)]
