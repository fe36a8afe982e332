"""Turns a run's scores into predictions.parquet and metrics.json."""

from dataclasses import replace
from typing import Any

import pandas as pd

from fairray.config import Job
from fairray.data.dataset import Dataset
from fairray.evaluation import Predictions, audit, linear_probe
from fairray.files import atomically, write_json
from fairray.folder import RunFolder
from fairray.run.scoring import threshold_for
from fairray.run.worker import Outcome


def write_results(
    job: Job, folder: RunFolder, dataset: Dataset, outcome: Outcome, resamples: int
) -> dict[str, Any]:
    """Returns the metrics."""
    selected = {split: outcome.selected[split].predictions for split in outcome.initial}
    metrics = _audits(job, selected, resamples)
    scores = {"score": selected, "initial_score": outcome.initial}
    if job.evaluation.probe:
        scores["probe_score"] = _probe(job, outcome)
        for split, figures in _audits(job, scores["probe_score"], resamples).items():
            metrics[split]["probe"] = figures
    frames = [
        _frame(
            dataset.take(dataset.rows_of(split)),
            {prefix: by_split[split] for prefix, by_split in scores.items()},
        )
        for split in selected
    ]
    with atomically(folder.predictions_file) as scratch:
        pd.concat(frames).sort_values("row").to_parquet(scratch, index=False)
    write_json(folder.metrics_file, metrics)
    return metrics


def _audits(job: Job, splits: dict[str, Predictions], resamples: int) -> dict[str, Any]:
    threshold = threshold_for(job, splits.get("validation"))
    return {
        split: audit(predictions, threshold, resamples=resamples) for split, predictions in splits.items()
    }


def _probe(job: Job, outcome: Outcome) -> dict[str, Predictions]:
    train, validation = outcome.selected["train"], outcome.selected["validation"]
    assert train.predictions.labels is not None and validation.predictions.labels is not None
    probe = linear_probe(
        train.image_embeddings,
        train.predictions.labels,
        validation.image_embeddings,
        validation.predictions.labels,
        len(job.data.classes),
    )
    return {
        split: replace(scored.predictions, scores=probe(scored.image_embeddings), similarity=None, rank=None)
        for split, scored in outcome.selected.items()
        if split != "train"
    }


def _frame(rows: Dataset, scores: dict[str, Predictions]) -> pd.DataFrame:
    columns: dict[str, Any] = {
        "row": rows.positions,
        "image": rows.images,
        "subject": rows.subjects,
        "split": rows.splits.values(),
        "label": pd.array(rows.labels.values() if rows.labels else [None] * len(rows), dtype="str"),
    }
    for prefix, predictions in scores.items():
        if predictions.scores is not None and predictions.multiclass:
            columns |= {
                f"{prefix}_{name}": predictions.scores[:, code]
                for code, name in enumerate(predictions.classes)
            }
        elif predictions.scores is not None:
            columns[prefix] = predictions.scores
    columns |= {"similarity": scores["score"].similarity, "rank": scores["score"].rank}
    columns |= {name: pd.array(groups.values(), dtype="str") for name, groups in rows.attributes.items()}
    return pd.DataFrame(columns).astype({"rank": int})
