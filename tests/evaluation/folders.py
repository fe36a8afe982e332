"""Run folders, as training leaves them, around simulated predictions."""

import numpy as np
import pandas as pd

from fairray.config import Job, dump_job, override_job
from fairray.storage.files import write_json, write_text
from fairray.storage.folder import RunFolder
from tests.evaluation.tables import audit_at, choose_threshold


def make_job(predictions, overrides):
    data = {"manifest": "/data/manifest.csv", "attributes": list(predictions.attributes)}
    if predictions.task.classes:
        data |= {
            "label": "finding",
            "prompts": {name: f"a photo of {name}" for name in predictions.task.classes},
        }
    job = Job.model_validate(
        {"name": "study", "data": data, "train": {"epochs": 10}, "evaluation": {"resamples": 100}}
    )
    return override_job(job, overrides)


def named(codes, names):
    return pd.array([names[code] if code >= 0 else None for code in codes], dtype="str")


def make_frame(predictions, initial, split):
    rows = np.arange(len(predictions))
    columns = {
        "row": rows + (len(rows) if split == "test" else 0),
        "image": [f"private-image-{row}.png" for row in rows],
        "subject": [f"private-subject-{subject:05}" for subject in predictions.subjects],
        "split": split,
        "label": named(predictions.labels, predictions.task.classes) if predictions.task.classes else None,
        "similarity": predictions.similarity,
        "rank": predictions.rank,
    }
    for prefix, scores in ("score", predictions.scores), ("initial_score", initial.scores):
        if predictions.task.scores_each_class:
            columns |= {
                f"{prefix}_{name}": scores[:, code] for code, name in enumerate(predictions.task.classes)
            }
        elif scores is not None:
            columns[prefix] = scores
    groups = {name: named(of.codes, of.names) for name, of in predictions.attributes.items()}
    return pd.DataFrame(columns | groups)


def count_data(frame, attributes):
    def count(column):
        return {name: int(n) for name, n in frame[column].fillna("(missing)").value_counts().items()}

    return {
        "rows": len(frame),
        "subjects": frame["subject"].nunique(),
        "labels": count("label") if frame["label"].notna().any() else {},
        "attributes": {name: count(name) for name in attributes},
    }


def write_run(path, predictions, overrides=(), *, initial=None, resamples=0, **summary):
    """Validation and test hold the same predictions."""
    folder, job = RunFolder(path), make_job(predictions, dict(overrides))
    write_text(folder.job_file, dump_job(job))
    splits = ["validation", "test"] if job.evaluation.test else ["validation"]
    frames = {split: make_frame(predictions, initial or predictions, split) for split in splits}
    frame = pd.concat(frames.values(), ignore_index=True)
    frame.to_parquet(folder.predictions_file, index=False)
    threshold = job.evaluation.threshold or choose_threshold(predictions)
    figures = audit_at(predictions, threshold, resamples=resamples)
    write_json(folder.metrics_file, dict.fromkeys(splits, figures))
    epochs = min(job.train.epochs, 3)
    for epoch in range(1, epochs + 1) if epochs else [0]:
        if epoch:
            metrics = {"contrastive": 3 / epoch, "penalty": 0.1 / epoch}
            folder.append_history({"kind": "step", "step": epoch, "epoch": epoch, "metrics": metrics})
        folder.append_history({"kind": "epoch", "step": epoch, "epoch": epoch, "validation": figures})
    counts = {split: count_data(part, predictions.attributes) for split, part in frames.items()}
    defaults = {
        "status": "finished",
        "fingerprint": "0123abcd",
        "classes": predictions.task.classes,
        "attributes": {name: groups.names for name, groups in predictions.attributes.items()},
        "selected_epoch": epochs,
        "threshold": threshold,
        "steps": epochs,
        "unconverged_steps": 0,
        "seconds": 12.5,
        "warnings": [],
        "simulated": False,
        "versions": {"fairray": "0.1.0"},
        "data": count_data(frame, predictions.attributes)
        | {"splits": counts, "manifest_rows": len(frame), "skipped": {"rows": 0, "reasons": {}}},
    }
    folder.update_summary(**defaults | summary)
    return folder


def write_arm(path, cohort, method, seeds=(0,), overrides=(), labelled=True, **summary):
    return [
        write_run(
            path / f"seed-{seed}",
            cohort.train(method, labelled),
            {"train.seed": seed, **dict(overrides)},
            **summary,
        )
        for seed in seeds
    ]
