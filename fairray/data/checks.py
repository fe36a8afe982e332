"""Checks of a data set's rows: bad, blank and repeated images, leaks, and groups too small to judge."""

from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from fairray.config.data import Data
from fairray.data.dataset import Dataset
from fairray.data.groups import Groups
from fairray.data.images.copies import copied_pairs
from fairray.data.images.files import NO_SUCH_IMAGE
from fairray.data.images.picture import EIGHT_BITS
from fairray.data.images.store import ImageStore
from fairray.data.images.survey import Survey
from fairray.data.splits import disagree
from fairray.data.tables.table import InputTable
from fairray.errors import quoted

# In levels of 255. Twelve bits that are stored in sixteen span 16.
BLANK_CONTRAST, FAINT_CONTRAST = 3, 32
INFLATES = "is in two splits, which inflates results; keep it in one"
COPY = "copy of a training image"
LEVEL, POWER = 0.05, 0.8
# Of the decisions, between a fair model and its control. A gentler change is measured more closely.
DIFFERING_SHARE = 0.1


def check_images(table: InputTable, data: Data, store: ImageStore, survey: Survey) -> dict[str, np.ndarray]:
    """Report bad images as the job says, and return the rows that cannot be used, by reason."""
    bad = survey.faults != ""
    for fault in pd.unique(survey.faults[bad]):
        rows = survey.faults == fault
        if data.bad_images == "skip" and not bad.all():
            table.warn(rows, f"Skipped for a bad image: {rows.sum():,}, {fault.partition(';')[0]}")
            continue
        if fault == NO_SUCH_IMAGE:
            similar = store.similar_name(table.cells[data.image_title].iloc[rows.argmax()])
            fault += f" in {store}{f', which has {quoted(repr(similar))}' if similar else ''}"
            fault += "; check data.images and data.image"
        table.refuse(data.image_title, rows, fault + ", or set data.bad_images: skip" * (not bad.all()))
    blank = ~bad & (survey.contrasts <= BLANK_CONTRAST)
    if data.blank_images == "stop":
        table.refuse(
            data.image_title, blank, "the image is nearly constant; replace it, or set data.blank_images"
        )
    else:
        fate = "are skipped" if data.blank_images == "skip" else "are used; see data.blank_images"
        table.warn(blank, f"Nearly constant images, {blank.sum():,} in all, {fate}")
    _check_scaling(table, survey, ~bad)
    return {"bad image": bad, "blank image": blank & (data.blank_images != "warn")}


def check_leaks(
    table: InputTable, data: Data, survey: Survey, subjects: np.ndarray, splits: np.ndarray
) -> None:
    """For a split that the data brings along. `splits` are codes, and -1 in the rows that are not used."""
    if data.subject:
        table.refuse(data.subject, disagree(subjects, splits), f"the same subject {INFLATES}")
    if data.copies == "stop":
        table.refuse(data.image_title, disagree(survey.pictures, splits), f"the same image {INFLATES}")


def check_copies(
    table: InputTable,
    data: Data,
    store: ImageStore,
    survey: Survey,
    splits: np.ndarray,
    clusters: np.ndarray | None,
) -> np.ndarray:
    """The rows to skip: of two copies in different splits, or in different `clusters`, the later one.

    `splits` are codes, and -1 in the rows that are not used.
    """
    rows, names = np.flatnonzero(splits >= 0), table.cells[data.image_title]
    sides = [side[rows] for side in (splits, clusters) if side is not None]
    pairs = copied_pairs(
        survey.sketches[rows],
        lambda first, second: any(side[first] != side[second] for side in sides),
        lambda row: store.load(names.iloc[rows[row]]),
    )
    # Of identical pictures, those in the first split stay.
    first_split = pd.Series(splits[rows]).groupby(survey.pictures[rows]).transform("min")
    copied = np.zeros(len(splits), dtype=bool)
    copied[rows] = splits[rows] > first_split
    copied[[max(rows[list(pair)], key=lambda row: (splits[row], row)) for pair in pairs]] = True
    if data.copies == "stop":
        table.refuse(
            data.image_title,
            copied,
            "a copy of an image that a model would learn from or be selected on, which inflates results; "
            "remove the row, or set data.copies: skip",
        )
    return copied


def check_repeats(
    table: InputTable, data: Data, survey: Survey, labels: list[Groups], used: np.ndarray
) -> None:
    repeated = np.zeros(len(used), dtype=bool)
    repeated[used] = pd.Series(survey.pictures[used]).duplicated(keep=False)
    table.warn(repeated, f"{repeated.sum():,} rows share their image with another row; see data.merge")
    if labels and repeated.any():

        def torn(keys: np.ndarray) -> np.ndarray:
            return np.any([disagree(keys, np.where(used, each.codes, -1)) for each in labels], axis=0)

        if not data.merge:
            table.refuse(
                data.image_title,
                torn(table.cells[data.image_title].factorize()[0]),
                "the image has several rows, whose labels differ; set data.merge to any, majority or never",
            )
        table.warn(torn(survey.pictures), "The same image has different labels")


def _check_scaling(table: InputTable, survey: Survey, decoded: np.ndarray) -> None:
    deep = decoded & (survey.scalings != EIGHT_BITS)
    faint = deep & (survey.contrasts < FAINT_CONTRAST)
    if faint.sum() > deep.sum() / 2:
        table.warn(
            faint,
            "Most images of over 8 bits use little of their range and come out faint; set "
            "data.decoding.intensity to image, or to the values of black and white, as in [0, 4095]",
        )
    if len(rules := sorted(pd.unique(survey.scalings[deep]))) > 1:
        table.warnings.append(
            f"Images have different scales ({'; '.join(rules[:5])}); data.decoding.intensity sets one."
        )


def subjects_by_cell(split: Dataset, attribute: str) -> np.ndarray:
    """Subjects, as (groups, classes), since a subject's rows may all tell the same. No label is one class."""
    groups, subjects, cells = split.attributes[attribute], pd.factorize(split.subjects)[0], []
    for labels in split.findings.values() or [split.labels or Groups(np.zeros(len(split)), [""])]:
        known, size = (groups.codes >= 0) & (labels.codes >= 0), len(groups.names) * len(labels.names)
        members = subjects * size + groups.codes * len(labels.names) + labels.codes
        cells.append(
            np.bincount(pd.unique(members[known]) % size, minlength=size).reshape(len(groups.names), -1)
        )
    return np.hstack(cells)


def detectable_gap(split: Dataset, attribute: str) -> dict[str, Any]:
    """The smallest difference in a rate that would be found between any two groups, and between the largest.

    A two-sided test of two proportions, with Bonferroni's correction for all pairs and classes, at rates
    around one half, where they vary most: (z[1 - LEVEL / 2m] + z[POWER]) * sqrt(1/4n + 1/4n').
    """
    cells, names = subjects_by_cell(split, attribute), split.attributes[attribute].names
    if len(names) < 2:
        return {"any_groups": None, "largest_groups": None, "reason": "there are fewer than two groups"}
    comparisons = len(names) * (len(names) - 1) // 2 * cells.shape[1]
    quantiles = NormalDist().inv_cdf(1 - LEVEL / (2 * comparisons)) + NormalDist().inv_cdf(POWER)

    def between(pair: np.ndarray) -> float | None:
        # In the class of which the pair has the fewest.
        gap = quantiles * np.sqrt((0.25 / pair).sum(axis=0).max()) if pair.all() else np.inf
        return float(gap) if gap < 1 else None

    found: dict[str, Any] = {
        "any_groups": between(np.sort(cells, axis=0)[:2]),
        "largest_groups": between(cells[np.argsort(cells.sum(axis=1), kind="stable")[-2:]]),
    }
    if found["any_groups"] is None:
        found["reason"] = f"{names[cells.min(axis=1).argmin()]} has too few subjects to show any gap"
    return found


def detectable_change(judging: Dataset, attribute: str) -> float | None:
    """The least fall in a rate's gap that a study could hope to show: that of the two scarcest groups alone.

    McNemar's test in each group, with many seeds: (z[1 - LEVEL / 2] + z[POWER]) * sqrt(share (1/n + 1/n')).
    The verdict needs more, since the gap is the widest of all pairs and rates.
    Of findings, it is the easiest one's.
    """
    scarcest = np.sort(subjects_by_cell(judging, attribute), axis=0)[:2]
    by_finding = np.hsplit(scarcest, len(judging.findings) or 1)
    variances = [(1 / cells).sum(axis=0).max() for cells in by_finding if len(cells) == 2 and cells.all()]
    quantiles = NormalDist().inv_cdf(1 - LEVEL / 2) + NormalDist().inv_cdf(POWER)
    change = quantiles * np.sqrt(DIFFERING_SHARE * min(variances, default=np.inf))
    return float(change) if change < 1 else None
