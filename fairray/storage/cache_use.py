"""When each file of the cache was last used, and which ones a living process needs.

A process lists what it needs in a file that it keeps locked, so its claim ends with it, however it ends.
"""

import fcntl
import os
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from filelock import FileLock

from fairray.storage.files import cache_folder

CLAIMS = "claims"
# A file whose time changes has its checksum read again.
RESOLUTION_SECONDS = 60
# By cache, this process's list and the places in it.
_claims: dict[Path, tuple[TextIO, set[str]]] = {}
_guard = threading.RLock()
_commands = 0


def claim(paths: Iterable[Path]) -> None:
    """Count these as used now, and keep the cache's limit off them. They need not exist yet."""
    cache = cache_folder()
    # A cache that cannot be written drops nothing either.
    with suppress(OSError), _guard:
        places = {path.relative_to(cache).as_posix(): path for path in paths if path.is_relative_to(cache)}
        if new := places.keys() - _claims.get(cache, (None, set()))[1]:
            with _no_dropping(cache):
                file, claimed = _claims[cache] = _claims.get(cache) or (_new_list(cache), set())
                print(*new, sep="\n", file=file, flush=True)
                claimed |= new
        for path in places.values():
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > RESOLUTION_SECONDS:
                    os.utime(path)


@contextmanager
def claims_released() -> Iterator[None]:
    """Around a command, so that a notebook's process does not hold on to all that it ever used."""
    global _commands
    with _guard:
        _commands += 1
    try:
        yield
    finally:
        with _guard:
            _commands -= 1
            while _claims and not _commands:
                file, _ = _claims.popitem()[1]
                with suppress(OSError), file:
                    Path(file.name).unlink()


@contextmanager
def claimed_paths() -> Iterator[set[Path]]:
    """Those of every living process. No more are claimed until the block ends."""
    cache = cache_folder()
    with _guard, _no_dropping(cache):
        # On NFS, closing any handle of a file would give up this process's own lock on it.
        own, places = _claims.get(cache, (None, set()))
        for path in (cache / CLAIMS).glob("*.txt"):
            if not (own and own.name == str(path)):
                places = places | _if_alive(path)
        yield {cache / place for place in places}


def _if_alive(path: Path) -> set[str]:
    with suppress(FileNotFoundError), path.open(encoding="utf-8") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return set(file.read().splitlines())
        path.unlink()
    return set()


def _new_list(cache: Path) -> TextIO:
    file = (cache / CLAIMS / f"{uuid.uuid4().hex}.txt").open("w", encoding="utf-8")
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def _no_dropping(cache: Path) -> FileLock:
    (cache / CLAIMS).mkdir(parents=True, exist_ok=True)
    return FileLock(cache / CLAIMS / ".lock")
