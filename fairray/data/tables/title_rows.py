"""Tells titles from data by the cells below them, so that neither is silently read as the other."""

import re
from collections.abc import Sequence
from itertools import takewhile, zip_longest
from pathlib import Path

from fairray.data.images.decoding import IMAGE_SUFFIXES
from fairray.data.problems import row_list
from fairray.data.tables.header import Wanted
from fairray.data.tables.missing import MISSING_VALUES, says_no_answer
from fairray.data.tables.spelling import canonical
from fairray.errors import UserError

Rows = Sequence[Sequence[str]]
MOST_TITLE_ROWS = 4
IMAGE_ENDINGS = tuple(f".{suffix}" for suffix in IMAGE_SUFFIXES)
# The shapes of a file's name, and of any run of digits.
_FILE, _DIGITS = "0.file", "0"


def check_titles(path: Path, top: Rows, below: Rows, wanted: Wanted) -> None:
    """`top` ends with the header, and `below` are the next rows."""
    header, at = top[-1], len(top)
    # Files that were joined end to end repeat their header.
    rows = {n: row for n, row in enumerate(below, at + 1) if any(row) and (row[1:] or row) != header[1:]}
    shapes = [list(map(_shape, row)) for row in rows.values()]
    own, named = list(map(_shape, header)), wanted.count_in(header)
    titles, data = _kinds(own, shapes)
    is_numbered = [title.strip() for title in header] == list(map(str, range(len(header))))
    if _FILE in data or not (named or titles or is_numbered or 2 * len(data) <= sum(map(bool, own))):
        raise UserError(
            f"{path}: the header is missing, as row {at} looks like the rows below it; add a row above it "
            "with a title for each column"
        )

    body = shapes[min(MOST_TITLE_ROWS, len(shapes) // 2) :]
    more = list(takewhile(lambda each: _are_titles(each[1], body), zip(rows, shapes, strict=True)))
    numbers = [at, *(number for number, _ in more)]
    # A title that spans two rows is in the upper one, and leaves a blank in the header.
    if at > 1 and sum(map(bool, top[-2])) > 1 and named < max(1, len(set(wanted.required))):
        columns = zip_longest(top[-2], header, *body, fillvalue="")
        numbers[:0] = [at - 1] * any(upper and not title and any(cells) for upper, title, *cells in columns)
    if len(numbers) > 1:
        raise UserError(
            f"{path}, {row_list(numbers)}: these are several rows of titles; make one row of them, with a "
            "title for each column"
        )

    wanted.locate(path, header)
    # Titles above the header are dropped, but sorting a table can put data there.
    *above, width = (sum(bool(cell.strip()) for cell in row) for row in top)
    if width > 1 and (full := [number for number, count in enumerate(above, start=1) if count >= width]):
        raise UserError(
            f"{path}, {row_list(full)}: what looks like data or more titles stands above the header in row "
            f"{at}; move the header to the top, or remove what is above it"
        )


def _shape(cell: str) -> str:
    """Equal for `P7` and `P12`, and for any two images. Blank for a missing value."""
    key = canonical(cell[-200:])
    if key.endswith(IMAGE_ENDINGS):
        return _FILE
    is_missing = key in MISSING_VALUES - {"-1"} or says_no_answer(key)
    return "" if is_missing else re.sub(r"[0-9a-f]{16,}|-?\d+", _DIGITS, key)


def _kinds(row: Sequence[str], body: Rows) -> tuple[list[str], list[str]]:
    """The row's shapes that are words above numbers, ids or files; and those that recur below."""
    titles, data = [], []
    for shape, *cells in zip_longest(row, *body, fillvalue=""):
        if shape and shape in cells:
            data.append(shape)
        elif shape and _DIGITS not in shape and any(cells) and all(_DIGITS in of for of in cells if of):
            titles.append(shape)
    return titles, data


def _are_titles(row: Sequence[str], body: Rows) -> bool:
    titles, data = _kinds(row, body)
    is_alone = sum(map(bool, row)) == 1 and any(len(cells) > 2 for cells in body)
    return len(titles) >= (1 if is_alone else 2) and _DIGITS not in "".join(data)
