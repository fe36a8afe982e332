"""An xlsx workbook, read as its owner sees it: padded ids, merged cells, and the results of formulas."""

import datetime
import io
import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils import range_boundaries
from openpyxl.utils.escape import unescape

from fairray.data.expansion import check_expansion
from fairray.data.problems import Problems, row_list
from fairray.data.tables.grid import Grid, from_rows
from fairray.data.tables.header import SEARCHED_ROWS, Wanted, header_position
from fairray.data.tables.title_rows import check_titles
from fairray.errors import UserError, quoted

EXCEL_ROWS, EXCEL_DIGITS = 2**20, 15
# While it streams a sheet, openpyxl tells neither of merged cells nor whether there are formulas.
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_FORMULA = re.compile(rb"<(?:\w+:)?f[ >/]")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, SyntaxError, LookupError, TypeError, ValueError, OSError)


def read_workbook(path: Path, content: bytes, wanted: Wanted, name: str | None, problems: Problems) -> Grid:
    try:
        check_expansion(
            path, sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).filelist)
        )
        with warnings.catch_warnings(action="ignore"):
            sheet = _choose(path, _sheets(content, results=True), wanted, name)
            top, below = _first_rows(sheet, wanted)
            check_titles(path, top, below, wanted)
            markup = sheet._get_source().read()
            if _FORMULA.search(markup):
                formulas = _sheets(content, results=False)[sheet.title]
                if rows := list(_uncomputed(sheet, formulas, len(top), wanted.locate(path, top[-1]))):
                    problems.add(
                        f"{path}, {row_list(rows)}: a formula has no stored result; open the workbook and "
                        "save it"
                    )
            return from_rows(top[-1], _rows(path, sheet, len(top), len(top[-1]), _MERGED.findall(markup)))
    except UserError:
        raise
    except _DAMAGE:
        raise UserError(f"{path}: not a whole xlsx workbook; save the table as xlsx or CSV") from None


def _sheets(content: bytes, *, results: bool) -> dict[str, Any]:
    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=results, keep_links=False)
    for sheet in book.worksheets:
        # Some writers state too small a size, which would cut rows off.
        sheet.reset_dimensions()
    return {sheet.title: sheet for sheet in book.worksheets}


def _choose(path: Path, sheets: dict[str, Any], wanted: Wanted, name: str | None) -> Any:
    if name:
        if name not in sheets:
            raise UserError(f"{path}: no sheet {name!r}; set data.sheet to one of {quoted(list(sheets))}")
        return sheets[name]
    headers = {title: _first_rows(sheet, wanted)[0][-1] for title, sheet in sheets.items()}
    counts = {title: wanted.count_in(header) for title, header in headers.items() if any(header)}
    best = [title for title, count in counts.items() if count == max(counts.values())] or list(sheets)[:1]
    if len(best) > 1 and counts[best[0]] >= len(set(wanted.required)):
        raise UserError(
            f"{path}: each of the sheets {quoted(best)} could be the table; name one (data.sheet in a job, "
            "--sheet for init and audit), or save it as a file of its own"
        )
    return sheets[best[0]]


def _first_rows(sheet: Any, wanted: Wanted) -> tuple[list[list[str]], list[list[str]]]:
    """Those down to the header, and some below it."""
    rows = [list(map(_as_text, row)) for row in islice(sheet.iter_rows(), SEARCHED_ROWS)] or [[]]
    return rows[: (end := header_position(rows, wanted) + 1)], rows[end:]


def _uncomputed(sheet: Any, formulas: Any, header_row: int, used: dict[str, int]) -> Iterator[int]:
    for results, written in zip(*(of.iter_rows(header_row + 1) for of in (sheet, formulas)), strict=True):
        cells = [(results[place], written[place]) for place in used.values() if place < len(written)]
        yield from {
            own.row for of, own in cells if (own.data_type, of.data_type, of.value) == ("f", "n", None)
        }


def _rows(
    path: Path, sheet: Any, header_row: int, width: int, merged: list[bytes]
) -> Iterator[tuple[int, list[str]]]:
    starting = defaultdict(list)
    for left, top, right, bottom in map(range_boundaries, map(bytes.decode, merged)):
        starting[top].append((range(left - 1, min(right, width)), bottom))
    # For a column in a merged range: the range's last row, and its text.
    spread: dict[int, tuple[int, str]] = {}
    for number, row in enumerate(sheet.iter_rows(header_row + 1, max_col=width), start=header_row + 1):
        if number > EXCEL_ROWS:
            raise UserError(f"{path}: over a workbook's limit of {EXCEL_ROWS:,} rows; save it as CSV")
        cells = list(map(_as_text, row))
        for places, bottom in starting.pop(number, ()):
            spread |= dict.fromkeys(places, (bottom, cells[places[0]]))
        if any(map(str.strip, cells)):
            texts = {place: text for place, (bottom, text) in spread.items() if number <= bottom}
            yield number, [texts.get(place, cell) for place, cell in enumerate(cells)]


def _as_text(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, str):
        return unescape(value or "")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime):
        return value.isoformat(sep=" ").removesuffix(" 00:00:00")
    if not isinstance(value, int | float) or value % 1:
        return str(value)
    if abs(value) >= 10**EXCEL_DIGITS:
        # Excel has dropped digits, and this spelling is refused as an id.
        return f"{value:.{EXCEL_DIGITS - 1}E}"
    padded = re.fullmatch(r"0+", cell.number_format or "")
    return f"{int(value):0{len(padded[0]) if padded else 1}d}"
