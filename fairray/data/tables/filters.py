"""Columns that are made from part of another, and the filters that choose rows."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fairray.config.tables import Filter
from fairray.data.tables.columns import canonical_keys
from fairray.data.tables.missing import missing_among
from fairray.data.tables.spelling import canonical, may_be_one, number_in
from fairray.data.tables.table import InputTable
from fairray.errors import UserError, quoted

VALUES_SHOWN = 10
# Beyond this, the values are ids, and no misspellings.
MOST_COMPARISONS = 10_000


def part_of(cells: pd.Series, pattern: str) -> pd.Series:
    """Blank where nothing fits. Arrow's RE2 takes linear time, whatever the pattern."""
    text, whole = pc.replace_substring(pa.array(cells), "\\", "/"), f"(?s)^.*?({pattern}).*$"
    try:
        found = pc.replace_substring_regex(text, whole, r"\2" if re.compile(pattern).groups else r"\1")
        found = pc.if_else(pc.match_substring_regex(text, pattern), found, "")
    except pa.ArrowInvalid as error:
        raise UserError(f"cannot use the pattern {pattern!r} ({error}); write it in RE2's syntax") from None
    return pd.Series(pd.arrays.ArrowStringArray(found.cast(pa.large_string())), cells.index)


def passing(table: InputTable, column: str, rule: Filter, also_missing: Sequence[str]) -> np.ndarray:
    keys = canonical_keys(cells := table.cells[column])
    keep, exclude = (set(map(canonical, values or ())) for values in (rule.keep, rule.exclude))
    listed, present = keep | exclude, set(keys.cat.categories.tolist())
    if keep and not keep & present:
        raise UserError(
            f"{table.path}: no row has {sorted(keep)} in column {column}, which has "
            f"{quoted([cell[:40] for cell in cells.unique()[:VALUES_SHOWN]])}; correct the filter"
        )
    if absent := sorted(listed - present):
        table.warnings.append(f"The filter on {column} names {', '.join(absent)}, which no row has.")
    if len(listed) * len(present) <= MOST_COMPARISONS:
        near = [key for key in present - listed if any(may_be_one(key, own) for own in listed)]
        table.warn(keys.isin(near), f"Some values of {column} only resemble those that its filter names")
    passed = keys.isin((keep or present) - exclude).to_numpy()
    if rule.at_least is None and rule.below is None:
        return passed
    passed = passed & ~keys.isin(missing_among(column, present, also_missing)).to_numpy()
    values = keys.map(number_in).to_numpy(float)
    table.refuse(
        column, passed & ~np.isfinite(values), "not a number; write it like 42, or exclude the value"
    )
    low, high = (
        -np.inf if rule.at_least is None else rule.at_least,
        np.inf if rule.below is None else rule.below,
    )
    return passed & (values >= low) & (values < high)
