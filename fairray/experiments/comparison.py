"""Compares finished runs, once it is sure that they can be compared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from operator import attrgetter
from typing import Any

from fairray.config import Job, job_differences
from fairray.errors import UserError
from fairray.evaluation.comparison import compare, difference
from fairray.evaluation.explanation import ArmSource, Circumstances
from fairray.evaluation.failure import run_failure
from fairray.evaluation.predictions import read_pooled, read_rows
from fairray.evaluation.rules import Thresholds
from fairray.evaluation.wording import listing, name_of, points
from fairray.experiments.executor import Executor
from fairray.results import Comparison, RunSummary
from fairray.storage.folder import RunFolder, by_seed

SAME_DATA = "train both with the same data section, data.split_seed included"


@dataclass(frozen=True)
class _FinishedRun:
    folder: RunFolder
    job: Job
    summary: RunSummary
    seed: int

    def __str__(self) -> str:
        return str(self.folder.path)

    @property
    def trained(self) -> bool:
        return self.summary.origin.trained if self.summary.origin else self.job.learns

    @property
    def threshold_rule(self) -> Thresholds:
        """A model that is evaluated at its own threshold keeps the rule that gave it."""
        origin, threshold = self.summary.origin, self.job.evaluation.threshold
        return origin.fixed_threshold if origin and threshold == origin.threshold else threshold


def compare_runs(
    control: Sequence[RunFolder],
    candidate: Sequence[RunFolder],
    split: str = "test",
    comparisons: int = 1,
    executor: Executor | None = None,
) -> Comparison:
    """`compare` for run folders, paired by seed and pooled over folds, on the terms that their jobs stated.

    The control may be a single untouched model (`train.epochs: 0`) against several candidate seeds.
    """
    paths = [folder.path.resolve() for folder in (*control, *candidate)]
    if twice := next((path for path in paths if paths.count(path) > 1), None):
        raise UserError(f"{twice} is given twice; compare different runs")
    controls, candidates = _open_arm("control", control), _open_arm("candidate", candidate)
    runs, seeds = controls + candidates, [*by_seed(control).values(), *by_seed(candidate).values()]
    _check_seeds(controls, candidates)
    _check_same_rows(seeds, split)
    for key in ("attribute", "gap", "findings", "margin", "group_margin", "miss_cost"):
        _check_agree(runs, f"comparison.{key}", attrgetter(f"job.comparison.{key}"))
    _check_agree(runs, "requirements", attrgetter("job.requirements"))
    if any(run.job.evaluation.threshold != runs[0].job.evaluation.threshold for run in runs):
        _check_agree(runs, "evaluation.threshold", attrgetter("threshold_rule"))
    terms, predictions = runs[0].job.comparison, [read_pooled(folds, split) for folds in seeds]
    assert terms.attribute and terms.gap
    for folds, pooled in zip(seeds, predictions, strict=True):
        if differing := difference(predictions[0], pooled, terms.first_attribute):
            raise UserError(
                f"{runs[0]} and {folds[0].path} have different {differing} in the {split} split; {SAME_DATA}"
            )
    sites = {run.job.data.site for run in runs}
    caveats = _caveats(controls, candidates, split) + _fold_caveats(candidates)
    if failure := _failures_elsewhere(controls):
        caveats.insert(0, f"The control fails. {failure}")
    circumstances = Circumstances(
        split,
        any(run.summary.simulated for run in runs),
        ArmSource(controls[0].job.name, _seeds(controls), _unconverged(controls)),
        ArmSource(candidates[0].job.name, _seeds(candidates), _unconverged(candidates)),
        caveats,
        _failures_elsewhere(candidates),
        could_use_folds=candidates[0].job.learns,
        given_models=not candidates[0].job.learns,
    )
    comparing = partial(
        compare,
        predictions[: len(_seeds(controls))],
        predictions[len(_seeds(controls)) :],
        attribute=terms.attribute,
        gap=terms.gap,
        margin=terms.margin,
        group_margin=terms.group_margin,
        site=sites.pop() if len(sites) == 1 else None,
        miss_cost=terms.miss_cost,
        requirements=runs[0].job.requirements,
        crossed=True,
        resamples=max(run.job.evaluation.resamples for run in runs),
        comparisons=comparisons,
        circumstances=circumstances,
    )
    comparison = (executor or Executor()).off_the_head(candidates[0].job, comparing)
    return _as_adaptation(comparison) if candidates[0].summary.adapted_on else comparison


def _as_adaptation(comparison: Comparison) -> Comparison:
    """It leads with the accuracy, which is what a model is adapted for."""
    changes = (
        f"{name_of(name)} from {points(comparison.control.estimate(name).value)} to "
        f"{points(comparison.candidate.estimate(name).value)}"
        for name in ("auc", "balanced_accuracy", "sensitivity", "specificity")
    )
    return comparison.replace(
        headline=f"Adapting took the {listing(changes)}.",
        advice="The verdict is about fairness, and counts a fall in either rate against a model. Adapting "
        "moves the threshold, so one often falls as the other rises. Choose by the errors in each group.",
    )


def _open_arm(name: str, folders: Sequence[RunFolder]) -> list[_FinishedRun]:
    if not folders:
        raise UserError(f"there is no {name} run; give the folder of at least one")
    for folder in folders:
        if not folder.summary():
            raise UserError(f"{folder.path} is not a run's folder; give a folder that `fairray train` wrote")
        if not folder.finished:
            status = folder.summary().status
            raise UserError(
                f"{folder.path} is not finished (status: {status}); resume it with `fairray train`"
            )
    runs = [
        _FinishedRun(f, f.job(), f.summary(), seed) for seed, folds in by_seed(folders).items() for f in folds
    ]
    for run, other in combinations(runs, 2):
        if (
            run.job.train.own_loss == other.job.train.own_loss
            and run.summary.own_loss != other.summary.own_loss
        ):
            raise UserError(
                f"the code of train.own_loss changed between {run} and {other}; train the {name} again, "
                "into a new folder"
            )
        if run.job.data.held_out != other.job.data.held_out:
            continue
        if run.seed == other.seed:
            raise UserError(
                f"{run} and {other} both have train.seed {run.seed}; give each seed once in the {name}"
            )
        evaluated = ("model.name", "evaluation.threshold") if run.summary.origin else ()
        if differing := [key for key in job_differences(run.job, other.job) if key not in evaluated]:
            raise UserError(
                f"{run} and {other} differ in {listing(differing)}; "
                f"the {name}'s runs must differ in train.seed only"
            )
    return runs


def _seeds(runs: list[_FinishedRun]) -> list[int]:
    return sorted({run.seed for run in runs})


def _unconverged(runs: list[_FinishedRun]) -> int:
    return sum(run.summary.unconverged_steps or 0 for run in runs)


def _failures_elsewhere(arm: list[_FinishedRun]) -> str:
    """On data of another source, or at each site that was left out: of the first seed that fails there."""
    places: dict[str | None, list[_FinishedRun]] = {}
    for run in arm:
        site = held_out.site if (held_out := run.job.data.held_out) else None
        if site or run.summary.origin:
            places.setdefault(site, []).append(run)
    found = []
    for runs in places.values():
        if failed := [(run.seed, failure) for run in runs if (failure := run_failure(run.folder))]:
            seed, failure = failed[0]
            which = f" (seed {seed}; {len(failed)} of {len(runs)} seeds fail)" * (len(runs) > 1)
            found.append(f"{failure.removesuffix('.')}{which}.")
    return " ".join(found)


def _check_seeds(controls: list[_FinishedRun], candidates: list[_FinishedRun]) -> None:
    # One trained control against several seeds would hide the luck of that control's own seed.
    single = len(_seeds(controls)) == 1 and (len(_seeds(candidates)) == 1 or not controls[0].trained)
    if not single and _seeds(controls) != _seeds(candidates):
        raise UserError(
            f"the control has seeds {_seeds(controls)} and the candidate {_seeds(candidates)}; train both "
            "with the same seeds (only an untouched model, train.epochs: 0, can stand against several)"
        )


def _check_agree(runs: list[_FinishedRun], key: str, setting: Callable[[_FinishedRun], Any]) -> None:
    for run in runs:
        ours, theirs = ("null" if value is None else value for value in map(setting, (runs[0], run)))
        if ours != theirs:
            raise UserError(
                f"{key} is {ours} in {runs[0]} but {theirs} in {run}; both arms must be judged by one rule, "
                f"stated beforehand: train them with the same {key}"
            )


def _check_same_rows(seeds: list[list[RunFolder]], split: str) -> None:
    def named(folds: list[RunFolder]) -> list[Any]:
        return [read_rows(run, split)[["image", "subject"]].to_numpy().tolist() for run in folds]

    def content(folds: list[RunFolder]) -> list[str | None]:
        return [(run.summary().images or {}).get(split) for run in folds]

    rows, images = named(seeds[0]), content(seeds[0])
    for folds in seeds[1:]:
        both = f"{seeds[0][0].path} and {folds[0].path}"
        if len(folds) != len(rows):
            raise UserError(
                f"the seeds of {both} have {len(rows)} and {len(folds)} folds; give all the runs of each"
            )
        if named(folds) != rows:
            raise UserError(f"{both} have different rows in the {split} split; {SAME_DATA}")
        if content(folds) != images:
            raise UserError(f"{both} have different images under the same names; {SAME_DATA}")


def _fold_caveats(candidates: list[_FinishedRun]) -> list[str]:
    first, *others = (run for run in candidates if run.seed == candidates[0].seed)
    if not ((held_out := first.job.data.held_out) and others):
        return []
    caveats, data = [], first.job.data
    sites = [count for count in first.summary.data["attributes"].get(data.site, {}).values() if count]
    if len(others) + 1 < (planned := held_out.of or len(sites)):
        caveats.append(f"There are {planned} folds, and only {len(others) + 1} are compared.")
    if data.inner_hold_out:
        caveats.append("The job's own test split stayed shut: the folds cover its other rows.")
    differing = {
        key: None for run in others for key in job_differences(first.job, run.job) if "hold_out" not in key
    }
    if differing:
        caveats.append(
            f"The folds differ in {listing(differing)}. That is sound only if each fold chose them "
            "without its test rows, as `fairray tune` does."
        )
    return caveats


def _caveats(controls: list[_FinishedRun], candidates: list[_FinishedRun], split: str) -> list[str]:
    caveats = []
    if split != "test":
        caveats.append(
            "This compares the validation split, on which the epoch and the threshold were chosen. "
            "It guides the work, but only the test split can confirm it."
        )
    if any(run.summary.simulated for run in controls + candidates):
        caveats.append("The data is simulated, so the result says nothing about real people.")
    for name, arm in ("control", controls), ("candidate", candidates):
        if steps := _unconverged(arm):
            caveats.append(
                f"The fairness distance did not converge in {steps:,} of the {name}'s training steps, "
                "so it may not have been trained as its job describes."
            )
        if unsolved := sum(not run.summary.heads_converged for run in arm):
            caveats.append(
                f"The fairness distance did not converge in {unsolved} of the {name}'s {len(arm)} refits, "
                "so its head may not be the one that its job describes."
            )
    if strengths := [
        each for run in candidates if run.job.fairness.lambda_ for each in run.summary.strengths
    ]:
        if plain := strengths.count(0):
            fits = "refits of a finding" if candidates[0].summary.refits else "runs"
            caveats.append(
                f"In {plain} of the candidate's {len(strengths)} {fits} the plain head was kept: "
                "on held-out rows its gap was at the noise floor, or no strength narrowed it within "
                "fairness.max_loss."
            )
        if candidates[0].job.fairness.method == "group_thresholds":
            caveats.append("The candidate has thresholds by group, so it needs each patient's group in use.")
    if controls[0].job.refits != candidates[0].job.refits:
        caveats.append(
            "Only one arm has a refitted last layer, so fairness may not be the cause of a change."
        )
    trained = [run for run in controls + candidates if run.job.train.epochs]
    if len({run.summary.contrastive for run in trained}) > 1:
        caveats.append(
            "Some runs were trained with the softmax loss and some with the sigmoid loss, "
            "so the penalty may not be the cause of a change."
        )
    seeds, planned = len(_seeds(candidates)), candidates[0].job.comparison.seeds
    if 1 < seeds < planned and not candidates[0].summary.origin:
        caveats.append(f"The job planned {planned} seeds, and {seeds} are compared.")
    control, candidate = controls[0].job, candidates[0].job
    if control.comparison.gap == "recall_gap" and control.data.text != candidate.data.text:
        caveats.append("The arms have different texts (data.text), so their recall measures different tasks.")
    return caveats
