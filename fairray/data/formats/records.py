"""Tables whose rows name their own columns: JSON Lines, and the samples of shards."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from fairray.config import flatten
from fairray.data.formats.cells import MAX_COLUMNS, Row, from_rows
from fairray.data.formats.header import Wanted
from fairray.data.formats.text import bounded_lines
from fairray.data.problems import Problems, row_list
from fairray.errors import UserError

Records = Callable[[], Iterable[tuple[int, dict[str, Any]]]]
ONE_OBJECT = "not one JSON object with each key once"


def read_json_lines(path: Path, file: TextIO, wanted: Wanted, problems: Problems) -> pd.DataFrame:
    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        file.seek(0)
        broken = []
        for number, line in enumerate(bounded_lines(path, file), start=1):
            if (record := parse_object(line)) is not None:
                yield number, record
            elif line.strip():
                broken.append(number)
        if broken:
            problems.add(f"{path}, {row_list(broken)}: {ONE_OBJECT}; JSON Lines has an object on each line")

    return from_records(path, records, wanted)


def parse_object(text: str) -> dict[str, Any] | None:
    """Numbers keep their spelling, and `{"a": {"b": 1}}` has the key `a.b`. None if it is no object."""
    try:
        record = _DECODER.decode(text)
        if not isinstance(record, dict):
            return None
        return flatten(record) if dict in map(type, record.values()) else record
    except (ValueError, RecursionError):
        return None


def from_records(path: Path, records: Records, wanted: Wanted) -> pd.DataFrame:
    """A key that a record lacks is a blank cell; one that all records lack is no column."""
    names = wanted.names or list(dict.fromkeys(key for _, record in records() for key in record))
    titles: dict[str, None] = {}
    found: set[str] = set()

    @lru_cache(maxsize=1024)
    def keys_among(keys: tuple[str, ...]) -> list[str | None]:
        positions = Wanted(optional=names).locate(path, keys)
        found.update(positions)
        if len(titles) < MAX_COLUMNS:
            titles.update(dict.fromkeys(keys))
        return [keys[positions[name]] if name in positions else None for name in names]

    def cell(number: int, key: str | None, value: Any) -> str:
        if isinstance(value, list | dict) and value and wanted.names:
            raise UserError(f"{path}, row {number}: {key} holds a list; give it one value")
        return str(value).lower() if isinstance(value, bool) else ""

    def rows() -> Iterator[Row]:
        for number, record in records():
            pairs = ((key, record.get(key)) for key in keys_among(tuple(record)))  # type: ignore[arg-type]
            yield number, [value if type(value) is str else cell(number, key, value) for key, value in pairs]

    if len(names) > MAX_COLUMNS:
        raise UserError(f"{path}: over the limit of {MAX_COLUMNS:,} columns; keep those that you need")
    cells = from_rows(path, names, rows())
    if absent := [name for name in wanted.required if name not in found]:
        Wanted(absent).locate(path, list(titles))
    return cells[[name for name in names if name in found]]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError("a key is given twice")
    return record


_DECODER = json.JSONDecoder(
    parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=_without_repeats
)
