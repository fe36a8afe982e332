"""Control against candidate: training both on several seeds, and comparing finished runs."""

import hashlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fairray.config import Job, dump_job, override_job
from fairray.errors import UserError
from fairray.evaluation import compare_runs
from fairray.files import write_json, write_text
from fairray.folder import SUMMARY_NAME, RunFolder
from fairray.run.assembly import Runner
from fairray.run.checking import check_dataset
from fairray.run.lifecycle import claimed, is_done
from fairray.storage.working_copy import for_reading, output_folder
from fairray.tracking.background import mirrored

Runs = str | Path | Sequence[str | Path]


def run_study(runner: Runner, candidate: Job, control: Job, folder: RunFolder) -> dict[str, Any]:
    """Train and compare into `folder`, or go on from where an earlier command stopped."""
    control = override_job(
        control,
        {"comparison": candidate.comparison.model_dump(), "evaluation.test": candidate.evaluation.test},
    )
    _check_comparable(runner, candidate, control, folder)
    dataset = runner.dataset(candidate, folder)
    is_done(folder, candidate, dataset, "study")
    # Before the claim, or a refusal would mark a finished study as failed.
    for seed, run in enumerate(arms_of(candidate, control, folder)[0], start=candidate.train.seed):
        is_done(run, override_job(control, {"train.seed": seed}), runner.dataset(control, folder), "run")
    with claimed(folder, candidate, dataset, "study"):
        comparison = train_and_compare(runner, candidate, control, folder)
        write_comparison(comparison, *arms_of(candidate, control, folder), folder)
        folder.update_summary(
            status="finished", verdict=comparison["verdict"], description=comparison["reason"]
        )
    return comparison | places(folder, folder.report_file, candidate)


def places(folder: RunFolder, report: Path, candidate: Job) -> dict[str, str]:
    """The model is that of the first seed: to pick the best one would be to choose on the test split."""
    model = arms_of(candidate, candidate, folder)[1][0].model_folder
    return {"report": folder.location_of(report), "model": folder.location_of(model)}


def train_and_compare(runner: Runner, candidate: Job, control: Job, folder: RunFolder) -> dict[str, Any]:
    arms = arms_of(candidate, control, folder)
    for role, job, runs in zip(("control", "candidate"), (control, candidate), arms, strict=True):
        for seed, run in enumerate(runs, start=candidate.train.seed):
            runner.listener.say(f"The {role}, seed {seed}")
            seeded = override_job(job, {"train.seed": seed})
            runner.train(seeded, run, tracked=False, role=role, name=f"{job.name} {role}, seed {seed}")
    return compare_runs(*arms, split="test" if candidate.evaluation.test else "validation")


def arms_of(candidate: Job, control: Job, folder: RunFolder) -> tuple[list[RunFolder], list[RunFolder]]:
    """The control's runs and the candidate's."""
    seeds = range(candidate.train.seed, candidate.train.seed + candidate.comparison.seeds)
    # An untouched model is the same on every seed, unless some of its weights are drawn at random.
    fixed = control.train.epochs == 0 and control.model.name and control.model.pretrained != "random"
    return (
        [folder.child(f"control/seed-{seed}") for seed in (seeds[:1] if fixed else seeds)],
        [folder.child(f"candidate/seed-{seed}") for seed in seeds],
    )


def write_comparison(
    comparison: dict[str, Any], control: list[RunFolder], candidate: list[RunFolder], folder: RunFolder
) -> None:
    from fairray.report import write_comparison_report

    write_json(folder.comparison_file, comparison)
    write_comparison_report(comparison, control, candidate, folder.report_file)


def compare(
    control: Runs, candidate: Runs, *, split: str = "test", out: str | Path | None = None
) -> dict[str, Any]:
    """Compare finished runs. Each side is a run's folder, several, or a folder that holds one for each seed.

    The comparison and its report go to `out`, by default a folder beside other runs, and to MLflow.
    """
    controls, candidates = _runs_in(control), _runs_in(candidate)
    comparison = compare_runs(controls, candidates, split)
    ids = [run.summary()["id"] for run in controls + candidates]
    identity = hashlib.sha256(f"{split} {ids}".encode()).hexdigest()[:32]
    with output_folder(out, f"comparison-{identity[:8]}") as folder:
        if folder.summary().get("id") != identity and not folder.is_empty():
            raise UserError(f"{folder} holds something else; choose another folder with --out")
        _record(comparison, identity, controls, candidates, folder)
    return comparison | {"report": folder.location_of(folder.report_file)}


def _record(
    comparison: dict[str, Any],
    identity: str,
    controls: list[RunFolder],
    candidates: list[RunFolder],
    folder: RunFolder,
) -> None:
    job, described = candidates[0].job(), candidates[0].summary()
    folder.update_summary(
        **{key: described[key] for key in ("fingerprint", "data", "versions", "simulated")},
        id=identity,
        kind="comparison",
        status="running",
        started=folder.summary().get("started", time.time()),
        name=f"{job.name} against {controls[0].job().name}",
    )
    write_text(folder.job_file, dump_job(job))
    with mirrored(folder, job.tracking):
        write_comparison(comparison, controls, candidates, folder)
        folder.update_summary(
            status="finished", verdict=comparison["verdict"], description=comparison["reason"]
        )


def _runs_in(given: Runs) -> list[RunFolder]:
    runs = []
    for location in [given] if isinstance(given, str | Path) else given:
        run = for_reading(location)
        if (kind := run.summary().get("kind", "run")) != "run":
            raise UserError(f"{run} holds a {kind}; give its control or candidate folder, or one run")
        inside = [] if run.summary() else sorted(run.path.glob(f"*/{SUMMARY_NAME}"))
        runs += [run.child(file.parent.name) for file in inside] or [run]
    return runs


def _check_comparable(runner: Runner, candidate: Job, control: Job, folder: RunFolder) -> None:
    """Find out before training what the comparison would refuse after it."""
    if control.evaluation.threshold != candidate.evaluation.threshold:
        raise UserError("the control and the candidate need the same evaluation.threshold")
    judged = []
    for job in (control, candidate):
        runner.launcher.check(job)
        dataset = runner.dataset(job, folder)
        check_dataset(job, dataset)
        columns = (dataset.splits, dataset.labels, dataset.attributes[str(job.comparison.attribute)])
        rows = (dataset.images.tolist(), dataset.digests.tolist(), dataset.subjects.tolist())
        judged.append([job.data.classes, *rows, *(column.values() for column in columns if column)])
    if judged[0] != judged[1]:
        raise UserError(
            "the control and the candidate need the same rows, images, splits, classes and groups"
        )
