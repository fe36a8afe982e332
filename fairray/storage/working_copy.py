"""A run whose folder is on S3 or GCS works in a copy on this node, which is sent there as it changes."""

import hashlib
import logging
import os
import re
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fairray.errors import RunError, UserError
from fairray.files import cache_folder, write_text
from fairray.folder import SUMMARY_NAME, RunFolder, run_of
from fairray.ray_job import local_runs_folder
from fairray.storage.lease import LEASE_FILE, Lease
from fairray.storage.locations import Remote, is_uri, local_path, reaching, reason
from fairray.storage.uploads import Uploader
from fairray.threads import alongside

INTERVAL_SECONDS = 2
LAST_WAIT_SECONDS = 30
logger = logging.getLogger(__name__)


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
        yield RunFolder(Path(location).expanduser().absolute())
        return
    with ExitStack() as held:
        with reaching(str(location)):
            remote = Remote.at(str(location))
            key = hashlib.sha256(remote.uri.encode()).hexdigest()[:32]
            folder = RunFolder(cache_folder() / "runs" / key, remote.uri)
            uploader = _claim(folder, remote, held)
        with _uploading(folder, uploader):
            yield folder


def _claim(folder: RunFolder, remote: Remote, held: ExitStack) -> Uploader:
    folder.path.parent.mkdir(parents=True, exist_ok=True)
    try:
        held.enter_context(FileLock(folder.path.with_suffix(".lock"), timeout=0))
    except Timeout:
        raise UserError(
            f"another command is writing to {folder}; wait, or choose another with --out"
        ) from None
    if (names := set(remote.files())) and not names & {LEASE_FILE, SUMMARY_NAME}:
        raise UserError(f"{folder} exists and is not a fairray folder; choose another with --out")
    lease, mark = Lease(remote), _unsent_mark(folder)
    last_here = mark.read_text() if mark.exists() else None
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
