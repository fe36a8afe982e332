r"""The one reader of tables: manifests, and the predictions that `audit` takes.

A file's content decides its format. An ambiguous file is refused, with its row as a spreadsheet numbers it.

- CSV and TSV may have commas, semicolons, tabs or `|`, and be in UTF-8, UTF-16 or, with a warning,
  Windows-1252. They may have any line ends, quoted line breaks, empty rows, a repeated header, a title above
  the header, and a delimiter at the end of lines.
- R's `write.table` may have row names without a title, spaces as the delimiter, and `\"`. Unless the names
  are R's quoted numbers, a warning tells; if they could be the ids that the first title announces, the file
  is refused.
- Columns may be aligned with spaces, under a count of the rows. If the header is one title short, a first
  column of images is called `image`.
- xlsx may have titles, merged cells, stored results of formulas, and ids that a format such as `000` pads.
  Hidden rows are read too.
- Parquet and JSON Lines keep every digit of a number. `{"a": {"b": 1}}` has the column `a.b`.
- gzip, bz2, xz and zip may hold one table of any of these kinds.

A table with no header, or with several rows of titles, is refused.
Column names match whatever their case, spaces, `_` and `-`. Paths may have backslashes. Ids keep their
leading zeros. Numbers may have decimal commas, but a column that could hold thousands (`1,234`) or mixes both
marks is refused. As scores, `True` and `False` are 1 and 0. Last rows of totals or means are left out with a
warning, or refused if they could be cases.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fairray.data.problems import Problems, row_list
from fairray.data.tables.compressed import ZIP, unpacked
from fairray.data.tables.delimited import read_delimited
from fairray.data.tables.frames import Frame, Source
from fairray.data.tables.grid import LONG_CELL, MAX_CELL_BYTES, Grid
from fairray.data.tables.header import SEARCHED_ROWS, Wanted
from fairray.data.tables.json_lines import from_records, json_records
from fairray.data.tables.parquet import read_parquet
from fairray.data.tables.spelling import NUMBER
from fairray.data.tables.text import lines_of
from fairray.data.tables.totals import count_totals
from fairray.errors import UserError, quoted, shown

CELLS_SHOWN, RANGES_IN_A_WARNING = 5, 10
# The minus sign, and what East Asian keyboards type. NFKC would also make 102 of ten squared.
_PLAIN_DIGITS = {0x2212: "-"} | {ord(mark) + 0xFEE0: mark for mark in "0123456789+-.,"}
PARQUET = b"PAR1"
UNREAD_FORMS = {
    rb"\xd0\xcf\x11\xe0": "an old or encrypted workbook; save it as xlsx without a password, or as CSV",
    rb"\x1f\x8b|\xfd7zXZ|BZh[1-9]1AY": "compressed twice; unpack it",
    rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a": "packed with neither gzip, bz2, xz nor zip; unpack it",
    rb"(?s).{257}ustar(\x00|  \x00)": "a tar archive; unpack it, and name the table",
}


@dataclass(frozen=True)
class InputTable:
    """Cells as stripped text, indexed by the row number that a spreadsheet shows.

    `warnings` end up in a run's records, so they give rows' numbers in place of cells.
    """

    path: Path
    cells: pd.DataFrame
    problems: Problems = field(default_factory=Problems)
    # Where semicolons part the cells, a point may part thousands.
    semicolons: bool = False
    warnings: list[str] = field(default_factory=list)
    # The file's other columns, with all of its rows. One of them may be the patient.
    unused: pd.DataFrame = field(default_factory=pd.DataFrame)

    def with_unused(self) -> Self:
        unused = self.unused.drop(columns=list(self.cells), errors="ignore").reindex(self.cells.index)
        return replace(self, cells=pd.concat([self.cells, unused], axis=1))

    def with_rows(self, kept: np.ndarray) -> Self:
        return self if kept.all() else replace(self, cells=self.cells[kept])

    def refuse(self, column: str, bad: Iterable[bool], problem: str) -> None:
        """If any row is `bad`, report the problem, with the first few cells and the other rows' numbers."""
        rows = np.flatnonzero(np.asarray(bad, dtype=bool))
        if len(rows):
            numbers, cells = self.cells.index.to_numpy(), self.cells[column]
            first = ((numbers[row], cells.iloc[row][:80]) for row in rows[:CELLS_SHOWN])
            listed = ", ".join(f"row {number} ({quoted(repr(cell))})" for number, cell in first)
            if len(rows) > CELLS_SHOWN:
                listed += f", and {row_list(numbers[rows[CELLS_SHOWN:]])} ({len(rows):,} in all)"
            self.problems.add(f"{self.path}, column {column}, {listed}: {problem}")

    def warn(self, doubtful: Iterable[bool], warning: str) -> None:
        """If any row is `doubtful`, keep the warning, with the rows' numbers."""
        numbers = self.cells.index.to_numpy()[np.asarray(doubtful, dtype=bool)]
        if len(numbers):
            self.warnings.append(shown(f"{warning} ({row_list(numbers, RANGES_IN_A_WARNING)})."))

    def numbers(self, column: str, skipped: np.ndarray | None = None) -> np.ndarray:
        """The column as floats, with NaN in the rows that are `skipped`."""
        wanted = np.ones(len(self.cells), dtype=bool) if skipped is None else ~skipped
        text = self.cells[column]
        if text.str.contains(r"[^\x00-\x7f]").any():
            text = text.str.translate(_PLAIN_DIGITS)
        pointed = text.str.replace(",", ".")
        readable = wanted & pointed.str.fullmatch(NUMBER).to_numpy(bool)
        commas, points = (readable & text.str.contains(mark, regex=False).to_numpy(bool) for mark in ",.")
        thousands = pointed.str.fullmatch(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}").to_numpy(bool)
        if commas.any() and points.any():
            self.refuse(column, min(points, commas, key=np.sum), "mixes decimal points and commas; use one")
        elif thousands[marked := commas | (points & self.semicolons)].all():
            self.refuse(column, marked, "decimals or thousands? Write it like 1234, or like 1.2340")
        # Arrow rounds correctly where pandas' parser may not, which matters at a threshold.
        values = np.asarray(pa.array(pointed.where(readable, "nan")).cast(pa.float64()))
        self.refuse(column, wanted & ~np.isfinite(values), "not a number; write it like 0.5 or 42")
        return values

    def scores(self, column: str) -> np.ndarray:
        """Like `numbers`, but a model's decisions will do too: True is 1 and False is 0."""
        cells = self.cells[column]
        lowered = cells.str.lower()
        digits = cells.mask(lowered == "true", "1").mask(lowered == "false", "0")
        return replace(self, cells=digits.to_frame(column)).numbers(column)


def read_table(
    path: Source,
    columns: Sequence[str] = (),
    optional: Sequence[str] = (),
    *,
    sheet: str | None = None,
    problems: Problems | None = None,
) -> InputTable:
    """Read the named columns, or all, of a table. Its content decides the format, and not its name."""
    wanted, problems = Wanted(columns, optional), problems or Problems()
    if isinstance(path, Frame):
        return chosen_columns(Path(path.name), path.grid(), wanted, problems)
    try:
        table = chosen_columns(path, grid := _read(path, wanted, sheet, problems), wanted, problems)
    except OSError as error:
        raise UserError(f"{path}: cannot read the table: {error.strerror or error}") from None
    except MemoryError:
        raise UserError(f"{path}: the table does not fit into memory; keep fewer rows") from None
    # The caption of a total may stand in a column that is not read, or that has no title.
    used = wanted.locate(path, titles := grid.columns.column_names).values()
    first = [place for place in range(len(titles))[:2] if place not in used]
    count = count_totals(path, table.cells.join(_texts(grid, dict(enumerate(first)))))
    is_total = np.arange(len(table.cells)) >= len(table.cells) - count
    table.warn(is_total, f"What looks like a total at the end of {path.name} is left out")
    return table.with_rows(~is_total)


def _read(path: Path, wanted: Wanted, sheet: str | None, problems: Problems) -> Grid:
    with path.open("rb") as file:
        # Parquet may hold the images too, so it is not read whole.
        if file.read(len(PARQUET)) == PARQUET:
            return read_parquet(path, path, wanted)
    content = unpacked(path)
    if form := next((form for mark, form in UNREAD_FORMS.items() if re.match(mark, content)), None):
        raise UserError(f"{path}: this file is {form}")
    if content.startswith(PARQUET):
        return read_parquet(path, pa.py_buffer(content), wanted)
    if content.startswith(ZIP):
        # openpyxl takes a while to import.
        from fairray.data.tables.workbook import read_workbook

        return read_workbook(path, content, wanted, sheet, problems)
    lines = lines_of(path, content)
    first = list(islice(lines, SEARCHED_ROWS))
    if re.match(r"\s*\[\s*\{", start := "".join(first)):
        raise UserError(f"{path}: this is one JSON list; write JSON Lines, with an object on each line")
    if re.match(r'((#|//|```).*\n)*\s*\{\s*["}]', start):
        return from_records(path, json_records(path, chain(first, lines), problems), wanted)
    return read_delimited(path, chain(first, lines), wanted, problems)


def chosen_columns(path: Path, grid: Grid, wanted: Wanted, problems: Problems) -> InputTable:
    """Each under the name by which it is wanted."""
    if not len(grid.numbers):
        raise UserError(f"{path}: the table has no rows")

    places, every = (each.locate(path, grid.columns.column_names) for each in (wanted, Wanted()))
    unused = _texts(grid, {title: place for title, place in every.items() if place not in places.values()})
    table = InputTable(path, _texts(grid, places), problems, grid.semicolons, list(grid.warnings), unused)
    for name, cells in table.cells.items():
        table.refuse(name, pc.binary_length(pa.array(cells)).to_numpy() > MAX_CELL_BYTES, LONG_CELL)
    return table


def _texts(grid: Grid, places: Mapping[Any, int]) -> pd.DataFrame:
    columns = {name: _as_text(grid.columns.column(place)) for name, place in places.items()}
    return pd.DataFrame(columns, index=grid.numbers, copy=False)


def _as_text(values: pa.ChunkedArray) -> pd.arrays.ArrowStringArray:
    if pa.types.is_floating(values.type):
        # A float32 printed as such would read back as a slightly different float64.
        values = values.cast(pa.float64())
        # pandas makes floats of a column of ids that has a blank, and long ones would print with an exponent.
        whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**53))
        digits = pc.if_else(whole, values, 0.0).cast(pa.int64()).cast(pa.string())
        values = pc.if_else(whole, digits, values.cast(pa.string()))
    text = pc.utf8_trim_whitespace(values.cast(pa.large_string()).combine_chunks().fill_null(""))
    # Searching all the bytes at once is far faster than replacing in each cell.
    has_returns = b"\r" in text.buffers()[2].to_pybytes()
    return pd.arrays.ArrowStringArray(pc.replace_substring(text, "\r\n", "\n") if has_returns else text)
