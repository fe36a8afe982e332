"""Writes a first job file for a table, from what each column's name and cells suggest."""

import json
import os
import re
from pathlib import Path

import jinja2

from fairray.config.data import likely_positive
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
FRONTAL_VIEWS = ("frontal", "pa", "ap")


def init_job(table: str | Path, out: str | Path = "job.yaml", *, sheet: str | None = None) -> list[str]:
    """Write a job for a table, shards or Harvard-FairVLMed's folder. Returns what is left to fill in."""
    location, out = Path(table).absolute(), Path(out)
    manifest = open_manifest(location, Wanted(), sheet, Problems())
    guess = guess_columns(manifest)
    classes = guess.values[guess.label] if guess.label else []
    evident, (device, blocks, precision) = evident_positive(classes), _suited_to_this_machine()
    text = _template(out.absolute().parent).render(
        location=location,
        sheet=sheet,
        manifest=manifest,
        guess=guess,
        rows=len(manifest.table.cells),
        columns={column: _values_of(column, manifest, guess) for column in manifest.table.cells},
        classes=classes,
        evident=evident,
        positive=likely_positive(classes) if len(classes) == 2 else None,
        marks=SHOWN_AS,
        device=device,
        blocks=blocks,
        precision=precision,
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


def _suited_to_this_machine() -> tuple[str, str, str]:
    """The device in words, the blocks of each tower to train on it, and the precision."""
    # Late, since it takes seconds.
    import torch

    if not (count := torch.cuda.device_count() if torch.cuda.is_available() else 0):
        return "a CPU, as this machine has no GPU", "2", "float32"
    # Tensor cores came with generation 7, and took bfloat16 from generation 8.
    generation = min(torch.cuda.get_device_capability(number)[0] for number in range(count))
    precision = "bfloat16" if generation >= 8 else "float16" if generation == 7 else "float32"
    more = f"; for all {count}, set cluster.workers: {count}" * (count > 1)
    return f"this machine's {torch.cuda.get_device_name(0)}{more}", "all", precision


def _values_of(column: str, manifest: Manifest, guess: Guess) -> str:
    """Values that few rows share may be notes or ids, which do not belong in a job file."""
    cells, values = manifest.table.cells[column], guess.values.get(column, [])
    are_few = 0 < len(values) <= min(VALUES_SHOWN, len(cells) / 5)
    return ", ".join(map(_quoted, values)) if are_few else f"{cells.nunique():,} values"


def _quoted(text: str) -> str:
    plain = re.fullmatch(r"[A-Za-z]\w*", text) and text.lower() != "null"
    return text if plain else json.dumps(" ".join(text.split()), ensure_ascii=False)
