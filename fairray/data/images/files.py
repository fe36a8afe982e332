"""The files in a folder, a bucket, a tar or a zip. Archives are read in place and never unpacked."""

import os
import posixpath
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from fairray.data.images.decoding import IMAGE_SUFFIXES
from fairray.data.images.embedded import ParquetCell, is_parquet, parquet_cells
from fairray.data.images.picture import BadImage
from fairray.errors import UserError, quoted
from fairray.storage.fetching import ObjectFolder

MAX_FILE_BYTES = 512 * 2**20
NO_SUCH_IMAGE = "no such image"
# Where macOS puts a namesake of each file, which holds its attributes.
MACOS_FOLDER = "__MACOSX"
ZIP_START = b"PK\x03\x04"
UTF_8_FLAG = 0x800


class LooseFile(NamedTuple):
    place: Path
    name: str

    def __str__(self) -> str:
        return str(self.place / self.name)

    def exists(self) -> bool:
        # Not a pipe or a device, whose reading would never end.
        with _reading():
            return (self.place / self.name).is_file()

    def read(self) -> bytes:
        if not self.exists():
            raise BadImage(NO_SUCH_IMAGE)
        with _reading(), (self.place / self.name).open("rb") as file:
            return file.read(_limited(os.fstat(file.fileno()).st_size))


class TarMember(NamedTuple):
    place: Path
    name: str
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.place}/{self.name}"

    def read(self) -> bytes:
        with _reading(), self.place.open("rb") as file:
            file.seek(self.offset)
            return file.read(_limited(self.size))


class ZipMember(NamedTuple):
    place: Path
    name: str
    entry: zipfile.ZipInfo

    def __str__(self) -> str:
        return f"{self.place}/{self.name}"

    def read(self) -> bytes:
        try:
            return _zip_at(self.place).open(self.entry).read(_limited(self.entry.file_size) + 1)
        except RuntimeError:
            raise UserError(f"{quoted(self.place)} is encrypted or oddly compressed; unpack it") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError):
            raise BadImage("the file is damaged within its zip; copy the archive again") from None


class BucketObject(NamedTuple):
    place: ObjectFolder
    name: str

    def __str__(self) -> str:
        return f"{self.place}/{self.name}"

    def version(self) -> str:
        """It changes with the content, and is known without fetching that."""
        if not (found := self.place.versions().get(self.name)):
            raise BadImage(NO_SUCH_IMAGE)
        return f"{self} {_limited(found[0])} {found[1]}"

    def read(self) -> bytes:
        if (content := self.place.read(self.name)) is None:
            raise BadImage(NO_SUCH_IMAGE)
        return content


File = LooseFile | TarMember | ZipMember | ParquetCell | BucketObject
Place = Path | ObjectFolder


class FileList:
    """Files that workers read by their numbers, as they read an `ImageStore`'s by their names."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files, self._places = files, {file.place for file in files}
        self.buckets = [place for place in self._places if isinstance(place, ObjectFolder)]

    def __len__(self) -> int:
        return len(self._files)

    def read(self, number: int) -> bytes:
        return self._files[number].read()

    def is_within_reach(self) -> bool:
        return are_within_reach(self._places)


def are_within_reach(places: Iterable[Place]) -> bool:
    """Whether another node than the one that named them can read them all."""
    return all(isinstance(place, ObjectFolder) and place.is_within_reach() for place in places)


def normalized(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") and part != ".." for part in name.split("/"))


def is_archive(path: Path) -> bool:
    """A zip is known by its name alone, since npz and xlsx files are zips too."""
    suffix = path.suffix[1:].lower()
    if suffix in IMAGE_SUFFIXES or not path.is_file():
        return False
    return suffix in ("tar", "zip") or _start(path)[257:262] == b"ustar"


def is_zip(path: Path) -> bool:
    return path.is_file() and (path.suffix.lower() == ".zip" or _start(path).startswith(ZIP_START))


def files_in(place: Place) -> Iterator[File]:
    """Of a folder, those that are not hidden."""
    if isinstance(place, ObjectFolder):
        visible = (name for name in place.versions() if not (is_hidden(name) or MACOS_FOLDER in name))
        yield from (BucketObject(place, name) for name in visible)
    elif place.is_dir():
        yield from (LooseFile(place, name) for name in _walk(str(place), "", ()))
    elif is_zip(place):
        yield from _zip_members(place)
    elif is_parquet(place):
        yield from parquet_cells(place)
    else:
        # In a tar, a later file replaces an earlier one of its name.
        yield from {member.name: member for member in tar_members(place)}.values()


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
    """Links are followed, but not in a circle."""
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        with os.scandir(folder) as entries:
            found = sorted((entry.name, entry.is_dir()) for entry in entries if entry.name[0] != ".")
    except OSError as error:
        raise _unopened(folder, error) from None
    for name, is_folder in found:
        if not is_folder:
            yield prefix + name
        elif name != MACOS_FOLDER:
            yield from _walk(f"{folder}/{name}", f"{prefix}{name}/", (*above, real))


def tar_members(path: Path) -> Iterator[TarMember]:
    """Symbolic links are not followed."""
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
                yield TarMember(path, name, *spans[name])
            # tarfile stops silently at a damaged header, at a cut between files, and at a second archive.
            archive.fileobj.seek(archive.offset)
            end = archive.fileobj.read(2**20)
            if len(end) < tarfile.BLOCKSIZE or end.strip(b"\0"):
                raise tarfile.ReadError
    except OSError as error:
        raise _unopened(path, error) from None
    except tarfile.TarError:
        raise UserError(
            f"{quoted(path)} is not one whole, uncompressed tar; copy it again, or unpack it"
        ) from None


def _zip_members(path: Path) -> Iterator[ZipMember]:
    """Symbolic links are not followed."""
    try:
        entries = _zip_at(path).infolist()
        # A cut zip may end in a stored npz, whose list of files zipfile would take for the archive's.
        if _start(path).startswith(ZIP_START) and all(entry.header_offset for entry in entries):
            raise zipfile.BadZipFile
    except OSError as error:
        raise _unopened(path, error) from None
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError):
        raise UserError(f"{quoted(path)} is not one whole zip; copy it again, or unpack it") from None
    for entry in entries:
        name = entry.filename
        if not entry.flag_bits & UTF_8_FLAG:
            # macOS and Linux write UTF-8 without saying so.
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        is_file = not (name.endswith(("/", "\\")) or stat.S_ISLNK(entry.external_attr >> 16))
        if is_file and MACOS_FOLDER not in (name := normalized(name)).split("/"):
            yield ZipMember(path, name, entry)


def _zip_at(path: Path) -> zipfile.ZipFile:
    """Kept open, since opening a zip lists all of it; but not across a change to the file, or a fork."""
    status = path.stat()
    return _open_zip(path.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns, os.getpid()))


@lru_cache(maxsize=64)
def _open_zip(path: Path, version: tuple[int, ...]) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


def _start(path: Path) -> bytes:
    """Empty for a file that cannot be read; whoever reads it next says why."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(tarfile.BLOCKSIZE)
    return b""


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadImage(f"cannot read the file ({error.strerror}); check the disk and your rights") from None


def _limited(size: int) -> int:
    if size > MAX_FILE_BYTES:
        raise BadImage(f"the file is over the limit of {MAX_FILE_BYTES // 2**20} MB; scale it down")
    return size


def _unopened(place: Path | str, error: OSError) -> UserError:
    return UserError(f"cannot read {quoted(place)}: {error.strerror}; check data.manifest and data.images")
