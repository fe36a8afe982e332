"""From a column's cells to groups: spelling, missing values, bins and maps."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from fairray.config.data import Column
from fairray.data.groups import MISSING, Groups
from fairray.data.table import Table, fold
from fairray.errors import UserError

MISSING_VALUES = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "unknown", "-", "?", "-1", MISSING})
MAX_GROUPS = 100


def canonical(value: str) -> str:
    """One key for `Black`, `black ` and `BLACK`, and one for `1` and `1.0`."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", fold(value))


def read_groups(table: Table, source: Column, names: Sequence[str] | None = None) -> Groups:
    """Group a column's rows. With `names`, those are the groups, in that order, and others are errors."""
    if source.bins:
        groups = _binned(table, source.column, source.bins)
    elif source.map:
        groups = _mapped(table, source.column, source.map)
    elif names:
        return _mapped(table, source.column, {name: [name] for name in names})
    else:
        groups = _as_spelt(table, source.column)
    if not names:
        return groups
    if sorted(names) != sorted(groups.names):
        raise UserError(f"data.prompts has the classes {list(names)}; the label's are {groups.names}")
    return Groups(np.array([*map(names.index, groups.names), -1])[groups.codes], list(names))


def read_subjects(table: Table, column: str) -> np.ndarray:
    """Each row's subject, in its first spelling. Leading zeros count: 007 is not 7."""
    indices, keys = _keys(table, column)
    row_keys = np.array(keys, dtype=object)[indices]
    unknown = [key in MISSING_VALUES for key in row_keys]
    table.refuse(column, unknown, "the subject is missing; give the row an id of its own")
    return table.cells[column].groupby(row_keys).transform("first").to_numpy(dtype=object)


def _keys(table: Table, column: str) -> tuple[np.ndarray, list[str]]:
    """Each row's index into the canonical keys of the column's distinct cells."""
    indices, cells = table.cells[column].factorize()
    return indices, [canonical(cell) for cell in cells]


def _binned(table: Table, column: str, edges: Sequence[float]) -> Groups:
    indices, keys = _keys(table, column)
    missing = np.array([key in MISSING_VALUES for key in keys])[indices]
    codes = np.searchsorted(edges, table.numbers(column, missing), side="right")
    names = [f"<{edges[0]:g}", *(f"{low:g} to <{high:g}" for low, high in pairwise(edges)), f"{edges[-1]:g}+"]
    return Groups(np.where(missing, -1, codes), names)


def _mapped(table: Table, column: str, members: Mapping[str, Sequence[str]]) -> Groups:
    unlisted = -2
    code_of = dict.fromkeys(MISSING_VALUES, -1)
    code_of |= {canonical(value): code for code, values in enumerate(members.values()) for value in values}
    indices, keys = _keys(table, column)
    codes = np.array([code_of.get(key, unlisted) for key in keys])[indices]
    listed = [value for values in members.values() for value in values]
    table.refuse(column, codes == unlisted, f"not among {listed}; correct the cell, or add the value")
    return Groups(codes, list(members))


def _as_spelt(table: Table, column: str) -> Groups:
    spellings: dict[str, list[str]] = {}
    counts = table.cells[column].value_counts()
    for cell, _ in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        if (key := canonical(cell)) not in MISSING_VALUES:
            spellings.setdefault(key, []).append(cell)
    if not spellings:
        raise UserError(f"{table.path}: column {column} has no values; fill it in or choose another")
    if len(spellings) > MAX_GROUPS:
        raise UserError(
            f"{table.path}: column {column} has {len(spellings):,} distinct values, over the limit of "
            f"{MAX_GROUPS} groups; cut it into bins or merge values with a map"
        )
    ordered = sorted(spellings, key=_natural_order)
    return _mapped(table, column, {spellings[key][0]: spellings[key] for key in ordered})


def _natural_order(key: str) -> list[str | int]:
    """Sorts `3-9` before `10-19`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d{1,18})", key))]
