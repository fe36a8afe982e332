"""Rows that are JSON objects."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fairray.config import flatten
from fairray.data.problems import Problems, row_list
from fairray.data.tables.grid import ROWS_AT_ONCE, Grid, check_width
from fairray.data.tables.header import Wanted
from fairray.errors import UserError

ONE_OBJECT = "not one JSON object with each key once"
Record = tuple[int, dict[str, Any]]


def json_records(path: Path, lines: Iterable[str], problems: Problems) -> Iterator[Record]:
    broken = []
    for number, line in enumerate(lines, start=1):
        if (record := parse_object(line)) is not None:
            yield number, record
        elif line.strip():
            broken.append(number)
    if broken:
        problems.add(f"{path}, {row_list(broken)}: {ONE_OBJECT}; JSON Lines has an object on each line")


def parse_object(text: str) -> dict[str, Any] | None:
    """Numbers keep their spelling, and `{"a": {"b": 1}}` has the key `a.b`. None if it is no object."""
    try:
        record = _DECODER.decode(text)
        return flatten(record) if dict in map(type, dict.values(record)) else record
    except (ValueError, TypeError, RecursionError):
        return None


def from_records(path: Path, records: Iterator[Record], wanted: Wanted) -> Grid:
    """A key that a record lacks is a blank cell."""
    titles, numbers, tables = dict[str, None](), list[int](), [pa.table({})]

    def cell(number: int, title: str, value: Any) -> str:
        if isinstance(value, list) and value and wanted.count_in([title]):
            raise UserError(f"{path}, row {number}: {title} holds a list; give it one value")
        return str(value).lower() if isinstance(value, bool) else value if isinstance(value, str) else ""

    while some := list(islice(records, ROWS_AT_ONCE)):
        numbers += [number for number, _ in some]
        titles |= {title: None for _, record in some for title in record}
        check_width(path, len(titles))
        columns = {title: [cell(n, title, record.get(title)) for n, record in some] for title in titles}
        tables.append(pa.table(columns))
    return Grid(pa.concat_tables(tables, promote_options="default"), np.array(numbers))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return record


_DECODER = json.JSONDecoder(
    parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=_without_repeats
)
