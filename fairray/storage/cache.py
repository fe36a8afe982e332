"""What is slow to compute or fetch, kept under the hash of all that it depends on, up to a limit."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import ByteSize, TypeAdapter

from fairray.errors import UserError
from fairray.storage.cache_use import claim, claimed_paths
from fairray.storage.files import atomically, cache_folder

# The cache's folders, and what each holds.
KINDS = {
    "surveys": "what checking found in each image",
    "pixels": "decoded and resized images",
    "features": "the output of frozen towers",
    "blocks": "the output of the frozen first blocks of towers",
    "fetched": "copies of what lies on S3 or GCS",
    "demo": "the demo's simulated data",
}
# An entry of these is dropped whole, and one of any other kind by the shard.
WHOLE_KINDS = ("fetched", "demo")
LIMIT_VARIABLE, DEFAULT_LIMIT = "FAIRRAY_CACHE_LIMIT", "100GB"
# Nothing else is ever removed: FAIRRAY_CACHE may name a folder that holds other things too.
_ENTRY = re.compile(r"(\.partial-[0-9a-f]{8}-)?(?P<key>[0-9a-f]{32})(\.(?!lock)\w+)?")


def cached(
    kind: str, ingredients: Iterable[bytes], write: Callable[[Path], object], is_valid: Callable[[Path], bool]
) -> Path:
    """The file or folder that `write` makes. Concurrent runs make it once, and a kill leaves none."""
    claim([path := entry_path(kind, ingredients)])
    if not is_valid(path):
        with writing(path):
            if not is_valid(path):
                for abandoned in path.parent.glob(f".partial-*-{path.name}"):
                    _remove(abandoned)
                with atomically(path) as scratch:
                    write(scratch)
        make_room()
    return path


def entry_path(kind: str, ingredients: Iterable[bytes]) -> Path:
    key = hashlib.sha256()
    for ingredient in ingredients:
        key.update(hashlib.sha256(ingredient).digest())
    return cache_folder() / kind / key.hexdigest()[:32]


def has_room(size: int) -> bool:
    """For bytes that only save time. They leave half of what is free to checkpoints, and to other users."""
    folder = next(place for place in (cache_folder(), *cache_folder().parents) if place.exists())
    return size <= min(shutil.disk_usage(folder).free / 2, size_limit())


def size_limit() -> int:
    stated = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT
    with suppress(ValueError):
        # A bare number is more likely meant as gigabytes than as bytes.
        if stated.strip()[-1:].isalpha():
            return TypeAdapter(ByteSize).validate_python(stated)
    raise UserError(f"{LIMIT_VARIABLE} is {stated!r}; give a size with its unit, as in 500GB")


def make_room(coming: int = 0) -> None:
    """Drop what was used longest ago until `coming` bytes more fit the limit, but nothing that is claimed."""
    limit = size_limit()
    parts = []
    for path in _droppable():
        with suppress(FileNotFoundError):
            parts.append((path.stat().st_mtime, _size(path), path))
    if (excess := sum(size for _, size, _ in parts) + coming - limit) <= 0:
        return
    # What another account keeps there is its own to drop.
    with suppress(PermissionError), claimed_paths() as claimed:
        for _, size, path in sorted(parts):
            if excess > 0 and path not in claimed:
                with suppress(OSError):
                    _remove(path)
                    excess -= size


def _droppable() -> Iterator[Path]:
    for kind in KINDS:
        for entry in (entry for entry in _entries(kind) if not entry.name.startswith(".")):
            yield from [entry] if kind in WHOLE_KINDS else entry.glob("[!.]*.arrow")


@contextmanager
def writing(entry: Path) -> Iterator[None]:
    """Keeps other writers, and `clear_cache`, away from an entry."""
    try:
        # Private, since it holds patients' images.
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _lock_of(entry):
            yield
    except OSError as error:
        raise UserError(
            f"cannot write the cache in {entry.parent}: {error.strerror}; free some space "
            "(fairray cache clear), or set FAIRRAY_CACHE to another folder"
        ) from None


def list_cache() -> dict[str, Any]:
    """The cache's folder and limit, and the number and size of its entries of each kind."""
    sizes = {kind: list(map(_size, _entries(kind))) for kind in KINDS}
    kinds = {kind: {"holds": KINDS[kind], "entries": len(of), "bytes": sum(of)} for kind, of in sizes.items()}
    return {"folder": str(cache_folder()), "limit": size_limit(), "kinds": kinds}


def clear_cache(kinds: Sequence[str] = ()) -> dict[str, int]:
    """Remove the entries of these kinds, or of all. Returns the `bytes` freed, and how many were `busy`."""
    if unknown := [kind for kind in kinds if kind not in KINDS]:
        raise UserError(f"the cache has no {unknown[0]!r}; choose among {list(KINDS)}")
    done = {"bytes": 0, "busy": 0}
    for entry in (entry for kind in kinds or KINDS for entry in _entries(kind)):
        try:
            with _lock_of(entry).acquire(blocking=False):
                done["bytes"] += _size(entry)
                _remove(entry)
        except Timeout:
            done["busy"] += 1
        except OSError as error:
            raise UserError(f"cannot remove {entry}: {error.strerror}; check your rights") from None
    return done


def _size(entry: Path) -> int:
    size = 0
    # What is being written may be renamed meanwhile.
    with suppress(FileNotFoundError):
        for file in entry.rglob("*") if entry.is_dir() else [entry]:
            size += file.stat().st_size * file.is_file()
    return size


def _entries(kind: str) -> Iterator[Path]:
    """Whole entries, and those that are being written or were abandoned."""
    return (path for path in sorted((cache_folder() / kind).glob("*")) if _ENTRY.fullmatch(path.name))


def _lock_of(entry: Path) -> FileLock:
    """Held while the entry is written. The system releases it when its holder dies."""
    found = _ENTRY.fullmatch(entry.name)
    assert found
    return FileLock(entry.with_name(f"{found['key']}.lock"))


def _remove(entry: Path) -> None:
    if entry.is_dir():
        # Under another name first, so that a kill cannot leave a part that passes for the whole.
        whole = not entry.name.startswith(".")
        shutil.rmtree(entry.rename(entry.with_name(f".partial-00000000-{entry.name}")) if whole else entry)
    else:
        entry.unlink(missing_ok=True)
