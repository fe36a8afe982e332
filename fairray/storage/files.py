"""Writes that a crash cannot leave half done."""

import ctypes
import errno
import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from fairray.errors import RunError, UserError
from fairray.results import Result

AT_FDCWD, RENAME_EXCHANGE = -100, 2
PARTIAL = ".partial-"
RESTORE = "restore it from a copy"
REWRITE = f"{RESTORE}, or run the command that wrote it again"
NO_SPACE = {
    errno.ENOSPC: "the disk {} is full",
    errno.EDQUOT: "the disk {} is full",
    errno.EFBIG: "a file on the disk {} is over the limit on a file's size (ulimit -f)",
}


@contextmanager
def atomically(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path for a file or a folder, which takes the place of `path` once it is on disk.

    A `private` file can be read by its owner alone.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        if private:
            scratch.touch(mode=0o600)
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
        remove(scratch)


def require_new(file: Path) -> None:
    if file.exists() or not file.parent.is_dir():
        raise UserError(f"cannot write {file}: it exists, or its folder does not; choose another name")


def private_folder(path: Path) -> Path:
    """Make it if need be, and close it to other accounts."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Some network shares have no permissions to set.
    with suppress(OSError):
        path.chmod(path.stat().st_mode & ~0o077)
    return path


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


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
def enough_space(folder: object = None) -> Iterator[None]:
    """Explains a write that found no room, in a run's `folder` or elsewhere."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        # safetensors and Arrow may give the cause in words alone.
        if not (
            cause := next((text for code, text in NO_SPACE.items() if os.strerror(code) in str(error)), None)
        ):
            raise
        if folder is None:
            raise RunError(f"{cause.format('that is written to')}; make room, and run it again") from None
        raise RunError(
            f"{cause.format(f'of {folder}')}. Finished checkpoints are kept: "
            "make room, and the same command resumes."
        ) from None


def damaged(path: Path, fix: str = RESTORE) -> UserError:
    return UserError(f"{path} is damaged or cut short; {fix}")


@cache
def warn_once(warning: str) -> None:
    """Log a warning once a process, since a command may read a damaged file many times."""
    logging.getLogger(__name__).warning("%s", warning)


def write_text(path: Path, text: str, *, private: bool = False) -> None:
    with atomically(path, private=private) as scratch:
        scratch.write_text(text, encoding="utf-8")


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False, default=Result.to_dict)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value) + "\n")


def read_json(path: Path, fix: str = RESTORE) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError:
        raise damaged(path, fix) from None


def cache_folder() -> Path:
    """Where encoded features and the demo data are kept; it can be deleted between runs."""
    if chosen := os.environ.get("FAIRRAY_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fairray"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder in the cache, where `fairray cache clear` finds it if a kill leaves it behind."""
    folder = private_folder(cache_folder() / "features") / uuid.uuid4().hex
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
