"""Writes a first job file for a table, from what each column's name and cells suggest."""

import json
import os
import re
from pathlib import Path

import jinja2

from fairray.config.data import likely_positive
from fairray.config.machine import this_machine
from fairray.data.guessing import Guess, guess_columns
from fairray.data.problems import Problems
from fairray.data.sources import Manifest, open_manifest
from fairray.data.subjects import is_named
from fairray.data.tables.columns import evident_positive
from fairray.data.tables.header import Wanted
from fairray.data.tables.labels import SHOWN_AS
from fairray.data.tables.spelling import canonical, fold
from fairray.errors import UserError

TEMPLATE = Path(__file__).with_name("draft.yaml")
VALUES_SHOWN = 8
# Only the validation rows show a head what fine-tuning adds, and with fewer it would fit their noise.
FEWEST_ROWS_TO_TUNE = 3000
FRONTAL_VIEWS = ("frontal", "pa", "ap")


def init_job(table: str | Path, out: str | Path = "job.yaml", *, sheet: str | None = None) -> list[str]:
    """Write a job for a table, shards or Harvard-FairVLMed's folder. Returns what is left to fill in."""
    location, out = Path(table).absolute(), Path(out)
    manifest = open_manifest(location, Wanted(), sheet, Problems())
    guess = guess_columns(manifest)
    classes = guess.values[guess.label] if guess.label else []
    text = _template(out.absolute().parent).render(
        location=location,
        sheet=sheet,
        manifest=manifest,
        guess=guess,
        rows=len(manifest.table.cells),
        columns={column: _values_of(column, manifest, guess) for column in manifest.table.cells},
        classes=classes,
        evident=evident_positive(classes),
        positive=likely_positive(classes) if len(classes) == 2 else None,
        marks=SHOWN_AS,
        fewest_to_tune=FEWEST_ROWS_TO_TUNE,
        machine=this_machine(),
    )
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(text + "\n")
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}; choose another name with --out") from None
    return re.findall("# TO DO: (.*)", text)


def _template(folder: Path) -> jinja2.Template:
    def relative(path: Path) -> str:
        return json.dumps(os.path.relpath(path.resolve(), folder.resolve()), ensure_ascii=False)

    jinja = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined)
    jinja.filters.update(yaml=_quoted, relative=relative, fold=fold, number="{:.15g}".format)
    jinja.tests.update(frontal=lambda view: canonical(view) in FRONTAL_VIEWS, naming_a_patient=is_named)
    return jinja.from_string(TEMPLATE.read_text(encoding="utf-8"))


def _values_of(column: str, manifest: Manifest, guess: Guess) -> str:
    """Values that few rows share may be notes or ids, which do not belong in a job file."""
    cells, values = manifest.table.cells[column], guess.values.get(column, [])
    are_few = 0 < len(values) <= min(VALUES_SHOWN, len(cells) / 5)
    return ", ".join(map(_quoted, values)) if are_few else f"{cells.nunique():,} values"


def _quoted(text: str) -> str:
    plain = re.fullmatch(r"[A-Za-z]\w*", text) and text.lower() != "null"
    return text if plain else json.dumps(" ".join(text.split()), ensure_ascii=False)
