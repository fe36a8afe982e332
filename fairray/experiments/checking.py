"""What must hold of the data before a job starts, and what is worth a warning."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fairray.config import Job
from fairray.data.checks import COPY, detectable_change, detectable_gap, subjects_by_cell
from fairray.data.dataset import Dataset
from fairray.data.groups import MISSING_NAME
from fairray.data.images.copies import resemble
from fairray.data.problems import all_problems
from fairray.data.sampler import batch_problems, strata_of
from fairray.errors import quoted, shown
from fairray.evaluation.confounding import TELLING_AUC, site_auc
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.tasks import task_for, task_of
from fairray.evaluation.wording import telling_site
from fairray.experiments.folds import folds_of, rows_in_folds
from fairray.model.usage import read_usage, seen_by
from fairray.storage.folder import SEEN_IMAGES_FILE, SEEN_SKETCHES_FILE

FEW_CASES = 20
# A word is at least one token, and CLIP's 77 include two marks.
CLIP_WORDS = 75
# A study that cannot find so small a change in the gap seldom finds the one that there is.
WANTED_CHANGE = 0.05


def describe_dataset(job: Job, dataset: Dataset) -> dict[str, Any]:
    """What `check` returns."""
    dataset = without_seen(job, dataset)
    warnings, test = check_dataset(job, dataset), dataset.take(dataset.rows_of("test"))
    return {
        **dataset.counts(),
        **_text_counts(dataset),
        "joins": list(dataset.joins),
        "detectable_gaps": {name: detectable_gap(_judged(job, test), name) for name in dataset.attributes},
        "detectable_change": _detectable_change(job, dataset),
        "warnings": [*warnings, *seed_warnings(job)],
    }


def _judged(job: Job, dataset: Dataset) -> Dataset:
    return replace(dataset, findings={name: dataset.findings[name] for name in job.comparison.findings or ()})


def _detectable_change(job: Job, dataset: Dataset) -> dict[str, Any]:
    folds_of(job, dataset)
    judging = dataset.take(dataset.rows_of("test" if job.evaluation.test else "validation"))
    attribute = job.comparison.first_attribute
    split, folds = (
        detectable_change(_judged(job, rows), attribute) for rows in (judging, rows_in_folds(job, dataset))
    )
    recommended = "split" if split and split <= WANTED_CHANGE else "folds" if folds else "more subjects"
    return {"attribute": attribute, "split": split, "folds": folds, "recommended": recommended}


def seed_warnings(job: Job) -> list[str]:
    if job.comparison.arms and 1 < job.comparison.seeds < 5:
        return ["With comparison.arms, intervals on so few seeds are very wide; take 5 seeds or more."]
    if (seeds := job.comparison.seeds) > 2:
        return []
    flaw = "is only about two models, not about the method" if seeds == 1 else "has very wide intervals"
    return [f"With comparison.seeds: {seeds}, a study's verdict {flaw}; take 3 seeds or more."]


def check_dataset(job: Job, dataset: Dataset) -> list[str]:
    """Raise all that would spoil the run, and return the warnings."""
    with all_problems() as problems:
        for problem in _problems(job, dataset):
            problems.add(problem)
    return [
        *dataset.warnings,
        *_model_warnings(job),
        *_group_warnings(job, dataset),
        *_site_warnings(job, dataset),
    ]


def _problems(job: Job, dataset: Dataset) -> Iterator[str]:
    trains, manifest = job.train.epochs > 0, job.data.manifest
    fits_rule = task_of(job).fits_rule(job.evaluation.threshold)
    needed = {
        "train": job.learns or job.evaluation.probe,
        "validation": job.learns or job.evaluation.probe or not job.evaluation.test or fits_rule,
        "test": job.evaluation.test,
    }
    for split in (split for split, is_needed in needed.items() if is_needed):
        if not len(rows := dataset.rows_of(split)):
            fix = "set evaluation.test: false" if split == "test" else "add some"
            yield f"{manifest}: the {split} split has no rows; {fix}"
        elif split != "test":
            for finding, labels in ({"": dataset.labels} if dataset.labels else dataset.findings).items():
                counts = labels.take(rows).counts()
                if len(present := [name for name, n in counts.items() if n and name != MISSING_NAME]) < 2:
                    of = f" of {finding}" * bool(finding)
                    yield f"{manifest}: the {split} split has only the classes {present}{of}; it needs two"
    if dataset.reading.get("captions") and (
        job.comparison.gap == "recall_gap" or job.evaluation.select == "recall"
    ):
        yield (
            f"{manifest}: some captions are made from the label, so recall cannot judge the model; choose "
            "another comparison.gap and evaluation.select, or give notes and set data.missing: skip"
        )
    if trains and len(set(dataset.texts[dataset.rows_of("train")])) == 1:
        yield f"{manifest}: every training text is the same; check data.text"
    if trains and len(dataset.rows_of("train")):
        yield from batch_problems(strata_of(job, dataset), job.train.batch_size)
    if (seen := _seen_test_rows(job, dataset)).any():
        yield (
            f"{job.model.name} was trained or selected on {seen.sum():,} of this job's test images or on "
            f"copies of them, such as {quoted(dataset.images[seen][0])}, which would flatter it; use the "
            "split that it was trained with, or other data, or set data.copies: skip"
        )


def without_seen(job: Job, dataset: Dataset) -> Dataset:
    """Under `data.copies: skip`, without the test images that the job's model has learnt from."""
    return dataset.without(_seen_test_rows(job, dataset), COPY) if job.data.copies == "skip" else dataset


def _seen_test_rows(job: Job, dataset: Dataset) -> np.ndarray:
    digests, sketches = (seen_by(job.model, name) for name in (SEEN_IMAGES_FILE, SEEN_SKETCHES_FILE))
    seen, test = np.zeros(len(dataset), dtype=bool), dataset.rows_of("test")
    if digests is not None and job.evaluation.test:
        seen[test] = np.isin(dataset.digests[test], digests) | np.isin(dataset.pictures[test], digests)
        seen[test] |= sketches is not None and resemble(dataset.sketches[test], sketches)
    return seen


def _model_warnings(job: Job) -> Iterator[str]:
    usage, decoding = read_usage(job.model), job.data.decoding.model_dump(mode="json")
    if (recorded := usage.get("decoding", decoding)) != decoding:
        yield f"The model was trained with data.decoding {recorded}, and this job has {decoding}."
    yield from unknown_overlap(job)


def unknown_overlap(job: Job) -> Iterator[str]:
    if (
        read_usage(job.model).get("origin", {}).get("trained")
        and seen_by(job.model, SEEN_IMAGES_FILE) is None
    ):
        yield (
            "Whether the model has learnt from these images is unknown: only its run's folder can tell. "
            "If it has, these figures flatter it."
        )


def _group_warnings(job: Job, dataset: Dataset) -> Iterator[str]:
    held_out = {split: dataset.take(dataset.rows_of(split)) for split in ("validation", "test")}
    held_out = {split: _judged(job, rows) for split, rows in held_out.items() if len(rows)}
    for attribute, groups in dataset.attributes.items():
        counts = groups.counts()
        if missing := counts.pop(MISSING_NAME, 0):
            yield f"{missing:,} rows have no {attribute}; they count overall and in no group."
        if attribute == job.data.site and attribute not in job.data.attributes:
            continue
        if np.count_nonzero(list(counts.values())) < 2:
            yield f"{attribute} has fewer than two groups, so there is no gap to measure."
        cells = [subjects_by_cell(rows, attribute) for rows in held_out.values()]
        if small := [
            n for code, n in enumerate(groups.names) if any(c[code].min() < FEW_CASES for c in cells)
        ]:
            unit = f"{' or '.join(held_out)} subjects" + " of some class" * job.data.labelled
            large = groups.without_small(dataset.subjects, job.tracking.smallest_group).names
            listed = ", ".join(name if name in large else quoted(name) for name in small)
            yield shown(f"Groups of {attribute} with under {FEW_CASES} {unit} give noisy figures: {listed}.")


def _site_warnings(job: Job, dataset: Dataset, label: str = "the label") -> Iterator[str]:
    for finding, own in dataset.by_finding().items():
        yield from _site_warnings(job, own, finding)
    if not (job.data.site and dataset.labels):
        return
    task = task_for(dataset.labels.names)
    rows = Predictions(
        subjects=dataset.positions,
        attributes=dataset.attributes,
        labels=dataset.labels.codes,
        scores=task.from_probabilities(np.zeros((len(dataset), len(task.classes)))),
        task=task,
    )
    if (area := site_auc(rows, job.data.site) or 0) >= TELLING_AUC:
        yield telling_site(area, label)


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
