"""A text file's encoding, and its lines."""

import json
import logging
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from fairray.errors import UserError

MAX_LINE = 16 * 2**20
BLOCK = 2**20
SAVE_AS_UTF8 = "save the table as CSV (UTF-8)"
# Read as Windows-1252, these would be garbled: UTF-8's accents and punctuation, and words of other scripts.
_UTF8 = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")
_OTHER_SCRIPT = re.compile(rb"[\xa1-\xff]{4}|[\x81\x8d\x8f\x90\x9d]")


def open_text(path: Path) -> TextIO:
    """In the Unicode encoding that the file's first bytes show, or else in Windows-1252."""
    with path.open("rb") as file:
        encoding: str = json.detect_encoding(file.read(4))
    if line := _first_undecodable_line(path, encoding):
        if encoding != "utf-8":
            raise UserError(f"{path}, line {line}: damaged {encoding} text; {SAVE_AS_UTF8}")
        _check_western(path, line)
        logging.getLogger("fairray").warning(
            f"{path} is not UTF-8 and is read as Windows-1252; if line {line} looks wrong so, {SAVE_AS_UTF8}."
        )
        encoding = "cp1252"
    return path.open(encoding=encoding, newline="")


def bounded_lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE), ""), start=1):
        if len(line) == MAX_LINE:
            raise UserError(f"{path}, line {number}: over the limit of {MAX_LINE // 2**20} MB a line")
        yield line


def _first_undecodable_line(path: Path, encoding: str) -> int | None:
    try:
        with path.open(encoding=encoding, newline="") as file:
            while block := file.read(BLOCK):
                if "\0" in block:
                    raise UserError(f"{path} is not a table, or is damaged: it holds null bytes")
        return None
    except UnicodeError:
        with path.open(encoding=encoding, errors="replace") as file:
            lines = enumerate(bounded_lines(path, file), start=1)
            return next((number for number, line in lines if "\ufffd" in line), 1)


def _check_western(path: Path, line: int) -> None:
    with path.open("rb") as file:
        while block := file.read(BLOCK):
            if b"\0" in block:
                raise UserError(f"{path} is not a table; give CSV, TSV, xlsx, Parquet or JSON Lines")
            if _UTF8.search(block):
                raise UserError(f"{path}, line {line}: not UTF-8, though other lines are; retype this one")
            if _OTHER_SCRIPT.search(block):
                raise UserError(f"{path}, line {line}: neither UTF-8 nor Windows-1252; {SAVE_AS_UTF8}")
