"""Adds another table's columns to the manifest's rows, by keys. It never adds a row."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fairray.config.tables import Join
from fairray.data.groups import MISSING_NAME
from fairray.data.tables.columns import canonical_codes
from fairray.data.tables.missing import MISSING_VALUES
from fairray.data.tables.table import InputTable
from fairray.errors import UserError, quoted, shown

KEYS_SHOWN = 10
NO_ROW = -1


@dataclass(frozen=True)
class JoinedTable(InputTable):
    """`origins` has each joined column's file, and by the manifest's row numbers, its own."""

    origins: Mapping[str, tuple[Path, pd.Series]] = field(default_factory=dict)

    def refuse(self, column: str, bad: Iterable[bool], problem: str) -> None:
        """A cell is to be corrected in the table that it came from."""
        bad = np.asarray(bad, dtype=bool)
        if column in self.origins and bad.any():
            path, numbers = self.origins[column]
            theirs = numbers.loc[self.cells.index].to_numpy()
            numbers, first = np.unique(theirs[bad & (theirs != NO_ROW)], return_index=True)
            cells = self.cells[[column]][bad & (theirs != NO_ROW)].iloc[first].set_axis(numbers)
            InputTable(path, cells, self.problems).refuse(column, np.ones(len(cells)), problem)
            bad = bad & (theirs == NO_ROW)
            problem = f"{path.name} gives it no value; add or correct its row there"
        super().refuse(column, bad, problem)


def join(
    table: JoinedTable, other: InputTable, settings: Join, active: np.ndarray
) -> tuple[JoinedTable, np.ndarray, dict[str, Any]]:
    """The wider table, its unmatched rows, and a summary that names keys, so that only `check` may show it.

    Only the `active` rows are counted or objected to. A cell that has no partner is missing, not blank.
    """
    ours, theirs = _key_codes(table, other, settings.keys)
    sizes = np.bincount(theirs, minlength=ours.max() + 1)[ours] * (ours > 0)
    matched = sizes > 0
    if active.any() and not matched[active].any():
        raise UserError(
            f"{other.path} has none of the keys of {table.path}: there they are like "
            f"{_named(other, settings.keys.values(), 0)}, and here like "
            f"{_named(table, settings.keys, active.argmax())}; check the join's keys, and leading zeros"
        )

    def partners(rows: pd.Series) -> np.ndarray:
        """For each of our rows, the one among the other table's `rows` that has its key."""
        return np.where(matched, rows.set_axis(theirs[rows]).reindex(ours, fill_value=NO_ROW), NO_ROW)

    first = partners(pd.Series(np.unique(theirs, return_index=True)[1]))
    cells, origins, conflicting = {}, dict(table.origins), np.zeros_like(active)
    # A column at a time: a patient's race may be clear although each admission has another age.
    for column in (column for column in other.cells if column not in table.cells):
        partner = first
        if sizes.max() > 1:
            values = pd.DataFrame({"key": theirs, "value": _codes(other.cells[column])})
            distinct = values.drop_duplicates()
            torn = active & matched & np.isin(ours, distinct.key[distinct.key.duplicated()])
            if settings.repeated == "stop" and torn.any():
                table.problems.add(_conflict(other, settings, column, distinct, pd.unique(ours[torn])))
            partner, conflicting = partners(_settled(values, settings.repeated)), conflicting | torn
        cells[column] = other.cells[column].array.take(partner, allow_fill=True, fill_value=MISSING_NAME)
        origins[column] = (
            other.path,
            pd.Series(np.append(other.cells.index, NO_ROW)[partner], table.cells.index),
        )
    for column in set(other.cells) & set(table.cells) - {*settings.keys, *settings.keys.values()}:
        own, others = np.split(_codes(table.cells[column], other.cells[column]), [len(ours)])
        warning = f"{other.path.name} also has {column}, with other values; the earlier table's are used"
        table.warn(active & matched & (own != others[first]), warning)

    unmatched, repeated = active & ~matched, active & (sizes > 1) & ~conflicting
    summary: dict[str, Any] = {"table": other.path.name, "rows": len(theirs)}
    summary["unused_rows"] = int((~np.isin(theirs, ours[matched])).sum())
    fate = "are skipped" if settings.unmatched == "skip" else "lack its values"
    for kind, rows, warning in (
        ("unmatched", unmatched, f"no row for {{}} {fate}"),
        ("repeated", repeated, ""),
        ("conflicting", conflicting, f"rows that disagree for {{}} follow repeated: {settings.repeated}"),
    ):
        keys = np.flatnonzero(rows)[~pd.Series(ours[rows]).duplicated()]
        named = [shown(_named(table, settings.keys, row)) for row in keys[:KEYS_SHOWN]]
        summary[kind] = {"keys": len(keys), "rows": int(rows.sum()), "first_keys": named}
        if warning:
            counted = f"{len(keys):,} key{'s' * (len(keys) > 1)}, whose {rows.sum():,} rows"
            table.warn(rows, f"{other.path.name} has {warning.format(counted)}")
    if settings.unmatched == "stop":
        InputTable.refuse(table, min(settings.keys), unmatched, f"{other.path} has no such key; add its row")
    unused = {
        title: of.array.take(first, allow_fill=True, fill_value="") for title, of in other.unused.items()
    }
    table.warnings.extend(other.warnings)
    table = replace(
        table,
        cells=table.cells.assign(**cells),
        unused=pd.DataFrame(unused, table.cells.index).assign(**table.unused),
        origins=origins,
        semicolons=table.semicolons or other.semicolons,
    )
    return table, unmatched, summary


def _codes(*columns: pd.Series) -> np.ndarray:
    """For the columns end to end: equal for cells that mean the same."""
    return canonical_codes(pd.concat(columns))[0]


def _key_codes(table: InputTable, other: InputTable, keys: Mapping[str, str]) -> list[np.ndarray]:
    """For each table's rows: equal for equal keys, and 0 for a key that lacks a part."""
    combined, is_whole = np.array(0), np.array(True)
    for ours, theirs in keys.items():
        codes, distinct = canonical_codes(pd.concat([table.cells[ours], other.cells[theirs]]))
        combined = pd.factorize(combined * len(distinct) + codes)[0]
        is_whole = is_whole & ~distinct.isin(MISSING_VALUES)[codes]
    return np.split((combined + 1) * is_whole, [len(table.cells)])


def _settled(values: pd.DataFrame, rule: str) -> pd.Series:
    """The row to take for each key; none if its values disagree and the `rule` does not choose."""
    if rule in ("first", "last"):
        return values.drop_duplicates("key", keep=rule).index.to_series()
    if rule == "commonest":
        counts = values.groupby(["key", "value"]).key.transform("size")
        values = values[counts == counts.groupby(values.key).transform("max")]
    return values.drop_duplicates().drop_duplicates("key", keep=False).index.to_series()


def _named(table: InputTable, columns: Iterable[str], row: Any) -> str:
    return ", ".join(f"{column} {quoted(repr(table.cells[column].iloc[row][:80]))}" for column in columns)


def _conflict(
    other: InputTable, settings: Join, column: str, distinct: pd.DataFrame, keys: np.ndarray
) -> str:
    described = []
    for key in keys[:3]:
        rows = distinct.index[distinct.key == key][:3]
        cells = other.cells[column].iloc[rows].items()
        values = " and ".join(f"{quoted(repr(cell[:80]))} (row {number})" for number, cell in cells)
        described.append(f"{_named(other, settings.keys.values(), rows[0])} has {column} {values}")
    return (
        f"{other.path}: rows disagree for {len(keys):,} of its keys: {'; '.join(described)}. Correct them, "
        "add a key, or give this join repeated: commonest, first, last or missing"
    )
