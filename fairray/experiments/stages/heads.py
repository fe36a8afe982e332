"""Stage 4: workers fit a new last layer for each finding, on scores that nobody has memorised."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch

from fairray.evaluation.head import Probe
from fairray.experiments.stages.embedding import Embedded
from fairray.experiments.stages.preparation import Prepared
from fairray.experiments.workspace import Workspace
from fairray.training.probes import ProbeTask, fit_probes
from fairray.training.refit import FittedHead, HeadTask, Refit, fit_fair_head, fit_plain_head, joined_refit
from fairray.training.stand_ins import with_stand_ins

# Those of three seeds in five folds, for baselines that are fitted after a study.
REMEMBERED = 16


def fit_head(
    prepared: Prepared, embedded: Embedded, workspace: Workspace, strengths: Mapping[str, float]
) -> Refit | None:
    """Every fair head starts from the plain one, which is the control's, so a study's arms share that."""
    job, executor = prepared.job, workspace.executor
    if not job.refits:
        return None
    rows = prepared.dataset.rows_of("validation", *["train"] * (not job.train.epochs))

    def fit_plain() -> tuple[list[HeadTask], list[FittedHead]]:
        tasks = list(_tasks(prepared, embedded, rows, workspace))
        return tasks, executor.on_cores(fit_plain_head, tasks, job)

    terms = job.comparison, job.evaluation.threshold, job.requirements, job.data.validation
    key = (
        embedded.key,
        rows.tobytes(),
        job.train.seed,
        job.fairness.head,
        repr((*terms, job.fairness.attributes)),
    )
    tasks, heads = workspace.once("plain heads", key, fit_plain, keep=REMEMBERED)
    if job.fairness.lambda_:
        tasks = [
            replace(task, job=job, plain=plain, strength=strengths.get(task.finding))
            for task, plain in zip(tasks, heads, strict=True)
        ]
        heads = executor.on_cores(fit_fair_head, tasks, job)
    return joined_refit(job, rows, {task.finding: head for task, head in zip(tasks, heads, strict=True)})


def _tasks(
    prepared: Prepared, embedded: Embedded, rows: np.ndarray, workspace: Workspace
) -> Iterator[HeadTask]:
    job, selected, dataset = prepared.job, embedded.selected, prepared.dataset.take(rows)
    findings, images = dataset.by_finding() or {"": dataset}, selected.images_of(rows)
    prompts = dict(zip(findings, selected.classes.chunk(len(findings)), strict=True))
    if job.fairness.head == "linear":
        yield from (HeadTask(job, name, own, images, prompts[name]) for name, own in findings.items())
        return
    # The probes learn from all that no training has touched: the layers, and a frozen tower's embedding.
    layers, width = prepared.frozen_layers, images.shape[1]
    learnt = prepared.dataset.rows_of("train", "validation") if layers else rows
    skipped = width if layers and job.train.epochs else 0
    features = prepared.layer_means(learnt, layers)
    features = features if skipped else np.hstack([selected.images_of(learnt), features])
    all_rows = prepared.dataset.take(learnt)
    (probes,) = workspace.executor.on_cores(fit_probes, [ProbeTask(job, all_rows, features)], job)
    rest, embeddings = features.shape[1] + skipped - width, torch.from_numpy(images).double()
    judged = np.searchsorted(learnt, rows)
    groups = [of.probe.padded(skipped, 0) for of in probes.groups]
    for name, whole in (all_rows.by_finding() or {"": all_rows}).items():
        classes, fitted = prompts[name], [probes.findings[name], *probes.groups]
        tower = selected.notes or Probe(
            selected.logit_scale * classes, classes.new_zeros(len(classes)), torch.arange(len(classes))
        )
        stack = [tower.padded(0, rest), fitted[0].probe.padded(skipped, 0), *groups]
        by_tower = tower(embeddings).numpy()
        by_probes = torch.cat([of.probe.scores(of.held_out) for of in fitted], dim=1).numpy()
        scores = np.hstack([by_tower, by_probes[judged]])
        task = HeadTask(job, name, findings[name], scores, classes, stack, layers)
        if skipped and (filled := with_stand_ins(job, whole, by_tower, by_probes, judged)) is not None:
            task = replace(task, rows=whole, features=np.hstack([filled, by_probes]), judged=judged)
        yield task
