"""Images inside a Parquet file: bytes, or records of `bytes` and `path` as Hugging Face stores them."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from fairray.config.data import Decoding
from fairray.data.expansion import check_expansion
from fairray.data.images.decoding import decode
from fairray.data.images.picture import BadImage
from fairray.errors import UserError, quoted

CELLS_AT_ONCE = 16
_SPOOLING = threading.Lock()


class ParquetCell(NamedTuple):
    place: Path
    name: str
    column: str
    group: int
    row_in_group: int

    def __str__(self) -> str:
        return f"{self.place}/{self.name}"

    def read(self) -> bytes:
        try:
            with _SPOOLING:
                spool, version = _spool(os.getpid()), self.place.stat().st_mtime_ns
                start, size = _spans(spool, self.place, version, self.column, self.group)[self.row_in_group]
                spool.seek(start)
                content = spool.read(size)
        except (pa.ArrowException, OSError) as error:
            raise UserError(
                f"{self.place}: cannot unpack its images ({quoted(error)}); copy it again, or free TMPDIR"
            ) from None
        if not content:
            raise BadImage("the cell holds no image")
        return content


def is_parquet(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"PAR1"
    return False


def image_columns(path: Path) -> list[str]:
    """Those in whose first cells is a picture, since bytes may also be text, sound or features."""
    with suppress(pa.ArrowException, OSError):
        file = pq.ParquetFile(path)
        binary = [field.name for field in file.schema_arrow if _holds_bytes(field.type)]
        return [of for of in binary if any(map(_is_picture, islice(_contents(file, of), CELLS_AT_ONCE)))]
    return []


def parquet_cells(path: Path) -> Iterator[ParquetCell]:
    """Each is named by its column and row, as `image/1`."""
    for column in image_columns(path):
        layout = pq.read_metadata(path)
        sizes = (layout.row_group(group).num_rows for group in range(layout.num_row_groups))
        places = ((group, row) for group, size in enumerate(sizes) for row in range(size))
        yield from (ParquetCell(path, f"{column}/{n}", column, *at) for n, at in enumerate(places, start=1))


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return "bytes" in kind.names and _holds_bytes(kind.field("bytes").type)
    return kind in (pa.binary(), pa.large_binary())


def _is_picture(content: bytes) -> bool:
    with suppress(BadImage):
        return bool(decode(content, Decoding()))
    return False


def _contents(file: pq.ParquetFile, column: str, groups: list[int] | None = None) -> Iterator[bytes]:
    for batch in file.iter_batches(CELLS_AT_ONCE, groups, [column]):
        for cell in batch.column(0).to_pylist():
            yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""


@cache
def _spool(process: int) -> IO[bytes]:
    """Parquet yields a cell only with its whole group of rows, so each group is unpacked once, to here."""
    return tempfile.TemporaryFile()


@cache
def _spans(spool: IO[bytes], path: Path, version: int, column: str, group: int) -> list[tuple[int, int]]:
    spans, first = [], spool.seek(0, os.SEEK_END)
    for content in _contents(pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False), column, [group]):
        spans.append((spool.tell(), spool.write(content)))
        check_expansion(path, spool.tell() - first)
    return spans
