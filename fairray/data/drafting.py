"""Writes a first job file for a table, with a comment on each guess."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from fairray.config.data import can_name_an_attribute
from fairray.data.formats.header import Wanted
from fairray.data.guessing import Guess, guess_columns
from fairray.data.problems import Problems
from fairray.data.sources import Manifest, open_manifest
from fairray.data.spelling import canonical, fold
from fairray.data.values import evident_positive
from fairray.errors import UserError

TO_DO = "TO DO:"
VALUES_SHOWN = 8
DEFAULTS = """\
  missing: overall  # Rows without a group count overall only. Or: group, skip, stop.
  bad_images: stop  # Or skip, which counts them.
  long_texts: truncate  # Or window, which trains on a random stretch of each.
model: {name: ViT-B-16-quickgelu, pretrained: openai}
cluster: {workers: 1}"""
WITHOUT_A_LABEL = """\
fairness: {lambda: 1, epsilon: 0.01}  # On every attribute, unless you add attributes: [NAME].
train: {epochs: 10, batch_size: 256, learning_rate: 1e-5}
"""
WITH_A_LABEL = """\
# Aims at equal error rates, on every attribute unless you add attributes: [NAME].
fairness: {lambda: 1, epsilon: 0.01, score: decision, given_label: true, warmup_fraction: 0.5}
train: {epochs: 10, batch_size: 256, learning_rate: 1e-5, label_loss: 1}
evaluation: {select: last}  # The epoch with the best AUC comes before the penalty has done its work.
"""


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
