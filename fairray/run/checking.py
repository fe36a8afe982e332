"""What must hold of the data before a job starts, and what is worth a warning."""

from typing import Any

import numpy as np

from fairray.config import Job
from fairray.data.dataset import Dataset
from fairray.data.groups import MISSING, Groups
from fairray.data.manifest import load_dataset
from fairray.errors import UserError
from fairray.model.usage import seen_images

FEW_CASES = 20


def check(job: Job) -> dict[str, Any]:
    """Validate a job's data without loading its model. Returns the counts and any warnings."""
    dataset = load_dataset(job)
    warnings = check_dataset(job, dataset)
    return {**dataset.counts(), "distinct_texts": len(set(dataset.texts)), "warnings": warnings}


def check_dataset(job: Job, dataset: Dataset) -> list[str]:
    """Raise what would spoil the run, and return the warnings."""
    trains = job.train.epochs > 0
    needed = {
        "train": trains or job.evaluation.probe,
        "validation": trains or job.evaluation.probe or not job.evaluation.test or _chooses_threshold(job),
        "test": job.evaluation.test,
    }
    for split in (split for split, is_needed in needed.items() if is_needed):
        if not len(rows := dataset.rows_of(split)):
            fix = "set evaluation.test: false" if split == "test" else "add some"
            raise UserError(f"{job.data.manifest}: the {split} split has no rows; {fix}")
        if dataset.labels and split != "test":
            _require_classes(job, dataset.labels.take(rows), split)
    if trains and len(set(dataset.texts[dataset.rows_of("train")])) < 2:
        raise UserError(f"{job.data.manifest}: every training text is the same; check data.text")
    if job.evaluation.test and (
        seen := np.isin(dataset.digests[dataset.rows_of("test")], seen_images(job.model)).sum()
    ):
        raise UserError(
            f"{job.model.name} was trained or selected on {seen:,} of this job's test images, which would "
            "flatter it; use the split that it was trained with, or other data"
        )
    return [
        *dataset.warnings,
        *(each for name in dataset.attributes for each in _group_warnings(dataset, name)),
    ]


def _chooses_threshold(job: Job) -> bool:
    return len(job.data.classes) == 2 and job.evaluation.threshold is None


def _require_classes(job: Job, labels: Groups, split: str) -> None:
    present = [name for name, count in labels.counts().items() if count and name != MISSING]
    if len(present) < 2:
        raise UserError(
            f"{job.data.manifest}: the {split} split has only the classes {present}; it needs two"
        )


def _group_warnings(dataset: Dataset, attribute: str) -> list[str]:
    groups, warnings = dataset.attributes[attribute], []
    if missing := groups.counts().get(MISSING):
        warnings.append(f"{missing:,} rows have no {attribute}; they count overall and in no group.")
    if len(np.unique(groups.codes[groups.codes >= 0])) < 2:
        warnings.append(f"{attribute} has fewer than two groups, so there is no gap to measure.")
    rows = dataset.rows_of("validation")
    labels = dataset.labels or Groups(np.zeros(len(dataset), dtype=int), [""])
    fewest = [
        min(labels.take(rows[groups.codes[rows] == code]).counts()[name] for name in labels.names)
        for code in range(len(groups.names))
    ]
    if len(rows) and (
        small := [name for name, count in zip(groups.names, fewest, strict=True) if count < FEW_CASES]
    ):
        unit = "validation rows of some class" if dataset.labels else "validation rows"
        warnings.append(
            f"Groups of {attribute} with under {FEW_CASES} {unit} give noisy figures: {', '.join(small)}."
        )
    return warnings
