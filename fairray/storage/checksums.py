"""Tells whether a file still holds what was written.

A CRC-32 is enough against faults of disks and copies, and is about as fast as reading.
"""

import io
import zlib
from collections.abc import Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import BinaryIO

CHUNK_BYTES = 8 * 2**20
_MARK, _DIGITS = b"fairray-crc32:", 8
# A writer puts this into a file's header, and `seal` fills it in: the checksum travels with the file.
BLANK_SEAL = _MARK.decode() + "-" * _DIGITS


def checksum(path: Path) -> str:
    return _sums(path)[0]


def _joint_checksum(paths: Iterable[Path]) -> str | None:
    """One checksum for several files, in their order. None if one is absent."""
    try:
        return f"{zlib.crc32(''.join(map(checksum, paths)).encode()):08x}"
    except FileNotFoundError:
        return None


def record_checksum(paths: Iterable[Path], record: Path) -> None:
    """Write their joint checksum to `record`, for files that have no room for a seal."""
    record.write_text(str(_joint_checksum(paths)))


def matches_record(paths: Iterable[Path], record: Path) -> bool:
    return record.is_file() and record.read_text(errors="replace") == _joint_checksum(paths)


def seal(path: Path) -> None:
    """Write a file's checksum over the `BLANK_SEAL` near its start. A file without one stays as it is."""
    with path.open("r+b") as file:
        if (place := _seal_place(file.read(CHUNK_BYTES))) is not None:
            file.seek(0)
            found, _ = _read_sums(file)
            file.seek(place)
            file.write(found.encode())


def matches_seal(source: Path | bytes) -> bool | None:
    """Whether a file has the checksum that its seal states. None if it has no seal."""
    found, sealed = _sums(source) if isinstance(source, Path) else _read_sums(io.BytesIO(source))
    return None if sealed is None else sealed == found.encode()


def _sums(path: Path) -> tuple[str, bytes | None]:
    """A process reads a large file once, however many runs use it."""
    status = path.stat()
    read = _file_sums if status.st_size > CHUNK_BYTES else _file_sums.__wrapped__
    return read(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(256)
def _file_sums(path: Path, version: tuple[int, ...]) -> tuple[str, bytes | None]:
    with path.open("rb") as file:
        return _read_sums(file)


def _read_sums(file: BinaryIO) -> tuple[str, bytes | None]:
    """The checksum of all but the seal, and what the seal says."""
    start, sealed = file.read(CHUNK_BYTES), None
    if (place := _seal_place(start)) is not None:
        start, sealed = start[:place] + start[place + _DIGITS :], start[place : place + _DIGITS]
    value = zlib.crc32(start)
    for chunk in iter(partial(file.read, CHUNK_BYTES), b""):
        value = zlib.crc32(chunk, value)
    return f"{value:08x}", sealed


def _seal_place(start: bytes) -> int | None:
    return place + len(_MARK) if (place := start.find(_MARK)) >= 0 else None
