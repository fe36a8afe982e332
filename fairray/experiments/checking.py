"""What must hold of the data before a job starts, and what is worth a warning."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from fairray.config import Job
from fairray.data.checks import detectable_gap, subjects_by_cell
from fairray.data.dataset import Dataset
from fairray.data.groups import MISSING_NAME
from fairray.data.problems import all_problems
from fairray.data.sampler import batch_problems, strata_of
from fairray.evaluation.tasks import task_of
from fairray.model.usage import read_usage, seen_images

FEW_CASES = 20
# A word is at least one token, and CLIP's 77 include two marks.
CLIP_WORDS = 75


def describe_dataset(job: Job, dataset: Dataset) -> dict[str, Any]:
    """What `check` returns."""
    warnings, test = check_dataset(job, dataset), dataset.take(dataset.rows_of("test"))
    return {
        **dataset.counts(),
        **_text_counts(dataset),
        "detectable_gaps": {name: detectable_gap(test, name) for name in dataset.attributes},
        "warnings": warnings,
    }


def check_dataset(job: Job, dataset: Dataset) -> list[str]:
    """Raise all that would spoil the run, and return the warnings."""
    with all_problems() as problems:
        for problem in _problems(job, dataset):
            problems.add(problem)
    return [*dataset.warnings, *_decoding_warnings(job), *_group_warnings(dataset)]


def _problems(job: Job, dataset: Dataset) -> Iterator[str]:
    trains, manifest = job.train.epochs > 0, job.data.manifest
    fits_rule = task_of(job.data).has_threshold and job.evaluation.threshold is None
    needed = {
        "train": trains or job.evaluation.probe,
        "validation": trains or job.evaluation.probe or not job.evaluation.test or fits_rule,
        "test": job.evaluation.test,
    }
    for split in (split for split, is_needed in needed.items() if is_needed):
        if not len(rows := dataset.rows_of(split)):
            fix = "set evaluation.test: false" if split == "test" else "add some"
            yield f"{manifest}: the {split} split has no rows; {fix}"
        elif dataset.labels and split != "test":
            counts = dataset.labels.take(rows).counts()
            if len(present := [name for name, count in counts.items() if count and name != MISSING_NAME]) < 2:
                yield f"{manifest}: the {split} split has only the classes {present}; it needs two"
    if trains and len(set(dataset.texts[dataset.rows_of("train")])) == 1:
        yield f"{manifest}: every training text is the same; check data.text"
    if trains and len(dataset.rows_of("train")):
        yield from batch_problems(strata_of(job, dataset), job.train.batch_size)
    known = seen_images(job.model)
    seen = np.isin(dataset.digests, known) | np.isin(dataset.pictures, known)
    if job.evaluation.test and (count := seen[dataset.rows_of("test")].sum()):
        yield (
            f"{job.model.name} was trained or selected on {count:,} of this job's test images, which would "
            "flatter it; use the split that it was trained with, or other data"
        )


def _decoding_warnings(job: Job) -> Iterator[str]:
    own = job.data.decoding.model_dump(mode="json")
    if (recorded := read_usage(job.model).get("decoding", own)) != own:
        yield f"The model was trained with data.decoding {recorded}, and this job has {own}."


def _group_warnings(dataset: Dataset) -> Iterator[str]:
    held_out = {split: dataset.take(dataset.rows_of(split)) for split in ("validation", "test")}
    held_out = {split: rows for split, rows in held_out.items() if len(rows)}
    for attribute, groups in dataset.attributes.items():
        counts = groups.counts()
        if missing := counts.pop(MISSING_NAME, 0):
            yield f"{missing:,} rows have no {attribute}; they count overall and in no group."
        if np.count_nonzero(list(counts.values())) < 2:
            yield f"{attribute} has fewer than two groups, so there is no gap to measure."
        cells = [subjects_by_cell(rows, attribute) for rows in held_out.values()]
        if small := [
            n for code, n in enumerate(groups.names) if any(c[code].min() < FEW_CASES for c in cells)
        ]:
            unit = f"{' or '.join(held_out)} subjects" + " of some class" * bool(dataset.labels)
            listed = ", ".join(small)
            yield f"Groups of {attribute} with under {FEW_CASES} {unit} give noisy figures: {listed}."


def _text_counts(dataset: Dataset) -> dict[str, int]:
    codes, distinct = pd.factorize(dataset.texts)
    uses = np.bincount(codes)
    long = np.fromiter((len(text.split(maxsplit=CLIP_WORDS)) > CLIP_WORDS for text in distinct), dtype=bool)
    in_training = np.isin(codes[dataset.rows_of("test")], codes[dataset.rows_of("train")])
    return {
        "distinct_texts": len(distinct),
        "rows_with_a_repeated_text": int(uses[uses > 1].sum()),
        "test_rows_with_a_training_text": int(in_training.sum()),
        "rows_with_over_75_words": int(uses[long].sum()),
    }
