"""A candidate against its control, paired over subjects and seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fairray.errors import UserError
from fairray.evaluation.auditing import left_out
from fairray.evaluation.bootstrap import gap_interval, resample, subject_counts
from fairray.evaluation.caveats import caveats_of
from fairray.evaluation.decisions import collapse_reason, collapses
from fairray.evaluation.floors import noise_floors
from fairray.evaluation.gaps import GAP_PARTS, across_groups
from fairray.evaluation.predictions import MISSING, Predictions
from fairray.evaluation.seeds import Estimate
from fairray.evaluation.tally import Figures, Tally, join
from fairray.evaluation.verdict import judge

Record = dict[str, Any]
# (group or None for the whole split, figure) -> its estimate
Estimates = dict[tuple[str | None, str], Estimate]

FEWEST_RESAMPLES = 100
OVERALL_FIGURES = ("auc", "balanced_accuracy", "recall")
GROUP_FIGURES = ("auc", "sensitivity", "specificity", "selection_rate", "recall")


@dataclass(frozen=True)
class _Run:
    predictions: Predictions
    threshold: float | None
    # Draw 0 is the split as it is; the resamples follow.
    overall: Figures
    by_group: Figures


def compare(
    control: Sequence[Predictions],
    candidate: Sequence[Predictions],
    control_thresholds: Sequence[float | None],
    candidate_thresholds: Sequence[float | None],
    *,
    attribute: str,
    gap: str = "eodds",
    margin: float = 0.02,
    resamples: int = 1000,
    seed: int = 0,
) -> Record:
    """Whether the candidate narrowed the gap without harm. docs/evaluation.md gives the rule and the keys.

    Each arm holds a run per training seed, paired by position, all on the same rows. A single control
    beside several candidates is taken as a fixed model. Changes are candidate minus control.
    """
    predictions, thresholds = [*control, *candidate], [*control_thresholds, *candidate_thresholds]
    if not candidate or len(control) not in (1, len(candidate)):
        raise UserError("give a control run for each candidate run, or a single control")
    if (len(control_thresholds), len(candidate_thresholds)) != (len(control), len(candidate)):
        raise UserError("give a threshold for each run")
    if resamples < FEWEST_RESAMPLES or not 0 < margin < 1:
        raise UserError(
            f"a comparison needs {FEWEST_RESAMPLES} resamples or more, and a margin between 0 and 1"
        )
    _check_comparable(predictions, thresholds, attribute, gap)
    first, groups = predictions[0], predictions[0].attributes[attribute]
    tallies = [
        Tally(run, threshold, partition)
        for run, threshold in zip(predictions, thresholds, strict=True)
        for partition in (first.everyone, groups)
    ]
    drawn = resample(tallies, resamples, seed)
    figures = [join([tally.observed(), draws]) for tally, draws in zip(tallies, drawn, strict=True)]
    runs = list(map(_Run, predictions, thresholds, figures[::2], figures[1::2]))
    before, control_record = _describe_arm(runs[: len(control)], attribute, gap, seed)
    after, candidate_record = _describe_arm(runs[len(control) :], attribute, gap, seed)
    changes = {key: after[key] - before[key] for key in before if key in after}
    change = _records(changes, seed, lowest=-1.0)
    _settle_gap_change(change, changes[None, "gap"], control_record, candidate_record)
    comparison = {
        "attribute": attribute,
        "gap": gap,
        "margin": margin,
        "resamples": resamples,
        "classes": first.classes,
        "count": len(first),
        "subjects": first.subject_count,
        "missing": int((groups.codes == MISSING).sum()),
        "missing_labels": 0 if first.labels is None else int((first.labels == MISSING).sum()),
        "counts": {name: int((groups.codes == code).sum()) for code, name in enumerate(groups.names)},
        "left_out": left_out(gap, runs[0].by_group, groups),
        "control": control_record,
        "candidate": candidate_record,
        "change": change,
    }
    return judge(comparison) | {"caveats": caveats_of(comparison)} | comparison


def difference(first: Predictions, second: Predictions, attribute: str) -> str | None:
    """What keeps two runs' rows from being paired, if anything."""
    if len(first) != len(second) or not np.array_equal(first.subjects, second.subjects):
        return "rows"
    if first.classes != second.classes or not np.array_equal(
        np.asarray(first.labels), np.asarray(second.labels)
    ):
        return "labels"
    ours, theirs = first.attributes[attribute], second.attributes[attribute]
    return None if ours.names == theirs.names and np.array_equal(ours.codes, theirs.codes) else "groups"


def _check_comparable(
    runs: list[Predictions], thresholds: list[float | None], attribute: str, gap: str
) -> None:
    if gap not in GAP_PARTS:
        raise UserError(f"there is no gap called {gap!r}; choose among {list(GAP_PARTS)}")
    for run, threshold in zip(runs, thresholds, strict=True):
        if attribute not in run.attributes:
            raise UserError(f"there is no attribute {attribute!r}; choose among {list(run.attributes)}")
        if (run.rank if gap == "recall_gap" else run.labels) is None:
            raise UserError(
                f"{gap} needs {'retrieval ranks' if gap == 'recall_gap' else 'a label'} in every run"
            )
        if len(run.classes) == 2 and threshold is None:
            raise UserError(
                "a run has no threshold; give its validation split both classes, or fix a threshold"
            )
        if differing := difference(runs[0], run, attribute):
            raise UserError(f"the runs have different {differing}; evaluate them all on the same rows")


def _describe_arm(runs: list[_Run], attribute: str, gap: str, seed: int) -> tuple[Estimates, Record]:
    groups = runs[0].predictions.attributes[attribute]
    tables = [_figures_of(run, groups.names, gap) for run in runs]
    stacked = {
        key: np.array([of[key] for of in tables]) for key in tables[0] if all(key in of for of in tables)
    }
    estimates = {key: Estimate(values[:, 0], values[:, 1:]) for key, values in stacked.items()}
    failures = [
        collapse_reason(run.predictions, run.threshold) or collapses(run.predictions, run.threshold).get(gap)
        for run in runs
    ]
    sizes = estimates[None, "gap"]
    sizes.values[[failure is not None for failure in failures]] = np.nan
    record = {
        "runs": len(runs),
        "collapsed": sum(map(bool, failures)),
        **_records(estimates, seed, lowest=0.0),
    }
    record |= {"thresholds": [run.threshold for run in runs], "gap_by_seed": _nullable(sizes.values)}
    if any(failures):
        record["gap_reason"] = next(filter(None, failures))
    if sizes.mean is not None:
        draws = max(FEWEST_RESAMPLES, sizes.draws.shape[1] // len(runs))
        floors = [
            noise_floors(run.predictions, run.threshold, groups, [gap], draws, seed)[gap] for run in runs
        ]
        known = [floor for floor in floors if floor]
        record["gap_floor"] = {
            key: float(np.mean([floor[key] for floor in known])) for key in ("mean", "p95")
        }
        subjects = subject_counts(runs[0].predictions, groups)
        intervals = [gap_interval(gap, *_apart(run.by_group), subjects) for run in runs]
        # Percentiles of a resampled gap never reach zero: see gap_interval.
        low, high = np.mean(intervals, axis=0).tolist()
        spread = record["gap_interval"] or [low, high]
        record["gap_interval"] = [min(low, spread[0]), max(high, spread[1])]
        record.pop("gap_interval_reason", None)
    return estimates, record


def _apart(figures: Figures) -> tuple[Figures, Figures]:
    return {name: of[..., :1] for name, of in figures.items()}, {
        name: of[..., 1:] for name, of in figures.items()
    }


def _figures_of(run: _Run, names: list[str], gap: str) -> dict[tuple[str | None, str], np.ndarray]:
    across = across_groups(run.overall, run.by_group)
    table: dict[tuple[str | None, str], np.ndarray] = {(None, "gap"): across[gap]}
    table |= {(None, name): run.overall[name][0] for name in OVERALL_FIGURES if name in run.overall}
    table |= {(None, name): across[name] for name in ("worst_auc", "worst_recall") if name in across}
    for name in GROUP_FIGURES:
        if name in run.by_group and not (name == "selection_rate" and run.predictions.multiclass):
            table |= {(group, name): values for group, values in zip(names, run.by_group[name], strict=True)}
    return table


def _records(estimates: Estimates, seed: int, lowest: float) -> Record:
    overall: Record = {}
    groups: dict[str, Record] = {}
    for (group, name), estimate in estimates.items():
        (overall if group is None else groups.setdefault(group, {})).update(
            estimate.record(name, seed, lowest)
        )
    return overall | {"groups": groups}


def _nullable(values: np.ndarray) -> list[float | None]:
    return [float(value) if np.isfinite(value) else None for value in values]


def _settle_gap_change(change: Record, sizes: Estimate, control: Record, candidate: Record) -> None:
    change["gap_by_seed"] = _nullable(sizes.values)
    if change["gap"] is None:
        change["gap_reason"] = candidate.get("gap_reason") or control["gap_reason"]
    elif change["gap_interval"]:
        # A model whose rates lie nearer to 0 or 1 shows smaller gaps by chance alone. The interval reaches
        # further by the floor's change, so that a mere change in noise is not taken for one in fairness.
        shift = control["gap_floor"]["mean"] - candidate["gap_floor"]["mean"]
        low, high = change["gap_interval"]
        change["gap_interval"] = [max(-1.0, low + min(shift, 0)), min(1.0, high + max(shift, 0))]
