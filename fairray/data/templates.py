"""A column's name, or a template such as `train/{file}` that substitutes columns and nothing else."""

import re

import pandas as pd

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


def template_columns(template: str) -> list[str]:
    return _PLACEHOLDER.findall(template) or [template]


def fill_template(template: str, cells: pd.DataFrame) -> pd.Series:
    pieces = _PLACEHOLDER.split(template)
    if len(pieces) == 1:
        return cells[template]
    filled = pieces[0]
    for column, literal in zip(pieces[1::2], pieces[2::2], strict=True):
        filled = filled + cells[column] + literal
    return filled
