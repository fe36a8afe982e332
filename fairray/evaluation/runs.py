"""Compares finished runs, once it is sure that they can be compared."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from fairray.config import settings_that_matter
from fairray.errors import UserError
from fairray.evaluation.comparison import compare, difference
from fairray.evaluation.predictions import Predictions, read_rows
from fairray.evaluation.wording import listing

if TYPE_CHECKING:
    from fairray.config import Job
    from fairray.folder import RunFolder

SAME_DATA = "train both with the same data section, data.split_seed included"
SHAPE_A_RUN = (
    "data.",
    "model.",
    "fairness.",
    "train.",
    "cluster.",
    "evaluation.select",
    "evaluation.threshold",
)


@dataclass(frozen=True)
class _Run:
    folder: RunFolder
    job: Job
    summary: dict[str, Any]

    def __str__(self) -> str:
        return str(self.folder.path)


def compare_runs(
    control: Sequence[RunFolder], candidate: Sequence[RunFolder], split: str = "test"
) -> dict[str, Any]:
    """`compare` for run folders, paired by `train.seed`, on the terms that their jobs stated beforehand.

    The control may be a single untouched model (`train.epochs: 0`) against several candidate seeds.
    """
    paths = [folder.path.resolve() for folder in (*control, *candidate)]
    if twice := next((path for path in paths if paths.count(path) > 1), None):
        raise UserError(f"{twice} is given twice; compare different runs")
    controls, candidates = _open_arm("control", control), _open_arm("candidate", candidate)
    runs = controls + candidates
    _check_seeds(controls, candidates)
    predictions = _read_same_rows(runs, split)
    _check_agree(runs, "comparison.attribute", lambda job: job.comparison.attribute)
    _check_agree(runs, "comparison.gap", lambda job: job.comparison.gap)
    _check_agree(runs, "comparison.margin", lambda job: job.comparison.margin)
    _check_agree(runs, "evaluation.threshold", lambda job: job.evaluation.threshold)
    terms = runs[0].job.comparison
    assert terms.attribute and terms.gap
    for run, of_run in zip(runs, predictions, strict=True):
        if differing := difference(predictions[0], of_run, terms.attribute):
            raise UserError(
                f"{runs[0]} and {run} have different {differing} in the {split} split; {SAME_DATA}"
            )
    thresholds, count = [run.summary.get("threshold") for run in runs], len(controls)
    comparison = compare(
        predictions[:count],
        predictions[count:],
        thresholds[:count],
        thresholds[count:],
        attribute=terms.attribute,
        gap=terms.gap,
        margin=terms.margin,
        resamples=max(run.job.evaluation.resamples for run in runs),
    )
    for name, arm in ("control", controls), ("candidate", candidates):
        comparison[name] |= {
            "name": arm[0].job.name,
            "seeds": _seeds(arm),
            "unconverged_steps": _unconverged(arm),
        }
    if split != "test":
        comparison["reason"] = f"On the {split} split, t{comparison['reason'][1:]}"
    comparison["caveats"] = _caveats(controls, candidates, split) + comparison["caveats"]
    headline = {key: comparison[key] for key in ("verdict", "reason")}
    simulated = any(run.summary.get("simulated") for run in runs)
    return headline | {"split": split, "seeds": _seeds(candidates), "simulated": simulated} | comparison


def job_differences(first: Job, second: Job) -> dict[str, tuple[Any, Any]]:
    """The settings that can change a result and differ between two jobs, other than the seed."""
    ours, theirs = settings_that_matter(first), settings_that_matter(second)
    return {
        key: (ours.get(key), theirs.get(key))
        for key in ours | theirs
        if ours.get(key) != theirs.get(key) and key.startswith(SHAPE_A_RUN) and key != "train.seed"
    }


def _open_arm(name: str, folders: Sequence[RunFolder]) -> list[_Run]:
    if not folders:
        raise UserError(f"there is no {name} run; give the folder of at least one")
    for folder in folders:
        if not folder.summary():
            raise UserError(f"{folder.path} is not a run's folder; give a folder that `fairray train` wrote")
        if not folder.finished:
            status = folder.summary().get("status")
            raise UserError(
                f"{folder.path} is not finished (status: {status}); resume it with `fairray train`"
            )
    runs = sorted((_Run(f, f.job(), f.summary()) for f in folders), key=lambda run: run.job.train.seed)
    for run, following in pairwise(runs):
        if run.job.train.seed == following.job.train.seed:
            raise UserError(
                f"{run} and {following} both have train.seed {run.job.train.seed}; "
                f"give each seed once in the {name}"
            )
        if differing := job_differences(run.job, following.job):
            raise UserError(
                f"{run} and {following} differ in {listing(differing)}; "
                f"the {name}'s runs must differ in train.seed only"
            )
    return runs


def _seeds(runs: list[_Run]) -> list[int]:
    return [run.job.train.seed for run in runs]


def _unconverged(runs: list[_Run]) -> int:
    return sum(run.summary.get("unconverged_steps") or 0 for run in runs)


def _check_seeds(controls: list[_Run], candidates: list[_Run]) -> None:
    # One trained control against several seeds would hide the luck of that control's own seed.
    single = len(controls) == 1 and (len(candidates) == 1 or controls[0].job.train.epochs == 0)
    if not single and _seeds(controls) != _seeds(candidates):
        raise UserError(
            f"the control has seeds {_seeds(controls)} and the candidate {_seeds(candidates)}; train both "
            "with the same seeds (only an untouched model, train.epochs: 0, can stand against several)"
        )


def _check_agree(runs: list[_Run], key: str, setting: Callable[[Job], Any]) -> None:
    for run in runs:
        ours, theirs = ("null" if value is None else value for value in map(setting, (runs[0].job, run.job)))
        if ours != theirs:
            raise UserError(
                f"{key} is {ours} in {runs[0]} but {theirs} in {run}; both arms must be judged by one rule, "
                f"stated beforehand: train them with the same {key}"
            )


def _read_same_rows(runs: list[_Run], split: str) -> list[Predictions]:
    frames = [read_rows(run.folder, split) for run in runs]
    for run, frame in zip(runs, frames, strict=True):
        if any(frame[name].tolist() != frames[0][name].tolist() for name in ("image", "subject")):
            raise UserError(f"{runs[0]} and {run} have different rows in the {split} split; {SAME_DATA}")
        if run.summary.get("images", {}).get(split) != runs[0].summary.get("images", {}).get(split):
            raise UserError(f"{runs[0]} and {run} have different images under the same names; {SAME_DATA}")
    return [
        Predictions.from_frame(frame, run.summary.get("classes") or [], run.summary["attributes"])
        for run, frame in zip(runs, frames, strict=True)
    ]


def _caveats(controls: list[_Run], candidates: list[_Run], split: str) -> list[str]:
    caveats = []
    if split != "test":
        caveats.append(
            "This compares the validation split, on which the epoch and the threshold were chosen. "
            "It guides the work, but only the test split can confirm it."
        )
    if any(run.summary.get("simulated") for run in controls + candidates):
        caveats.append("The data is simulated, so the result says nothing about real people.")
    for name, arm in ("control", controls), ("candidate", candidates):
        if steps := _unconverged(arm):
            caveats.append(
                f"The fairness distance did not converge in {steps:,} of the {name}'s training steps, "
                "so it may not have been trained as its job describes."
            )
    trained = [run for run in controls + candidates if run.job.train.epochs]
    # A run that names no loss is from when there was only one.
    if len({run.summary.get("contrastive", "softmax") for run in trained}) > 1:
        caveats.append(
            "Some runs were trained with the softmax loss and some with the sigmoid loss, "
            "so the penalty may not be the cause of a change."
        )
    if 1 < len(candidates) < (planned := candidates[0].job.comparison.seeds):
        caveats.append(f"The job planned {planned} seeds, and {len(candidates)} are compared.")
    control, candidate = controls[0].job, candidates[0].job
    if control.comparison.gap == "recall_gap" and control.data.text != candidate.data.text:
        caveats.append("The arms have different texts (data.text), so their recall measures different tasks.")
    return caveats
