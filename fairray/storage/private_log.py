"""Keeps the data out of a Ray job's log, which everyone with the cluster's token reads.

What messages quote, tracebacks, and all that libraries write to standard error go to a file of the job's own.
"""

import os
import re
import shutil
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TextIO

from fairray.config.environment import ray_job_id
from fairray.errors import RunError, UserError, quoted, withholding
from fairray.storage.files import atomically, enough_space
from fairray.storage.folder import PRIVATE_FOLDER, RunFolder
from fairray.storage.locations import Remote

STANDARD_ERROR = 2


@dataclass
class _Diversion:
    public: TextIO
    folder: RunFolder | None = None


_diversions: list[_Diversion] = []


def is_diverted() -> bool:
    return bool(_diversions)


def public_stderr() -> TextIO | None:
    """Where fairray's own lines go while standard error is diverted."""
    return _diversions[-1].public if _diversions else None


def belongs_to(folder: RunFolder) -> None:
    """The command writes to `folder`, so its private log goes there too."""
    for diversion in _diversions:
        diversion.folder = folder


@contextmanager
def diverted(path: Path) -> Iterator[_Diversion]:
    """Send standard error to `path` by its descriptor, which covers compiled code and child processes."""
    with _opened(path) as private, _opened(os.dup(STANDARD_ERROR)) as public:

        @cache
        def keep(message: str) -> None:
            with suppress(OSError):
                os.write(private.fileno(), f"{message}\n".encode(errors="backslashreplace"))

        sys.stderr.flush()
        os.dup2(private.fileno(), STANDARD_ERROR)
        _diversions.append(diversion := _Diversion(public))
        try:
            with withholding(keep):
                yield diversion
        finally:
            _diversions.pop()
            with suppress(OSError):
                sys.stderr.flush()
            os.dup2(public.fileno(), STANDARD_ERROR)


@contextmanager
def private_log() -> Iterator[None]:
    """Withhold the data from the log of a command that reads it. Outside a Ray job it does nothing."""
    if not (job := ray_job_id()):
        yield
        return
    # The run's folder is not known yet, and may turn out to be none.
    descriptor, name = tempfile.mkstemp(".log", re.sub(r"[^\w-]+", "-", job)[:60] + "-")
    os.close(descriptor)
    print(f"What may quote the data is withheld here; while the job runs, it is in {name}.", file=sys.stderr)
    failure: BaseException | None = None
    with diverted(Path(name)) as diversion:
        try:
            with _explained(Path(name)), enough_space():
                yield
        except BaseException as error:
            failure = error
    if place := _moved(Path(name), diversion.folder):
        where = f"What was withheld is in {place}."
        if isinstance(failure, UserError | RunError):
            # Within the error, which is all that `jobs status` shows of the log.
            raise type(failure)(f"{failure}\n{where}") from None
        print(where, file=sys.stderr)
    if failure:
        raise failure


@contextmanager
def _explained(log: Path) -> Iterator[None]:
    """Turn an unexpected error into a RunError that withholds its words, which may quote the data."""
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        with suppress(OSError), _opened(log) as file:
            traceback.print_exc(file=file)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise RunError(
            f"an unexpected {type(error).__name__} in {frame.filename}, line {frame.lineno}: {quoted(error)}"
        ) from None


def _moved(log: Path, folder: RunFolder | None) -> str | None:
    """Where the log ends up, unless it is empty. Its name is its own, so it needs no lock."""
    with suppress(OSError):
        if not log.stat().st_size:
            log.unlink()
        elif folder and (folder.is_empty() or folder.summary_file.exists()):
            target = folder.path / PRIVATE_FOLDER / log.name
            if folder.uri:
                with log.open("rb") as file:
                    Remote.at(folder.uri).write(f"{PRIVATE_FOLDER}/{log.name}", file)
            else:
                with atomically(target, private=True) as scratch:
                    shutil.copyfile(log, scratch)
            log.unlink()
            return folder.location_of(target)
    return f"{log}, on the node that ran the job" if log.exists() else None


def _opened(file: Path | int) -> TextIO:
    return open(file, "a", buffering=1, encoding="utf-8", errors="backslashreplace")  # noqa: PTH123
