"""Writes a first job file for a table, from what each column's name and cells suggest."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fairray.config.data import Column, can_name_an_attribute
from fairray.data.images.store import ImageStore, normalized
from fairray.data.manifest import Manifest, open_manifest
from fairray.data.problems import Problems
from fairray.data.splits import SPELLINGS
from fairray.data.tables.columns import MISSING_VALUES, evident_positive, read_groups
from fairray.data.tables.header import Wanted
from fairray.data.tables.shards import IMAGE_SUFFIXES
from fairray.data.tables.spelling import MOST_NUMERIC_CODES, NUMBER, canonical, fold, words
from fairray.data.tables.table import Table
from fairray.errors import UserError

TO_DO = "TO DO:"
VALUES_SHOWN = 8
DEFAULTS = """\
  missing: overall  # Rows without a group count overall only. Or: group, skip, stop.
  bad_images: stop  # Or skip, which counts them.
  long_texts: truncate  # Or window, which trains on a random stretch of each.
model: {name: google/siglip-base-patch16-224}
comparison: {group_margin: 0.01}  # Add folds: 5, and every row judges the study.
cluster: {workers: 1}"""
WITHOUT_A_LABEL = """\
fairness: {lambda: 1, epsilon: 0.01}  # On every attribute, unless you add attributes: [NAME].
train: {epochs: 10, batch_size: 256, learning_rate: 1e-5}
"""
WITH_A_LABEL = """\
# Refits the last layer for the smallest gap in error rates that costs at most max_loss of accuracy.
# It acts on every attribute, and is judged on the first, unless you add attributes: [NAME].
fairness: {method: refit, lambda: 3, epsilon: 1, max_loss: 0.01}
train: {epochs: 0}  # The towers stay as they came, so no GPU is needed.
"""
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


def init_job(table: str | Path, out: str | Path = "job.yaml", *, sheet: str | None = None) -> list[str]:
    """Write a job for a table, shards or Harvard-FairVLMed's folder. Returns what is left to fill in."""
    location, out = Path(table).absolute(), Path(out)
    manifest = open_manifest(location, Wanted(), sheet, Problems())
    guess = guess_columns(manifest)
    lines = [
        "# Guessed from the table's columns: read each line, then run `fairray check` on this file.",
        *_column_list(manifest, guess),
        "data:",
        *(f"  {line}" for line in _places(location, manifest, guess, out.absolute().parent)),
        *([f"  sheet: {_quoted(sheet)}"] if sheet else []),
        *(f"  {line}" for line in (*_content(guess), *_division(manifest, guess), *_attributes(guess))),
        DEFAULTS,
        WITH_A_LABEL if guess.label else WITHOUT_A_LABEL,
    ]
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write("\n".join(lines))
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}; choose another name with --out") from None
    return [line.partition(f"# {TO_DO} ")[2] for line in lines if f"# {TO_DO} " in line]


def _column_list(manifest: Manifest, guess: Guess) -> Iterator[str]:
    yield f"# Its {len(manifest.table.cells):,} rows have these columns:"
    for column, cells in manifest.table.cells.items():
        # Values that few rows share may be notes or ids, which do not belong in a job file.
        few = column in guess.values and len(guess.values[column]) <= min(VALUES_SHOWN, len(cells) / 5)
        shown = ", ".join(map(_quoted, guess.values[column])) if few else f"{cells.nunique():,} values"
        yield f"#   {_quoted(column)}: {shown}"


def _places(location: Path, manifest: Manifest, guess: Guess, folder: Path) -> Iterator[str]:
    def relative(path: Path) -> str:
        return json.dumps(os.path.relpath(path.resolve(), folder.resolve()), ensure_ascii=False)

    yield f"manifest: {relative(location)}  # Paths are relative to this file."
    if guess.images is None:
        yield f"images: null  # {TO_DO} set data.images to the folder or tar archive that holds the images."
    elif guess.images != manifest.images:
        yield f"images: {relative(guess.images)}"
    if guess.image:
        yield f"image: {_quoted(guess.image)}"
    else:
        yield f'image: null  # {TO_DO} set data.image to a column, or a template such as "{{id}}.png".'


def _content(guess: Guess) -> Iterator[str]:
    if guess.text:
        yield f"text: {_quoted(guess.text)}  # What each image is paired with in training."
    else:
        yield f'text: null  # {TO_DO} set data.text to a column, or a template such as "a {{kind}} scan".'
    if not guess.label:
        yield "# With no label, a run is judged by retrieval. To classify, see the tutorial, and add:"
        yield "# label: COLUMN"
        yield "# prompts: {VALUE: a healthy scan, OTHER VALUE: a scan with a lesion}"
        return
    classes = guess.values[guess.label]
    evident = evident_positive(classes)
    yield f"label: {_quoted(guess.label)}"
    yield "prompts:  # Each class in words like those of the texts. Rewrite them: they decide the scores."
    for name in classes:
        finding = "no " * (canonical(name) != evident) + fold(guess.label) if evident else name
        yield f"  {_quoted(name)}: {_quoted(f'a photo of {finding}')}"
    if len(classes) == 2:
        positive = next((name for name in classes if canonical(name) == evident), classes[-1])
        doubt = "" if evident else f"  # {TO_DO} confirm data.positive, the class that counts as a finding."
        yield f"positive: {_quoted(positive)}{doubt}"


def _division(manifest: Manifest, guess: Guess) -> Iterator[str]:
    if guess.subject:
        yield f"subject: {_quoted(guess.subject)}  # A subject's rows stay in one split."
    else:
        yield "subject: null  # If a person can have several rows, name their id's column."
    if guess.split:
        yield f"split: {_quoted(guess.split)}"
    elif not manifest.own_split:
        yield "split: null  # A column of train, validation and test; without one, 60/20/20 are drawn."


def _attributes(guess: Guess) -> Iterator[str]:
    if not guess.attributes:
        yield f"attributes: []  # {TO_DO} list in data.attributes the columns whose groups you compare."
        return
    yield "attributes:  # The groups to compare."
    for attribute in guess.attributes:
        name = attribute.column.replace("&", "and")
        name = _quoted(name if can_name_an_attribute(name) else f"by {name}")
        if attribute.bins:
            edges = ", ".join(f"{edge:.15g}" for edge in attribute.bins)
            yield f"  {name}: {{column: {_quoted(attribute.column)}, bins: [{edges}]}}  # Near the quartiles."
        else:
            yield f"  {name}: {_quoted(attribute.column)}"


def _quoted(text: str) -> str:
    plain = re.fullmatch(r"[A-Za-z]\w*", text) and text.lower() != "null"
    return text if plain else json.dumps(" ".join(text.split()), ensure_ascii=False)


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
