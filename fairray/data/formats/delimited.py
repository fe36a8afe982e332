"""CSV and TSV, as spreadsheets and databases write them."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

import pandas as pd

from fairray.data.formats.cells import LONG_CELL, MAX_CELL_BYTES, MAX_COLUMNS, Row, from_rows
from fairray.data.formats.header import SEARCHED_ROWS, Wanted, check_above, header_position
from fairray.data.formats.text import bounded_lines
from fairray.data.problems import Problems, row_list
from fairray.errors import UserError

DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    # The first rows, down to the header.
    top: list[list[str]]
    header_lines: int
    # How well it explains the file: wanted columns found, then rows as wide as the header, then that width.
    fit: tuple[int, float, int]


def read_delimited(path: Path, file: TextIO, wanted: Wanted, problems: Problems) -> tuple[pd.DataFrame, str]:
    """The cells, and the delimiter."""
    # The limit belongs to the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_BYTES))
    start = file.read(MAX_CELL_BYTES)
    layout = max((_layout(start, delimiter, wanted) for delimiter in DELIMITERS), key=lambda each: each.fit)
    if len(layout.top[-1]) > MAX_COLUMNS:
        raise UserError(f"{path}: over the limit of {MAX_COLUMNS:,} columns; keep those that you need")
    positions = wanted.locate(path, layout.top[-1])
    check_above(path, layout.top)
    file.seek(0)
    lines = islice(bounded_lines(path, file), layout.header_lines, None)
    rows = _rows(path, lines, layout, list(positions.values()), problems)
    return from_rows(path, list(positions), rows), layout.delimiter


def _layout(start: str, delimiter: str, wanted: Wanted) -> _Layout:
    reader = csv.reader(io.StringIO(start, newline=""), delimiter=delimiter, skipinitialspace=True)
    found = [(row[: MAX_COLUMNS + 1], reader.line_num) for row in islice(reader, SEARCHED_ROWS)] or [([], 0)]
    position = header_position([row for row, _ in found], wanted)
    header, lines = found[position]
    widths = Counter(len(row) for row, _ in found if row)
    regular = widths[len(header)] / widths.total() if len(header) > 1 else 0
    top = [row for row, _ in found[: position + 1]]
    return _Layout(delimiter, top, lines, (wanted.count_in(header), regular, len(header)))


def _rows(
    path: Path, lines: Iterable[str], layout: _Layout, positions: list[int], problems: Problems
) -> Iterator[Row]:
    delimiter, header, number = layout.delimiter, layout.top[-1], len(layout.top)
    width = max((position + 1 for position, title in enumerate(header) if title.strip()), default=0)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    ragged: dict[int, list[int]] = {}
    merged, line = [], 0
    try:
        for number, record in enumerate(reader, start=len(layout.top) + 1):
            spans_lines, line = reader.line_num > line + 1, reader.line_num
            # Files that were joined end to end repeat their header.
            if not any(map(str.strip, record)) or _is_header(record, header):
                continue
            if len(record) < width or any(map(str.strip, record[len(header) :])):
                ragged.setdefault(len(record), []).append(number)
            elif spans_lines and _holds_whole_rows(record, delimiter, width):
                merged.append(number)
            else:
                yield number, [record[position] for position in positions]
    except csv.Error as error:
        cause = LONG_CELL if "field limit" in str(error) else error
        raise UserError(f"{path}, row {number + 1}: {cause}; look for an unpaired quote") from None
    finally:
        for count, numbers in ragged.items():
            problems.add(
                f"{path}, {row_list(numbers)}: {count} cell{'s' * (count > 1)} under a header of {width}; "
                f"complete or remove the row, and quote text that holds {delimiter!r}"
            )
    if merged:
        problems.add(
            f"{path}, {row_list(merged)}: a quoted cell holds what look like whole rows; look for an "
            "unpaired quote, or if the cell is meant so, save the table as xlsx or Parquet"
        )


def _is_header(record: list[str], header: list[str]) -> bool:
    return len(header) > 1 and record[-1] == header[-1] and record[1:] == header[1:]


def _holds_whole_rows(record: list[str], delimiter: str, width: int) -> bool:
    """Two stray quotes make one cell of all that lies between them. Prose has a space after its commas."""
    lines = [line for line in delimiter.join(record).splitlines() if line]
    return min(width, len(lines)) > 1 and all(
        line.count(delimiter) - line.count(f"{delimiter} ") >= width - 1 for line in lines
    )
