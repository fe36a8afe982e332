"""Compares finished runs, once it is sure that they can be compared."""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from fairray.config import Job, dump_job, job_differences
from fairray.errors import UserError
from fairray.evaluation.comparison import compare, difference
from fairray.evaluation.predictions import Predictions, predictions_of, read_rows
from fairray.evaluation.wording import listing
from fairray.results import Comparison, RunSummary
from fairray.storage.files import write_json, write_text
from fairray.storage.folder import RunFolder
from fairray.storage.working_copy import output_folder
from fairray.tracking.mirror import mirrored

SAME_DATA = "train both with the same data section, data.split_seed included"


@dataclass(frozen=True)
class _Run:
    folder: RunFolder
    job: Job
    summary: RunSummary

    def __str__(self) -> str:
        return str(self.folder.path)


def compare_runs(
    control: Sequence[RunFolder], candidate: Sequence[RunFolder], split: str = "test"
) -> Comparison:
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
    comparison = compare(
        predictions[: len(controls)],
        predictions[len(controls) :],
        attribute=terms.attribute,
        gap=terms.gap,
        margin=terms.margin,
        resamples=max(run.job.evaluation.resamples for run in runs),
    )
    for metrics, arm in (comparison.control, controls), (comparison.candidate, candidates):
        metrics.name, metrics.seeds, metrics.unconverged_steps = (
            arm[0].job.name,
            _seeds(arm),
            _unconverged(arm),
        )
    if split != "test":
        comparison.reason = f"On the {split} split, t{comparison.reason[1:]}"
    comparison.caveats = _caveats(controls, candidates, split) + comparison.caveats
    headline = {"verdict": comparison.verdict, "reason": comparison.reason, "split": split}
    simulated = any(run.summary.simulated for run in runs)
    return Comparison(headline | {"seeds": _seeds(candidates), "simulated": simulated} | comparison)


def write_comparison(
    comparison: Comparison,
    control: Sequence[RunFolder],
    candidate: Sequence[RunFolder],
    folder: RunFolder,
    page: Path,
) -> None:
    from fairray.report.pages import write_comparison_report

    write_json(folder.comparison_file, comparison)
    write_comparison_report(comparison, control, candidate, page)


def record_comparison(
    control: list[RunFolder], candidate: list[RunFolder], split: str, out: str | Path | None
) -> Comparison:
    """In a folder of its own, and in MLflow."""
    comparison = compare_runs(control, candidate, split)
    ids = [run.summary().id for run in control + candidate]
    identity = hashlib.sha256(f"{split} {ids}".encode()).hexdigest()[:32]
    job, described = candidate[0].job(), candidate[0].summary()
    with output_folder(out, f"comparison-{identity[:8]}") as folder:
        if folder.summary().id != identity and not folder.is_empty():
            raise UserError(f"{folder} holds something else; choose another folder with --out")
        folder.update_summary(
            **{key: described[key] for key in ("fingerprint", "data", "versions", "simulated")},
            id=identity,
            kind="comparison",
            status="running",
            started=folder.summary().get("started", time.time()),
            name=f"{job.name} against {control[0].job().name}",
        )
        write_text(folder.job_file, dump_job(job))
        with mirrored(folder, job.tracking):
            write_comparison(comparison, control, candidate, folder, folder.report_file)
            folder.update_summary(
                status="finished", verdict=comparison.verdict, description=comparison.reason
            )
    return Comparison(comparison, report=folder.location_of(folder.report_file))


def _open_arm(name: str, folders: Sequence[RunFolder]) -> list[_Run]:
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
    return sum(run.summary.unconverged_steps or 0 for run in runs)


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
        if (run.summary.images or {}).get(split) != (runs[0].summary.images or {}).get(split):
            raise UserError(f"{runs[0]} and {run} have different images under the same names; {SAME_DATA}")
    return [predictions_of(frame, run.summary) for run, frame in zip(runs, frames, strict=True)]


def _caveats(controls: list[_Run], candidates: list[_Run], split: str) -> list[str]:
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
