"""Sets new images against those that a model was fitted on, and records it in a folder and in MLflow."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fairray.config import Job, JobSource, Overrides, dump_job
from fairray.config.towers import Model
from fairray.data.checks import BLANK_CONTRAST
from fairray.data.dataset import Dataset
from fairray.data.images.survey import survey_images
from fairray.data.row_cache import no_progress
from fairray.errors import UserError
from fairray.evaluation.drift import FEWEST_SUBJECTS, Observed, shifts_from
from fairray.evaluation.monitoring import (
    audit_with_requirements,
    notes_on,
    reasons_in_audit,
    reasons_in_shifts,
)
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.small_groups import REASON, shown_groups, without_intersections
from fairray.evaluation.tasks import task_of
from fairray.experiments import stages
from fairray.experiments.lifecycle import claimed, is_done
from fairray.experiments.new_images import UNREADABLE, NewImages, read_new
from fairray.experiments.stages.scoring import read_by
from fairray.experiments.stages.training import Trained
from fairray.experiments.workspace import Workspace
from fairray.model.usage import is_stored, model_settings, read_usage, weights_fingerprint
from fairray.report.pages import write_monitoring_report
from fairray.results import Metrics, Monitoring, Origin, Reference
from fairray.serving.classifier import Classifier
from fairray.storage.files import write_json
from fairray.storage.folder import RunFolder
from fairray.storage.working_copy import for_reading, output_folder

SUPPRESSED = "To protect patients, small groups are not shown here. The folder's own page has all rows."


def monitor_model(
    model: str, given: JobSource, overrides: Overrides, out: str | Path | None, workspace: Workspace
) -> Monitoring:
    settings = Model.model_validate(model_settings(model))
    if not (usage := read_usage(settings)).get("reference"):
        raise UserError(
            f"{model} has no statistics of the images that it was fitted on, so there is nothing to set new "
            "ones against; train it again with this release, with a label and 20 subjects or more"
        )
    run = for_reading(model).handed_over() if is_stored(model) else None
    study = run.job() if run and run.job_file.exists() else None
    new = read_new(given, settings, study, overrides, workspace.listener)
    job, dataset = new.job, new.dataset
    _check(new, usage["classes"], usage.get("head", {}).get("attribute"))
    workspace.warn(list(dataset.warnings))
    identity = f"{dump_job(job)} {dataset.fingerprint()} {weights_fingerprint(settings)} {usage['reference']}"
    with output_folder(out, f"{job.name}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}") as folder:
        is_done(folder, job, dataset, "monitoring")
        with claimed(folder, job, dataset, "monitoring"):
            observed = observe(Classifier(settings), job, dataset, workspace)
            found = judge(usage, new, observed)
            _write_public_copy(folder, usage, new, observed, found)
            _write(folder, found, job)
            folder.update_summary(status="finished", description=_in_words(found))
        return found.replace(report=folder.location_of(folder.report_file))


def _check(new: NewImages, classes: list[str], needed: str | None) -> None:
    data, dataset = new.job.data, new.dataset
    if data.classes not in ([], classes):
        raise UserError(f"the model tells {classes} apart, and the job {data.classes}; give it the model's")
    if needed and needed not in dataset.attributes:
        raise UserError(f"this model has thresholds by {needed}; give a table with each image's {needed}")
    if (subjects := len(set(dataset.subjects))) < (
        fewest := max(FEWEST_SUBJECTS, new.job.tracking.smallest_group)
    ):
        skipped = "".join(f" ({count:,} skipped for a {why})" for why, count in _skipped(dataset).items())
        raise UserError(
            f"{data.manifest} has {subjects} new subjects{skipped}, too few to tell a shift from chance; "
            f"gather {fewest} at least"
        )


def _skipped(dataset: Dataset) -> dict[str, int]:
    return dataset.reading["skipped"]["reasons"]


def observe(model: Classifier, job: Job, dataset: Dataset, workspace: Workspace) -> Observed:
    """Through the cache, so that an image is encoded once for all the models that share its tower."""
    assert model.familiarity
    prepared = stages.prepare(job, dataset, workspace, head=model.head)
    is_blank = survey_images(dataset.store, dataset.images, no_progress).contrasts <= BLANK_CONTRAST
    read = read_by(
        model.head, prepared, stages.embed(prepared, Trained(), workspace), np.arange(len(dataset))
    )
    scores, decisions = model.decide(read, model.head.shifted_groups(dataset.attributes))
    return Observed(
        model.familiarity.coordinates(read).numpy(),
        model.familiarity.flags(read).numpy() | is_blank,
        scores.reshape(len(dataset), -1),
        model.task.selected(decisions),
        model.task.target_names,
        without_intersections(dataset.attributes),
        dataset.subjects if job.data.subject else None,
    )


def judge(usage: Mapping[str, Any], new: NewImages, observed: Observed) -> Monitoring:
    """`usage` is the model's fairray.json."""
    job, dataset = new.job, new.dataset
    reference, origin = Reference(**usage["reference"]), Origin(**usage["origin"])
    shifts, skipped, audit = shifts_from(reference, observed), _skipped(dataset), None
    reasons, task = [*reasons_in_shifts(shifts)], task_of(job)
    at_home = origin.metrics if usage.get("judged", []) == [*task.judged] else Metrics()
    if dataset.label_codes is not None and (dataset.label_codes >= 0).any():
        rows = Predictions(
            task=task,
            rule=task.read_rule(usage),
            labels=dataset.label_codes,
            scores=task.from_columns(list(observed.scores.T)),
            attributes=dataset.attributes,
            subjects=dataset.subjects,
        )
        audit = audit_with_requirements(job, rows)
        reasons += reasons_in_audit(audit, at_home, job.comparison.margin)
    if unreadable := skipped.get(UNREADABLE):
        reasons.append(f"Images that could not be read: {unreadable:,}. `fairray predict` names them.")
    return Monitoring(
        name=job.name,
        alarm=bool(reasons),
        reasons=reasons,
        notes=[*new.notes, *notes_on(shifts, reference, audit, at_home), *_ungrouped(observed)],
        count=len(dataset),
        skipped=skipped,
        shifts=shifts,
        audit=audit,
        study=at_home,
    )


def _ungrouped(observed: Observed) -> Iterator[str]:
    for name, groups in observed.attributes.items():
        if count := int((groups.codes < 0).sum()):
            yield f"Rows with no {name} count overall and in no group: {count:,}."


def _write_public_copy(
    folder: RunFolder, usage: Mapping[str, Any], new: NewImages, observed: Observed, whole: Monitoring
) -> None:
    summary, copy = folder.summary(), folder.public_copy
    if not summary.small_groups:
        return
    rows, groups = shown_groups(new.dataset, summary.small_groups, new.job.tracking.smallest_group)
    if not len(rows):
        return
    dataset = new.dataset.without(~np.isin(np.arange(len(new.dataset)), rows), REASON)
    shown = judge(
        usage,
        replace(new, dataset=replace(dataset, attributes=groups)),
        replace(observed.take(rows), attributes=groups),
    )
    reasons = shown.reasons or ["There is an alarm among all rows."] * whole.alarm
    shown = shown.replace(alarm=whole.alarm, reasons=reasons * whole.alarm, notes=[*shown.notes, SUPPRESSED])
    _write(copy, shown, new.job)
    told = {"status": "finished", "description": _in_words(shown), "data": {"rows": shown.count}}
    write_json(copy.summary_file, summary.replace(**told, small_groups={}, attributes={}))


def _write(folder: RunFolder, found: Monitoring, job: Job) -> None:
    write_json(folder.monitoring_file, found)
    write_monitoring_report(found, job, folder.report_file)


def _in_words(found: Monitoring) -> str:
    return "\n\n".join(["Alarm." if found.alarm else "No alarm.", *found.reasons, *found.notes])
