"""Stage 4: workers fit a new last layer for each finding, on rows that the towers have not memorised."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from fairray.experiments.stages.embedding import Embedded
from fairray.experiments.stages.preparation import Prepared
from fairray.experiments.workspace import Workspace
from fairray.training.refit import HeadTask, Refit, fit_fair_head, fit_plain_head, joined_refit

REMEMBERED = 32


def fit_head(
    prepared: Prepared, embedded: Embedded, workspace: Workspace, strengths: Mapping[str, float]
) -> Refit | None:
    """Every fair head starts from the plain one, which is the control's, so a study's arms share that."""
    job, executor = prepared.job, workspace.executor
    if not job.refits:
        return None
    rows = prepared.dataset.rows_of("validation", *["train"] * (not job.train.epochs))
    dataset, images = prepared.dataset.take(rows), embedded.selected.images_of(rows)
    findings = dataset.by_finding() or {"": dataset}
    prompts = embedded.selected.classes.chunk(len(findings))
    tasks = [
        HeadTask(job, name, labelled, images, classes)
        for (name, labelled), classes in zip(findings.items(), prompts, strict=True)
    ]
    terms = job.comparison.model_dump_json(), repr(job.evaluation.threshold), repr(job.requirements)
    key = embedded.key, rows.tobytes(), job.train.seed, terms
    fit_plain = partial(executor.on_cores, fit_plain_head, tasks, job)
    heads = workspace.once("plain heads", key, fit_plain, keep=REMEMBERED)
    if job.fairness.lambda_:
        tasks = [
            replace(task, plain=plain, strength=strengths.get(task.finding))
            for task, plain in zip(tasks, heads, strict=True)
        ]
        heads = executor.on_cores(fit_fair_head, tasks, job)
    return joined_refit(job, rows, dict(zip(findings, heads, strict=True)))
