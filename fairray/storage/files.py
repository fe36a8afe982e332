"""Writes that a crash cannot leave half done."""

import ctypes
import errno
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fairray.errors import RunError

AT_FDCWD, RENAME_EXCHANGE = -100, 2


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or a folder, which takes the place of `path` once it is on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield scratch
        for file in scratch.rglob("*") if scratch.is_dir() else [scratch]:
            if file.is_file():
                with file.open("rb") as handle:
                    os.fsync(handle.fileno())
        if path.is_dir():
            _exchange(scratch, path)
        else:
            scratch.replace(path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


def _exchange(new: Path, old: Path) -> None:
    """A rename cannot replace a folder, but Linux can swap two in one step."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap and swap(AT_FDCWD, bytes(new), AT_FDCWD, bytes(old), RENAME_EXCHANGE) == 0:
        return
    # Elsewhere, and on NFS, a kill between these lines leaves both folders whole, under hidden names.
    aside = old.rename(new.with_name(f"{new.name}-old"))
    new.rename(old)
    aside.rename(new)


@contextmanager
def enough_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise RunError(
            "the disk of the run's folder is full. Finished checkpoints are kept: "
            "free some space, and the same command resumes."
        ) from None


def write_text(path: Path, text: str) -> None:
    with atomically(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def cache_folder() -> Path:
    """Where encoded features and the demo data are kept; it can be deleted between runs."""
    if chosen := os.environ.get("FAIRRAY_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fairray"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """In the cache, under a name that `fairray cache clear` knows, in case a kill leaves it behind."""
    folder = cache_folder() / "features" / uuid.uuid4().hex
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
