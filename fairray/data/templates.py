"""A column's name, or a template such as `train/{file}` that substitutes columns and nothing else."""

import re

import numpy as np
import pandas as pd

from fairray.config.data import Choice
from fairray.data.spelling import canonical, plain_number
from fairray.data.table import Table
from fairray.data.values import MISSING_VALUES

SHORT_CELL = 12
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


def template_columns(template: str | Choice) -> list[str]:
    if isinstance(template, Choice):
        return [
            template.by,
            *(name for each in template.contains.values() for name in template_columns(each)),
        ]
    return _PLACEHOLDER.findall(template) or [template]


def fill_template(template: str, cells: pd.DataFrame) -> pd.Series:
    pieces = _PLACEHOLDER.split(template)
    if len(pieces) == 1:
        return cells[template]
    filled = pieces[0]
    for column, literal in zip(pieces[1::2], pieces[2::2], strict=True):
        filled = filled + cells[column] + literal
    return filled


def read_texts(table: Table, source: str | Choice) -> pd.Series:
    texts = _chosen(table, source) if isinstance(source, Choice) else _filled(table, source)
    return texts.str.replace("\N{NO-BREAK SPACE}", " ")


def _filled(table: Table, source: str) -> pd.Series:
    cells = {}
    for column in dict.fromkeys(template_columns(source)):
        cells[column] = found = table.cells[column]
        short = found[found.str.len() <= SHORT_CELL].unique().tolist()
        unknown = [cell for cell in short if canonical(cell) in MISSING_VALUES]
        table.warn(found.isin(unknown), f"Some texts are filled in from a missing {column}")
        # `aged 69.0` is `aged 69`.
        respelt = found.isin([cell for cell in short if plain_number(cell) != cell])
        if respelt.any():
            cells[column] = found.mask(respelt, found[respelt].map(plain_number))
    return fill_template(source, pd.DataFrame(cells))


def _chosen(table: Table, choice: Choice) -> pd.Series:
    by = table.cells[choice.by]
    hits = np.stack([by.str.contains(part, case=False, regex=False) for part in choice.contains])
    table.refuse(
        choice.by, hits.sum(axis=0) != 1, f"data.text needs just one of {list(choice.contains)} here"
    )
    texts = by
    for hit, template in zip(hits, choice.contains.values(), strict=True):
        texts = texts.mask(hit, fill_template(template, table.cells))
    return texts
