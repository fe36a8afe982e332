"""Tar archives, which are read in place and never unpacked."""

import glob
import posixpath
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

from fairray.errors import UserError

_BRACES = re.compile(r"\{(?:(?P<first>\d+)\.\.(?P<last>\d+)|(?P<words>[^{}]*,[^{}]*))\}")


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
