"""What a survey of the images means for a manifest's rows: errors, warnings and rows to skip."""

import numpy as np
import pandas as pd

from fairray.config.data import Data
from fairray.data.decoding.picture import EIGHT_BITS
from fairray.data.groups import Groups
from fairray.data.images import NO_SUCH_IMAGE, ImageStore
from fairray.data.splits import clusters_of, disagree
from fairray.data.survey import Survey
from fairray.data.table import Table

# In levels of 255. Twelve bits that are stored in sixteen span 16.
BLANK_CONTRAST, FAINT_CONTRAST = 3, 32
INFLATES = "is in two splits, which inflates results; keep it in one"


def screen_images(table: Table, data: Data, store: ImageStore, survey: Survey) -> dict[str, np.ndarray]:
    """Report bad images as the job says, and return the rows that cannot be used, by reason."""
    bad = survey.faults != ""
    for fault in pd.unique(survey.faults[bad]):
        rows = survey.faults == fault
        if data.bad_images == "skip" and not bad.all():
            table.warn(rows, f"Skipped for a bad image: {rows.sum():,}, {fault.partition(';')[0]}")
            continue
        if fault == NO_SUCH_IMAGE:
            similar = store.similar_name(table.cells[data.image].iloc[rows.argmax()])
            fault += f" in {store.location}{f', which has {similar!r}' if similar else ''}"
            fault += "; check data.images and data.image"
        table.refuse(data.image, rows, fault + ", or set data.bad_images: skip" * (not bad.all()))
    blank = ~bad & (survey.contrasts <= BLANK_CONTRAST)
    if data.blank_images == "stop":
        table.refuse(data.image, blank, "the image is nearly constant; replace it, or set data.blank_images")
    else:
        fate = "are skipped" if data.blank_images == "skip" else "are used; see data.blank_images"
        table.warn(blank, f"Nearly constant images, {blank.sum():,} in all, {fate}")
    _check_scaling(table, survey, ~bad)
    return {"bad image": bad, "blank image": blank & (data.blank_images != "warn")}


def check_leaks(table: Table, data: Data, survey: Survey, subjects: np.ndarray, splits: np.ndarray) -> None:
    """For a split that the data brings along. `splits` are codes, and -1 in the rows that are not used."""
    if data.subject:
        table.refuse(data.subject, disagree(subjects, splits), f"the same subject {INFLATES}")
    same = disagree(survey.pictures, splits)
    table.refuse(data.image, same, f"the same image {INFLATES}")
    alike = disagree(clusters_of(survey.pictures, pairs=survey.lookalikes), splits) & ~same
    table.warn(
        alike, "Images that look the same are in two splits, which inflates results if they are copies"
    )


def check_repeats(table: Table, survey: Survey, labels: Groups | None, used: np.ndarray) -> None:
    repeated = np.zeros(len(used), dtype=bool)
    repeated[used] = pd.Series(survey.pictures[used]).duplicated(keep=False)
    table.warn(repeated, f"{repeated.sum():,} rows share their image with another row")
    if labels and repeated.any():
        torn = disagree(survey.pictures, np.where(used, labels.codes, -1))
        table.warn(torn, "The same image has different labels")


def _check_scaling(table: Table, survey: Survey, decoded: np.ndarray) -> None:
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
