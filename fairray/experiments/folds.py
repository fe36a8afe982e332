"""The folds of a study, each as the settings that turn a job into that fold's."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fairray.config import Job
from fairray.config.data import MAX_FOLDS
from fairray.data.dataset import Dataset
from fairray.errors import UserError, quoted

FINAL = "final"


@dataclass(frozen=True)
class Fold:
    """`searched` is what a search inside this fold chose for the candidate."""

    name: str
    settings: dict[str, Any]
    searched: dict[str, Any] = field(default_factory=dict)


def folds_of(job: Job, dataset: Dataset) -> list[Fold]:
    """Empty for a job that is judged on its one split."""
    count = job.comparison.folds
    if count is None:
        return []
    held_out = (
        [{"site": site} for site in _sites(job, dataset)]
        if count == "site"
        else [{"fold": number, "of": count} for number in range(1, count + 1)]
    )
    return [
        Fold(f"fold-{number}", {hold_out_key(job): rows, "evaluation.test": True})
        for number, rows in enumerate(held_out, start=1)
    ]


def final_fold(job: Job) -> Fold:
    """That of the model to hand over, which has no test rows."""
    return Fold(FINAL, {hold_out_key(job): {}, "evaluation.test": False})


def hold_out_key(job: Job) -> str:
    """A test split that the job keeps shut, or chose itself, stays out of the folds."""
    if job.data.inner_hold_out:
        raise UserError("folds set data.inner_hold_out themselves; remove it from the job")
    return "data.inner_hold_out" if job.data.hold_out or not job.evaluation.test else "data.hold_out"


def rows_in_folds(job: Job, dataset: Dataset) -> Dataset:
    inner = job.data.hold_out or not job.evaluation.test
    return dataset.take(dataset.rows_of("train", "validation")) if inner else dataset


def _sites(job: Job, dataset: Dataset) -> list[str]:
    rows = rows_in_folds(job, dataset)
    sites = rows.attributes[str(job.data.site)]
    if missing := int((sites.codes < 0).sum()):
        raise UserError(
            f"{missing:,} rows have no {job.data.site}, so no fold would test them; "
            "fill it in, or set data.missing to group or skip"
        )
    if not 2 <= len(present := np.unique(sites.codes)) <= MAX_FOLDS:
        raise UserError(
            f"folds by site need 2 to {MAX_FOLDS} sites, and {job.data.site} has {len(present)}; "
            "name another column, or merge sites with an attribute's map"
        )
    names, smallest = [sites.names[code] for code in present], job.tracking.smallest_group
    if small := set(names) - set(sites.without_small(rows.subjects, smallest).names):
        raise UserError(
            f"site {quoted(repr(min(small)))} has under {smallest} subjects, too few for a fold; "
            "merge sites with an attribute's map, or leave it out with data.where"
        )
    return names
