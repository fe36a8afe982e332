"""Images by name, from a folder or from tar archives, which are read in place and never unpacked."""

import glob
import hashlib
import os
import posixpath
import re
import tarfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from fairray.config.data import Decoding
from fairray.data.images.decoding import decode
from fairray.data.images.picture import BadImage, Picture
from fairray.data.tables.spelling import fold
from fairray.errors import UserError

MAX_FILE_BYTES = 512 * 2**20
SEARCHED_NAMES = 100_000
NO_SUCH_IMAGE = "no such image"

Span = tuple[Path, int, int]
_BRACES = re.compile(r"\{(?:(?P<first>\d+)\.\.(?P<last>\d+)|(?P<words>[^{}]*,[^{}]*))\}")


def load_image(path: str | Path, decoding: Decoding | Mapping[str, Any] | None = None) -> Image.Image:
    """A file as training sees it: upright, in 8-bit RGB. An exported model records its `decoding`."""
    try:
        return decode(_read(_whole_file(Path(path))), Decoding.model_validate(decoding or {})).image
    except BadImage as error:
        raise UserError(f"{path}: {error}") from None


class ImageStore:
    """Holds no open file, and leaves its index behind when it is pickled."""

    def __init__(self, location: Path, decoding: Decoding | None = None) -> None:
        self.location = location
        self.decoding = decoding or Decoding()
        self._is_folder = location.is_dir()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_spans"}

    def __contains__(self, name: str) -> bool:
        try:
            return bool(self._locate(name))
        except BadImage:
            return False

    def names(self) -> Iterator[str]:
        """Every file in the store."""
        if not self._is_folder:
            yield from self._spans
            return
        for folder, _, files in os.walk(self.location):
            prefix = Path(folder).relative_to(self.location)
            yield from ((prefix / name).as_posix() for name in sorted(files))

    def similar_name(self, name: str) -> str | None:
        """A file that is called the same but for its folder, case or suffix."""
        wanted = _stem(name)
        return next((other for other in islice(self.names(), SEARCHED_NAMES) if _stem(other) == wanted), None)

    def digest(self, name: str) -> int:
        """64 bits that identify the file's content."""
        return digest_of(self.read(name))

    def picture(self, name: str, digest: int | None = None) -> Picture:
        """With `digest`, the file must still be that one, since the result will be cached under it."""
        content = self.read(name)
        if digest is not None and digest_of(content) != digest:
            raise UserError(f"{self.location}: {name} changed while it was being read; run the command again")
        return decode(content, self.decoding)

    def load(self, name: str, digest: int | None = None) -> Image.Image:
        try:
            return self.picture(name, digest).image
        except BadImage as error:
            raise UserError(f"{self.location}, {name}: {error}") from None

    def read(self, name: str) -> bytes:
        return _read(self._locate(name))

    def _locate(self, name: str) -> Span:
        if self._is_folder:
            return _whole_file(self.location / normalized(name))
        if normalized(name) not in self._spans:
            raise BadImage(NO_SUCH_IMAGE)
        if not (span := self._spans[normalized(name)]):
            raise BadImage("several archives hold a file of this name; write it as ARCHIVE/NAME")
        return span

    @cached_property
    def _spans(self) -> dict[str, Span | None]:
        """Under `name` and under `archive/name`; None for a name that two archives have."""
        spans: dict[str, Span | None] = {}
        for label, path in archives_at(self.location).items():
            found = {name: (path, offset, size) for name, offset, size in members(path)}
            spans |= {name: None if name in spans else span for name, span in found.items()}
            if path != self.location:
                spans |= {normalized(f"{label}/{name}"): span for name, span in found.items()}
        return spans


def digest_of(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def _whole_file(path: Path) -> Span:
    try:
        # Not a pipe or a device, whose reading would never end.
        if path.is_file():
            return path, 0, path.stat().st_size
    except OSError as error:
        raise _unreadable(error) from None
    raise BadImage(NO_SUCH_IMAGE)


def _read(span: Span) -> bytes:
    path, offset, size = span
    if size > MAX_FILE_BYTES:
        raise BadImage(f"the file is over the limit of {MAX_FILE_BYTES // 2**20} MB; scale it down")
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)
    except OSError as error:
        raise _unreadable(error) from None


def _unreadable(error: OSError) -> BadImage:
    return BadImage(f"cannot read the file ({error.strerror}); check the disk and your rights")


def _stem(name: str) -> str:
    file = normalized(name).rpartition("/")[2]
    return fold(file.rpartition(".")[0] or file)


def normalized(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def is_pattern(location: Path) -> bool:
    return bool(re.search(r"[*?{]", str(location))) and not location.exists()


def archives_at(location: Path) -> dict[str, Path]:
    """The archives of `scans.tar`, `shards/*.tar` or `shard-{000..015}.tar`, by their shortest paths."""
    paths = list(dict.fromkeys(_expanded(str(location)))) if is_pattern(location) else [location]
    base = posixpath.commonpath([path.parent.as_posix() for path in paths])
    return {path.relative_to(base).as_posix(): path for path in paths}


def members(path: Path) -> Iterator[tuple[str, int, int]]:
    """Each file's name, offset and size. Symbolic links are not followed."""
    spans: dict[str, tuple[int, int]] = {}
    try:
        with tarfile.open(path, "r:") as archive:
            while member := archive.next():
                # tarfile would keep every header.
                archive.members.clear()  # type: ignore[attr-defined]
                name = normalized(member.name)
                if member.isfile() and not member.issparse():
                    spans[name] = (member.offset_data, member.size)
                elif member.islnk() and normalized(member.linkname) in spans:
                    spans[name] = spans[normalized(member.linkname)]
                else:
                    continue
                yield name, *spans[name]
            # tarfile stops silently at a damaged header, at a cut between files, and at a second archive.
            archive.fileobj.seek(archive.offset)
            end = archive.fileobj.read(2**20)
            if len(end) < tarfile.BLOCKSIZE or end.strip(b"\0"):
                raise tarfile.ReadError
    except OSError as error:
        raise UserError(
            f"cannot read {path}: {error.strerror}; check data.manifest and data.images"
        ) from None
    except tarfile.TarError:
        raise UserError(f"{path} is not one whole, uncompressed tar; copy it again, or unpack it") from None


def _expanded(pattern: str) -> Iterator[Path]:
    """Lazily, so that a range of any length ends at its first absent archive."""
    if not (found := _BRACES.search(pattern)):
        if not (paths := sorted(glob.glob(pattern.replace("[", "[[]")))):  # noqa: PTH207
            raise UserError(f"no archive {pattern}; check data.manifest and data.images")
        yield from map(Path, paths)
        return
    numbers = range(int(found["first"]), int(found["last"]) + 1) if found["first"] else range(0)
    if not (numbers or found["words"]):
        raise UserError(f"{pattern}: write the range from its first number to its last")
    for choice in numbers or found["words"].split(","):
        filled = str(choice).zfill(len(found["first"] or ""))
        yield from _expanded(pattern[: found.start()] + filled + pattern[found.end() :])
