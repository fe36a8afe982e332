"""Stage 5: score the held-out rows, audit them, and write both into the run's folder."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from fairray.config import Job
from fairray.config.data import CASE_MIX
from fairray.data.dataset import Dataset
from fairray.evaluation.auditing import audit_of_run
from fairray.evaluation.drift import Observed, reference_of
from fairray.evaluation.failure import run_failure
from fairray.evaluation.familiarity import Familiarity
from fairray.evaluation.head import Head
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.probe import linear_probe
from fairray.evaluation.rules import DecisionRule
from fairray.evaluation.tasks import task_of
from fairray.evaluation.wording import listing
from fairray.experiments.idle_penalty import idle_penalty_warnings
from fairray.experiments.stages.embedding import Embedded
from fairray.experiments.stages.familiarity import Familiar
from fairray.experiments.stages.preparation import Prepared
from fairray.experiments.stages.training import Trained
from fairray.experiments.workspace import Run, Workspace
from fairray.results import Audit, Reference
from fairray.storage.files import atomically, write_json
from fairray.training.embedded import EmbeddedRows, decided
from fairray.training.refit import Refit

BySplit = dict[str, Predictions]


@dataclass(frozen=True)
class Scores:
    """What the model gives, with its `head` if it has one, on the `rows` of its first held-out split.

    `familiarity` and `reference` describe the images that it was fitted on.
    """

    served: Predictions
    rows: np.ndarray
    head: Head | None
    familiarity: Familiarity | None
    reference: Reference | None


def score(
    run: Run,
    prepared: Prepared,
    trained: Trained,
    embedded: Embedded,
    refit: Refit | None,
    familiar: Familiar | None,
    workspace: Workspace,
) -> Scores:
    job, folder, dataset, task = run.job, run.folder, prepared.dataset, task_of(run.job)
    rows = {split: found for split in ("validation", "test") if len(found := dataset.rows_of(split))}
    head = refit.head if refit else prepared.head

    def by_prompts(embeddings: EmbeddedRows) -> BySplit:
        return {split: embeddings.zero_shot(task, dataset, rows[split]) for split in rows}

    def by_head(splits: BySplit, head: Head | None) -> BySplit:
        return {
            split: _rescored(splits[split], head, read_by(head, prepared, embedded, rows[split]))
            for split in rows
        }

    zero_shot = by_prompts(embedded.selected)
    if refit:
        served = {split: of.decided_by(refit.rule) for split, of in by_head(zero_shot, head).items()}
        # The head has seen validation, so that is judged by the heads that were fitted without each row.
        cross_fitted = refit.held_out[np.isin(refit.rows, rows["validation"])]
        judged = served | {"validation": replace(served["validation"], scores=cross_fitted)}
    else:
        judged = served = decided(job, by_head(zero_shot, head))
    if familiar:
        flags = {split: familiar.flags(embedded.selected, rows[split]) for split in rows}
        judged = {split: replace(of, unfamiliar=flags[split]) for split, of in judged.items()}
    initial = by_prompts(embedded.initial) if trained.folder else zero_shot if refit else served
    probe = _probed(job, dataset, embedded.selected, zero_shot) if job.evaluation.probe else {}

    columns = {"score": judged, "initial_score": initial, "probe_score": probe}
    frames = [_frame(dataset.take(rows[split]), split, columns) for split in rows]
    with atomically(folder.predictions_file, private=True) as scratch:
        pd.concat(frames).sort_values("row").to_parquet(scratch, index=False, write_page_checksum=True)
    # Intervals are for the reader of the report, which comes with the export.
    resamples = job.evaluation.resamples if run.last_stage == "export" else 0
    metrics = workspace.executor.off_the_head(job, partial(_audits, job, judged, probe, resamples))
    write_json(folder.metrics_file, metrics)

    first, summary, progress = next(iter(rows)), folder.summary(), trained.progress
    failure = [cause] if summary.origin and (cause := run_failure(folder)) else []
    folder.update_summary(
        selected_epoch=progress.best_epoch,
        **judged[first].rule.stored(),
        **(refit.stored() if refit else {}),
        steps=progress.step,
        unconverged_steps=progress.unconverged_steps,
        warnings=[*failure, *summary.warnings, *_warnings(run, trained, judged, metrics, refit)],
    )
    reference = None
    if familiar and len(familiar.rows) and run.last_stage == "export":
        reference = _reference(prepared, embedded, head, refit, familiar, judged[first].rule)
    return Scores(served[first], rows[first], head, familiar.familiarity if familiar else None, reference)


def _audits(job: Job, judged: BySplit, probe: BySplit, resamples: int) -> dict[str, Audit]:
    return {split: audit_of_run(job, rows, probe.get(split), resamples) for split, rows in judged.items()}


def read_by(head: Head | None, prepared: Prepared, embedded: Embedded, rows: np.ndarray) -> torch.Tensor:
    """Each row's embedding, followed by the layers that the head reads."""
    layers = prepared.layer_means(rows, head.layers if head else ())
    return torch.from_numpy(np.hstack([embedded.selected.images_of(rows), layers])).double()


def _reference(
    prepared: Prepared,
    embedded: Embedded,
    head: Head | None,
    refit: Refit | None,
    familiar: Familiar,
    rule: DecisionRule,
) -> Reference:
    task, rows, dataset = task_of(prepared.job), familiar.rows, prepared.dataset
    read = read_by(head, prepared, embedded, rows)
    # Scores that were cross-fitted by site are those of new sites, and not of new patients at these.
    held_out = not (prepared.job.learns and prepared.job.data.validation == "sites")
    if refit and held_out:
        scores = refit.held_out[np.searchsorted(refit.rows, rows)]
    else:
        scores = np.asarray(_rescored(embedded.selected.zero_shot(task, dataset, rows), head, read).scores)
    observed = Observed(
        familiar.familiarity.coordinates(read).numpy(),
        familiar.held_out,
        scores.reshape(len(rows), -1),
        task.selected(np.asarray(rule.decide(scores))),
        task.target_names,
        familiar.groups,
        dataset.subjects[rows],
    )
    return reference_of(observed, held_out=held_out)


def _rescored(zero_shot: Predictions, head: Head | None, read: torch.Tensor) -> Predictions:
    if head is None:
        return zero_shot
    task, groups = zero_shot.task, head.shifted_groups(zero_shot.attributes)
    logits = head.logits(read, groups)
    return replace(zero_shot, scores=task.from_probabilities(task.probabilities(logits)))


def _probed(job: Job, dataset: Dataset, embedded: EmbeddedRows, zero_shot: BySplit) -> BySplit:
    """A linear probe for each finding, in place of the prompts."""
    train, validation, probes = dataset.rows_of("train"), dataset.rows_of("validation"), []
    for labels in filter(None, dataset.findings.values() or [dataset.labels]):
        seen = embedded.images_of(train), labels.codes[train]
        held_out = embedded.images_of(validation), labels.codes[validation]
        probes.append(linear_probe(*seen, *held_out, len(labels.names)))

    def probed(split: str, rows: Predictions) -> Predictions:
        images = embedded.images_of(dataset.rows_of(split))
        scores = rows.task.from_probabilities(np.hstack([probe(images) for probe in probes]))
        return replace(rows, scores=scores, similarity=None, rank=None)

    return decided(job, {split: probed(split, rows) for split, rows in zero_shot.items()})


def _frame(rows: Dataset, split: str, scores: dict[str, BySplit]) -> pd.DataFrame:
    judged = scores["score"][split]
    columns: dict[str, Any] = {
        "row": rows.positions,
        "image": rows.images,
        "subject": rows.subjects,
        "split": rows.splits.values(),
    }
    labels = judged.task.label_columns(judged.labels, len(rows))
    columns |= {name: pd.array(groups.values(), dtype="str") for name, groups in labels.items()}
    for prefix, splits in scores.items():
        columns |= judged.task.to_columns(splits[split].scores, prefix) if splits else {}
    if judged.decisions is not None:
        columns["decision"] = pd.array(judged.task.decision_names(judged.decisions), dtype="str")
    if judged.unfamiliar is not None:
        columns["unfamiliar"] = judged.unfamiliar
    columns |= {"similarity": judged.similarity, "rank": judged.rank}
    # An attribute that is called `decision` or `unfamiliar` keeps its column.
    grouped = rows.attributes | ({CASE_MIX: rows.case_mix} if rows.case_mix else {})
    columns |= {name: pd.array(groups.values(), dtype="str") for name, groups in grouped.items()}
    return pd.DataFrame(columns).astype({"rank": int})


def _warnings(
    run: Run, trained: Trained, judged: BySplit, metrics: dict[str, Audit], refit: Refit | None
) -> Iterator[str]:
    """Of whatever could otherwise pass for fairness."""
    first, progress = next(iter(judged.values())), trained.progress
    if any(split.collapsed for split in metrics.values()):
        yield "The model has collapsed: it does not tell rows apart, so a small gap means nothing."
    if progress.unconverged_steps:
        yield (
            f"The distance did not converge in {progress.unconverged_steps:,} steps; raise fairness.epsilon, "
            "or on a GPU set fairness.solver: host."
        )
    if collapsed := [
        name for name in first.task.findings if any(rows.findings[name].collapse for rows in judged.values())
    ]:
        yield f"The model does not tell rows apart for {listing(collapsed)}."
    for finding, summary in refit.summaries.items() if refit else ():
        if objection := summary.kept.objection:
            place = f" for {finding}" * bool(finding)
            chooser = "study's folds chose" if run.strengths else "job fixes"
            yield f"At the strength that the {chooser}, on held-out rows{place}, {objection}."
    if progress.step:
        yield from idle_penalty_warnings(run.job, run.folder.history(), progress.best_epoch, first)
