"""A table's bytes, unpacked within the limit if its file is compressed."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from fairray.data.expansion import check_expansion, expansion_limit
from fairray.errors import UserError, quoted

ZIP = b"PK\x03\x04"
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".parquet", ".xlsx")
_OPENERS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh[1-9]1AY": bz2.open, rb"\xfd7zXZ": lzma.open}


def unpacked(path: Path) -> bytes:
    content = path.read_bytes()
    try:
        for mark, opener in _OPENERS.items():
            if re.match(mark, content):
                with opener(path) as file:
                    # A stream does not state its size. Seeking measures it, and keeps nothing.
                    check_expansion(path, file.seek(expansion_limit(path) + 1))
                    file.seek(0)
                    return file.read()
        return _table_in_zip(path, content) if content.startswith(ZIP) else content
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile):
        raise UserError(
            f"{path}: this compressed file or workbook is cut short or damaged; copy or download it again"
        ) from None
    except RuntimeError:
        raise UserError(f"{path}: this zip file has a password or an unusual method; unpack it") from None


def _table_in_zip(path: Path, content: bytes) -> bytes:
    with zipfile.ZipFile(path) as archive:
        # A workbook is a zip too.
        if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
            return content
        # Neither folders, nor the hidden file that macOS adds for each one that it packs.
        files = [name for name in archive.namelist() if not re.search(r"(^|/)(\.[^/]*)?$", name)]
        tables = [name for name in files if name.lower().endswith(TABLE_SUFFIXES)] or files
        if len(tables) != 1:
            raise UserError(
                f"{path}: this zip file holds {len(tables):,} files ({quoted(', '.join(tables[:5]))}), and "
                "not one table; unpack it, and name the table"
            )
        check_expansion(path, size := archive.getinfo(tables[0]).file_size)
        return archive.open(tables[0]).read(size)
