"""What each column of a table is probably for, from its name and its cells."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fairray.config.data import Column
from fairray.data.archives import normalized
from fairray.data.doubts import MOST_NUMERIC_CODES
from fairray.data.formats.shards import IMAGE_SUFFIXES
from fairray.data.images import ImageStore
from fairray.data.sources import Manifest
from fairray.data.spelling import canonical, words
from fairray.data.splits import SPELLINGS
from fairray.data.table import NUMBER, Table
from fairray.data.values import MISSING_VALUES, read_groups
from fairray.errors import UserError

MOST_CLASSES, SAMPLED_NAMES = 30, 20
QUARTILES = (0.25, 0.5, 0.75)
# Words in a column's name. A label is only ever guessed by its name: many columns hold yes and no.
TEXT_WORDS = {"text", "note", "notes", "caption", "title", "report", "impression", "findings", "description"}
LABEL_WORDS = {"label", "class", "cls", "outcome", "diagnosis", "disease", "abnormal", "glaucoma"}
SUBJECT_WORDS = {"patient", "subject", "participant", "person", "mrn", "pid"}
ATTRIBUTE_WORDS = {"age", "sex", "gender", "race", "ethnicity", "language", "marital", "maritalstatus"}
ATTRIBUTE_WORDS |= {"site", "clinic", "hospital", "insurance", "skin", "fitzpatrick"}


@dataclass(frozen=True)
class Guess:
    """None where no column fits. `values` has the groups of each column that has few."""

    images: Path | None
    image: str | None
    text: str | None
    label: str | None
    subject: str | None
    split: str | None
    attributes: list[Column]
    values: dict[str, list[str]]


def guess_columns(manifest: Manifest) -> Guess:
    cells = manifest.table.cells
    keys = {column: set(map(canonical, cells[column].unique())) - MISSING_VALUES for column in cells}
    values = {
        column: read_groups(manifest.table, Column(column=column)).names
        for column in cells
        if 0 < len(keys[column]) <= MOST_CLASSES and cells[column].str.len().max() <= 80
    }

    def named(hints: set[str]) -> list[str]:
        return [column for column in cells if hints & set(words(column)) and len(keys[column]) > 1]

    files = [column for column in cells if _names_images(cells[column])]
    images, image = _find_images(manifest, sorted(files, key=lambda column: -len(keys[column])))
    attributes = [
        found for column in named(ATTRIBUTE_WORDS) if (found := _attribute(manifest.table, column, values))
    ]
    taken = {*files, *(attribute.column for attribute in attributes)}
    spellings = {spelling for each in SPELLINGS.values() for spelling in each}
    splits = [column for column in values if keys[column] <= spellings and not manifest.own_split]
    labels = [column for column in named(LABEL_WORDS) if column in values and column not in taken]
    subjects = [
        column
        for column in named(SUBJECT_WORDS)
        if set(words(column)) <= SUBJECT_WORDS | {"id", "no", "number"}
    ]
    subjects += [column for column in cells if words(column) == ["id"]]
    return Guess(
        images,
        image,
        text=next((column for column in named(TEXT_WORDS) if column not in taken), None),
        label=min(labels, key=lambda column: len(values[column]), default=None),
        subject=next(iter(subjects), None),
        split=next(iter(splits), None),
        attributes=attributes,
        values=values,
    )


def _names_images(cells: pd.Series) -> bool:
    return cells.str.lower().str.endswith(tuple(f".{suffix}" for suffix in IMAGE_SUFFIXES)).mean() > 0.5


def _find_images(manifest: Manifest, columns: list[str]) -> tuple[Path | None, str | None]:
    """A store beside the table, and the column or template that names files in it."""
    stores = [manifest.images] + ([] if manifest.holds_images else sorted(manifest.images.glob("*.tar")))
    for store in map(ImageStore, stores):
        for column in columns:
            cells = manifest.table.cells[column]
            names = [normalized(name) for name in cells[cells != ""].iloc[:: len(cells) // SAMPLED_NAMES + 1]]
            try:
                found = names[0] if names[0] in store else store.similar_name(names[0]) or ""
            except UserError:  # An archive that is none of the job's.
                break
            prefix = found.removesuffix(names[0])
            if prefix != found and np.mean([prefix + name in store for name in names]) > 0.9:
                return store.location, f"{prefix}{{{column}}}" if prefix else column
    return None, next(iter(columns), None)


def _attribute(table: Table, column: str, values: dict[str, list[str]]) -> Column | None:
    """Numbers are cut at their quartiles."""
    keys = (key for cell in table.cells[column] if (key := canonical(cell)) not in MISSING_VALUES)
    numbers = [float(key) for key in keys if re.fullmatch(NUMBER, key)]
    if len(set(numbers)) <= MOST_NUMERIC_CODES:
        return Column(column=column) if column in values else None
    return Column(column=column, bins=np.unique(np.quantile(numbers, QUARTILES, method="higher")).tolist())
