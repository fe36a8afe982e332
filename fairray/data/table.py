"""The one reader of tables: manifests, and the predictions that `audit` takes."""

import csv
import difflib
import io
import json
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fairray.errors import UserError

DELIMITERS = ",;\t"
HEADER_SEARCH_ROWS = 20
PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class Table:
    """Cells as stripped text, indexed by the row number that a spreadsheet shows."""

    path: Path
    cells: pd.DataFrame
    decimal_comma: bool = False

    def refuse(self, column: str, bad: Iterable[bool], problem: str) -> None:
        """If any row is `bad`, raise an error that names the first few."""
        values = self.cells[column][np.asarray(bad, dtype=bool)]
        if len(values):
            shown = ", ".join(f"row {row} ({cell[:80]!r})" for row, cell in values[:PROBLEMS_SHOWN].items())
            more = f" and {len(values) - PROBLEMS_SHOWN:,} more" if len(values) > PROBLEMS_SHOWN else ""
            raise UserError(f"{self.path}, column {column}, {shown}{more}: {problem}")

    def numbers(self, column: str, missing: np.ndarray | None = None) -> np.ndarray:
        """The column as floats, with NaN in the rows that are `missing`."""
        text = self.cells[column]
        if self.decimal_comma and text.str.contains(",").any():
            self.refuse(column, text.str.contains(".", regex=False), "mixes decimal points and commas")
            text = text.str.replace(",", ".")
        missing = np.zeros(len(text), dtype=bool) if missing is None else missing
        readable = np.isfinite(pd.to_numeric(text, errors="coerce").to_numpy(dtype=float))
        self.refuse(column, ~readable & ~missing, "not a number; write it like 0.5 or 42")
        # NumPy rounds correctly where pandas' parser may not, which matters at a threshold.
        return np.where(missing, "nan", text.to_numpy(dtype=object)).astype(float)


def read_table(path: Path, columns: Sequence[str], optional: Sequence[str] = ()) -> Table:
    """Read the named columns of a CSV or Parquet file, whatever the case and spacing of its header."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: cannot read the table: {error.strerror}") from None
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise UserError(f"{path}: this is a workbook or an archive; save the table as CSV (UTF-8) or Parquet")
    table = (_read_parquet if content.startswith(b"PAR1") else _read_csv)(path, content, columns, optional)
    if table.cells.empty:
        raise UserError(f"{path}: the table has a header and no rows")
    return table


def fold(text: str) -> str:
    """Text without the differences that people do not mean: case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _read_parquet(path: Path, content: bytes, columns: Sequence[str], optional: Sequence[str]) -> Table:
    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        header = file.schema_arrow.names
        cells = {}
        for name, position in _locate(path, header, columns, optional).items():
            values = file.read([header[position]])[0]
            # A float32 printed as such would read back as a slightly different float64.
            values = values.cast(pa.float64()) if pa.types.is_floating(values.type) else values
            cells[name] = values.cast(pa.string()).fill_null("").to_pandas().str.strip()
    except pa.ArrowException as error:
        raise UserError(f"{path}: cannot read this Parquet file: {error}") from None
    return Table(path, pd.DataFrame(cells).rename(index=lambda row: row + 1))


def _read_csv(path: Path, content: bytes, columns: Sequence[str], optional: Sequence[str]) -> Table:
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text; save the table as CSV (UTF-8)") from None
    delimiter, header_row, header = _find_header(text, columns)
    positions = _locate(path, header, columns, optional)
    width = max(position for position, name in enumerate(header) if name.strip()) + 1
    rows, number = {}, 0
    try:
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, strict=True, skipinitialspace=True
        )
        for number, record in enumerate(reader, start=1):
            if number <= header_row or not "".join(record).strip():
                continue
            if len(record) < width or "".join(record[len(header) :]).strip():
                raise UserError(
                    f"{path}, row {number}: {len(record)} cells under a header of {width}; "
                    f"complete or remove the row, and quote text that holds {delimiter!r}"
                )
            rows[number] = [record[position].strip() for position in positions.values()]
    except csv.Error as error:
        raise UserError(f"{path}, row {number + 1}: {error}; look for an unpaired quote") from None
    cells = pd.DataFrame(list(rows.values()), index=list(rows), columns=list(positions), dtype=str)
    return Table(path, cells, decimal_comma=delimiter != ",")


def _find_header(text: str, columns: Sequence[str]) -> tuple[str, int, list[str]]:
    """The delimiter and the row that name most of `columns`: a title may stand above the header."""
    wanted = set(map(fold, columns))
    start = text[: csv.field_size_limit()]
    candidates = [
        (delimiter, number, record)
        for delimiter in DELIMITERS
        for number, record in enumerate(
            islice(
                csv.reader(io.StringIO(start, newline=""), delimiter=delimiter, skipinitialspace=True),
                HEADER_SEARCH_ROWS,
            ),
            start=1,
        )
    ]
    return max(
        candidates,
        key=lambda found: (len(wanted.intersection(map(fold, found[2]))), -found[1], len(found[2])),
        default=(",", 1, []),
    )


def _locate(path: Path, header: list[str], columns: Sequence[str], optional: Sequence[str]) -> dict[str, int]:
    positions = {}
    for name in (*columns, *optional):
        found = [position for position, title in enumerate(header) if title == name]
        found = found or [position for position, title in enumerate(header) if fold(title) == fold(name)]
        if len(found) > 1:
            raise UserError(f"{path}: {len(found)} columns are called {name!r}; rename all but one")
        if found:
            positions[name] = found[0]
        elif name in columns:
            close = difflib.get_close_matches(name, header, n=1)
            hint = (
                f"did you mean {close[0]!r}?" if close else f"its columns are {[h[:40] for h in header[:30]]}"
            )
            raise UserError(f"{path}: no column {name!r}; {hint}")
    return positions
