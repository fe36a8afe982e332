"""CSV and TSV, as spreadsheets, databases and R write them."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

from fairray.data.problems import Problems, row_list
from fairray.data.tables.grid import LONG_CELL, MAX_CELL_BYTES, Grid, check_width, from_rows
from fairray.data.tables.header import SEARCHED_ROWS, Wanted, header_position, matches
from fairray.data.tables.spelling import has_word
from fairray.data.tables.title_rows import IMAGE_ENDINGS, check_titles
from fairray.errors import UserError

DELIMITERS = ",;\t|"
# Any number of spaces, as where columns are aligned.
SPACES = "  "
FEWEST_NAMED_ROWS = 3
ID_WORDS = (
    r"\w*id|idx|index|key|n|no|nr|num|number|row|case|record|sample|subject|patient|participant|study|mrn"
    r"|accession|name|file\w*|path|image|img|scan|code"
)


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    # The first rows, down to the header.
    top: list[list[str]]
    # How well it explains the file: wanted columns found, then rows that fit the header, then its width.
    fit: tuple[int, float, int]
    from_r: bool = False
    guessed_row_names: bool = False


def read_delimited(path: Path, lines: Iterator[str], wanted: Wanted, problems: Problems) -> Grid:
    # The limit belongs to the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_BYTES))
    first = list(islice(lines, 20 * SEARCHED_ROWS))
    sample = re.findall(".*\n?", "".join(first)[:MAX_CELL_BYTES])
    dialect = max(_dialects(sample, wanted), key=lambda each: each.fit)
    check_width(path, len(dialect.top[-1]))
    rows = _reader(sample, dialect.delimiter, from_r=dialect.from_r)
    check_titles(path, dialect.top, list(islice(rows, len(dialect.top), SEARCHED_ROWS)), wanted)
    grid = from_rows(dialect.top[-1], _rows(path, chain(first, lines), dialect, problems))
    warning = (
        f"The rows of {path.name} have one cell more than the header, so the first is taken for R's row "
        "name; if another column lacks its title, add that."
    )
    return replace(grid, semicolons=dialect.delimiter == ";", warnings=[warning] * dialect.guessed_row_names)


def _reader(lines: Iterable[str], delimiter: str, *, from_r: bool, strict: bool = False) -> Any:
    # R escapes a quote with a backslash, and leaves other backslashes as they are.
    lines = (line.replace('\\"', '""') for line in lines) if from_r else lines
    lines = (line.strip() + "\n" for line in lines) if delimiter == SPACES else lines
    return csv.reader(lines, delimiter=delimiter[0], strict=strict, skipinitialspace=delimiter != " ")


def _dialects(sample: list[str], wanted: Wanted) -> Iterator[_Dialect]:
    for delimiter in DELIMITERS:
        rows = list(islice(_reader(sample, delimiter, from_r=False), SEARCHED_ROWS))
        top = rows[: header_position(rows, wanted) + 1]
        header, width = top[-1], _width(top[-1])
        fitting = [not _is_ragged(row, width, len(header)) for row in rows if row]
        fit = (wanted.count_in(header), sum(fitting) / len(fitting) if len(header) > 1 else 0, len(header))
        from_r = _dialect_of_r(sample, delimiter, wanted)
        yield from_r if from_r and from_r.fit[0] >= fit[0] else _Dialect(delimiter, top, fit)
    # Spaces are everywhere, so they part cells only where no other delimiter could.
    start = sample[_count_lines(sample) :][:2]
    if "".join(start).startswith('"') or set(DELIMITERS).isdisjoint("".join(start)):
        yield from filter(None, (_dialect_of_r(sample, spaces, wanted) for spaces in (" ", SPACES)))


def _count_lines(sample: list[str]) -> int:
    """How many of the first lines are blank, or only count the rows."""
    return len(list(takewhile(re.compile(r"\s*\d*\s*").fullmatch, sample[:-1])))


def _dialect_of_r(sample: list[str], delimiter: str, wanted: Wanted) -> _Dialect | None:
    """`write.table` puts the header first, and may start each row with a name, for which it has no title.

    A header that lacks its last title looks much the same, and would move each column under its neighbour's.
    """
    above: list[list[str]] = [[]] * _count_lines(sample)
    header, *rows = islice(_reader(sample[len(above) :], delimiter, from_r=True), SEARCHED_ROWS)
    rows, found = list(filter(None, rows)), wanted.count_in(header)
    if len(header) < 2 or not all(header):
        return None
    if delimiter in (" ", SPACES) and set(map(len, rows)) == {len(header)}:
        return _Dialect(delimiter, [*above, header], (found, 1, 0), from_r=True)
    are_files = {len(row) == len(header) + 1 and row[0].lower().endswith(IMAGE_ENDINGS) for row in rows}
    if are_files == {True} and not has_word(header[0], ID_WORDS) and not matches("image", header):
        header = ["image", *header]
        return _Dialect(delimiter, [*above, header], (wanted.count_in(header), 1, len(header)), from_r=True)
    names = {row[0] for row in rows if len(row) == len(header) + 1 and re.fullmatch(r"\S*\d\S*", row[0])}
    # Where most last cells are blank, the rows merely end in a delimiter.
    if len(names) < len(rows) or sum(bool(row[-1].strip()) for row in rows) <= len(rows) / 2:
        return None
    are_rs_own = sample[len(above) + 1].startswith('"') and all(map(str.isdecimal, names))
    may_be_ids = has_word(header[0], ID_WORDS)
    if not are_rs_own and (may_be_ids or len(rows) < FEWEST_NAMED_ROWS):
        return None
    top = [*above, ["", *header]]
    return _Dialect(delimiter, top, (found, 1, len(header)), True, may_be_ids or not are_rs_own)


def _width(header: list[str]) -> int:
    """Without the blank titles that a trailing delimiter makes."""
    return max((position + 1 for position, title in enumerate(header) if title.strip()), default=0)


def _is_ragged(cells: list[str], fewest: int, most: int) -> bool:
    return len(cells) < fewest or any(map(str.strip, cells[most:]))


def _rows(
    path: Path, lines: Iterable[str], dialect: _Dialect, problems: Problems
) -> Iterator[tuple[int, list[str]]]:
    delimiter, header, number = dialect.delimiter, dialect.top[-1], len(dialect.top)
    width, most = _width(header), len(header)
    # A title above the header may have stray quotes, so only the rows below it are read strictly.
    list(islice(_reader(lines, delimiter, from_r=dialect.from_r), number))
    reader, last_line = _reader(lines, delimiter, from_r=dialect.from_r, strict=True), 0
    faults: dict[str, list[int]] = {}
    try:
        for number, cells in enumerate(reader, start=len(dialect.top) + 1):
            spans_lines, last_line = reader.line_num > last_line + 1, reader.line_num
            # Files that were joined end to end repeat their header.
            if not cells or (cells[-1] == header[-1] and most > 1 and cells[1:] == header[1:]):
                continue
            if not cells[0].strip() and not any(map(str.strip, cells)):
                continue
            if len(cells) != most and _is_ragged(cells, width, most):
                fault = (
                    f"{len(cells)} cell{'s' * (len(cells) > 1)} under a header of {width}; complete or "
                    f"remove the row, and quote text that holds {delimiter!r}"
                )
            elif spans_lines and _holds_whole_rows(cells, delimiter, width):
                fault = (
                    "a quoted cell holds what look like whole rows; look for an unpaired quote, or if the "
                    "cell is meant so, save the table as xlsx or Parquet"
                )
            else:
                yield number, cells if len(cells) == most else (cells + [""] * most)[:most]
                continue
            faults.setdefault(fault, []).append(number)
    except csv.Error as error:
        cause = LONG_CELL if "field limit" in str(error) else error
        raise UserError(f"{path}, row {number + 1}: {cause}; look for an unpaired quote") from None
    finally:
        for fault, numbers in faults.items():
            problems.add(f"{path}, {row_list(numbers)}: {fault}")


def _holds_whole_rows(cells: list[str], delimiter: str, width: int) -> bool:
    """Two stray quotes make one cell of all that lies between them. Prose has a space after its commas."""
    lines = [line for line in delimiter.join(cells).splitlines() if line]
    return min(width, len(lines)) > 1 and all(
        line.count(delimiter) - line.count(f"{delimiter} ") >= width - 1 for line in lines
    )
