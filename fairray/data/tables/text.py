"""Turns a file's bytes into text."""

import io
import logging
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from fairray.errors import UserError

MAX_LINE = 16 * 2**20
SAVE_AS_UTF8 = "save the table as CSV (UTF-8)"
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def decoded(content: bytes) -> charset_normalizer.CharsetMatch | None:
    # The default threshold refuses tables full of units and symbols, and `best()` can pass over valid UTF-8.
    readings = charset_normalizer.from_bytes(
        content, threshold=2, cp_isolation=ENCODINGS, preemptive_behaviour=False
    )
    return min(readings, key=lambda each: each.encoding != "utf_8", default=None)


def lines_of(path: Path, content: bytes) -> Iterator[str]:
    """Each ends in a line feed, whatever the file's own line ends."""
    if (reading := decoded(content)) is None or "\0" in str(reading):
        raise UserError(f"{path} is damaged, or is no table in UTF-8, UTF-16 or Windows-1252; {SAVE_AS_UTF8}")
    if reading.encoding == "cp1252":
        logging.getLogger("fairray").warning(
            f"{path} is not UTF-8 and is read as Windows-1252, which garbles other scripts and any lines "
            f"that are UTF-8; if it has those, {SAVE_AS_UTF8}."
        )
    file = io.TextIOWrapper(io.BytesIO(str(reading).encode()), "utf-8")
    while lines := file.readlines(2**16):
        if len(lines[-1]) > MAX_LINE:
            raise UserError(f"{path}: over the limit of {MAX_LINE // 2**20} MB a line")
        yield from lines
