"""A run whose folder is on S3 or GCS works in a copy on this node, which is sent there as it changes."""

import hashlib
import logging
import os
import re
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from fairray.config.environment import local_runs_folder
from fairray.errors import RunError, UserError
from fairray.storage.fetching import local_path
from fairray.storage.files import cache_folder, private_folder, write_text
from fairray.storage.folder import SUMMARY_NAME, RunFolder, run_of
from fairray.storage.lease import LEASE_FILE, Lease
from fairray.storage.locations import Remote, is_uri, reaching, reason
from fairray.storage.private_log import belongs_to
from fairray.storage.watching import alongside

INTERVAL_SECONDS = 2
LAST_WAIT_SECONDS = 30
logger = logging.getLogger(__name__)
Version = tuple[int, int] | None


def for_reading(location: str | Path) -> RunFolder:
    """A finished run, or a folder of them, without its checkpoints if it has to be fetched."""
    path = local_path(location, lambda name: "/checkpoints/" not in f"/{name}" and name != LEASE_FILE)
    return RunFolder(path, str(location).rstrip("/") if is_uri(location) else None)


def output_folder(out: str | Path | None, name: str) -> AbstractContextManager[RunFolder]:
    """`out`, or else a folder of this name where runs are kept."""
    root = os.environ.get("FAIRRAY_RUNS") or str(local_runs_folder())
    plain_name = re.sub(r"[^\w-]+", "-", name)
    return for_writing(out or f"{root.rstrip('/')}/{plain_name}")


@contextmanager
def for_writing(location: str | Path) -> Iterator[RunFolder]:
    if not is_uri(location):
        belongs_to(folder := RunFolder(Path(location).expanduser().absolute()))
        yield folder
        return
    with ExitStack() as held:
        with reaching(str(location)):
            remote = Remote.at(str(location))
            key = hashlib.sha256(remote.uri.encode()).hexdigest()[:32]
            folder = RunFolder(cache_folder() / "runs" / key, remote.uri)
            uploader = _claim(folder, remote, held)
        belongs_to(folder)
        with _uploading(folder, uploader):
            yield folder


class Uploader:
    """`present` names the remote files; with `identical`, the local ones have just been fetched from them."""

    def __init__(
        self, folder: RunFolder, remote: Remote, lease: Lease, present: Iterable[str], identical: bool
    ) -> None:
        self._folder, self._remote, self._lease = folder, remote, lease
        self._sent: dict[Path, Version] = dict.fromkeys(folder.path / name for name in present)
        if identical:
            self._sent = {path: _version(path.stat()) for path in self._sent}

    def send(self) -> None:
        # A search's files are opened first and sent last, so they never name a trial that the bucket lacks.
        with self._sending(self._folder):
            for child in self._folder.children():
                with self._sending(child):
                    pass

    @contextmanager
    def _sending(self, run: RunFolder) -> Iterator[None]:
        with ExitStack() as files:
            # An open file keeps its content when a newer one takes its place.
            changed = [(path, files.enter_context(file)) for path, file in self._changed(run)]
            yield
            for path, file in reversed(changed):
                version = _version(os.fstat(file.fileno()))
                self._lease.require()
                self._remote.write(self._name(path), file)
                self._sent[path] = version
        self._prune(run)

    def _changed(self, run: RunFolder) -> Iterator[tuple[Path, BinaryIO]]:
        """The summary, steps, their best epochs, then the rest: each before the files that it refers to."""
        if not run.summary_file.exists():
            return
        listings = (
            [run.summary_file],
            run.checkpoint_folder.glob("step-*"),
            run.checkpoint_folder.glob("epoch-*"),
            (path for path in run.own_files() if path.parent != run.checkpoint_folder),
        )
        seen = set()
        for path in (path for listing in listings for path in listing if path not in seen):
            seen.add(path)
            with suppress(FileNotFoundError):
                if self._sent.get(path) != _version(path.stat()):
                    yield path, path.open("rb")

    def _prune(self, run: RunFolder) -> None:
        """Old checkpoints go only while every present one is there to replace them."""
        gone = [path for path in self._sent if path.parent == run.checkpoint_folder and not path.exists()]
        if gone and all(path in self._sent for path in run.checkpoint_folder.glob("[!.]*")):
            for path in gone:
                self._lease.require()
                with suppress(FileNotFoundError):
                    self._remote.delete(self._name(path))
                del self._sent[path]

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder.path).as_posix()


def _claim(folder: RunFolder, remote: Remote, held: ExitStack) -> Uploader:
    private_folder(folder.path.parent)
    try:
        held.enter_context(FileLock(folder.path.with_suffix(".lock"), timeout=0))
    except Timeout:
        raise UserError(
            f"another command is writing to {folder}; wait, or choose another with --out"
        ) from None
    if (names := set(remote.files())) and not names & {LEASE_FILE, SUMMARY_NAME}:
        raise UserError(f"{folder} exists and is not a fairray folder; choose another with --out")
    lease, mark = Lease(remote), _unsent_mark(folder)
    last_here = mark.read_text(encoding="utf-8") if mark.exists() else None
    last_there = lease.acquire(known_dead=last_here)
    held.callback(lease.release)
    names = set(remote.files()) - {LEASE_FILE}
    # If nobody has written there since this node did, the copy here may hold more, and never holds less.
    ahead = last_here is not None and last_here == last_there and folder.path.exists()
    if not ahead:
        if last_here is not None and folder.path.exists():
            aside = folder.path.rename(f"{folder.path}-unsent-{time.time_ns()}")
            logger.warning(
                "%s was written from elsewhere. What this node never sent is in %s.", folder, aside
            )
        mark.unlink(missing_ok=True)
        shutil.rmtree(folder.path, ignore_errors=True)
        # A summary is sent last: a run without one was cut off during its first upload.
        names = {name for name in names if f"{run_of(name)}{SUMMARY_NAME}" in names}
        remote.download(sorted(names), folder.path)
    write_text(mark, lease.holder)
    return Uploader(folder, remote, lease, names, identical=not ahead)


@contextmanager
def _uploading(folder: RunFolder, uploader: Uploader) -> Iterator[None]:
    complete = threading.Event()
    failure: str | None = None

    def keep_sending(over: threading.Event) -> None:
        nonlocal failure
        deadline = None
        while True:
            deadline = deadline or (time.monotonic() + LAST_WAIT_SECONDS if over.is_set() else None)
            try:
                uploader.send()
                failure = None
            except Exception as error:
                if not failure:
                    logger.warning("Cannot write to %s (%s). The run goes on.", folder, reason(error))
                failure = reason(error)
            if deadline is None:
                over.wait(INTERVAL_SECONDS)
            elif failure and time.monotonic() < deadline:
                time.sleep(INTERVAL_SECONDS)
            else:
                return None if failure else complete.set()

    try:
        with alongside(keep_sending):
            yield
    finally:
        if complete.is_set():
            _unsent_mark(folder).unlink()
            for run in (folder, *folder.children()):
                shutil.rmtree(run.checkpoint_folder, ignore_errors=True)
    if failure:
        raise RunError(
            f"cannot write to {folder}: {failure}. Everything is kept in {folder.path} on the node that "
            "ran it; the same command sends it once the storage is back."
        )


def _unsent_mark(folder: RunFolder) -> Path:
    """Names the lease under which the copy was last written, until all of it has been sent."""
    return folder.path.with_suffix(".unsent")


def _version(status: os.stat_result) -> Version:
    return status.st_size, status.st_mtime_ns
