"""Sends a folder's changes to its remote copy, in an order that leaves a resumable run at every moment."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fairray.folder import RunFolder
from fairray.storage.lease import Lease
from fairray.storage.locations import Remote

Version = tuple[int, int] | None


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
        # A search's own files are read before its trials' and sent after them, so it never claims too much.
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
        """Each before what it vouches for: the summary, steps, their best epochs, then the rest."""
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


def _version(status: os.stat_result) -> Version:
    return status.st_size, status.st_mtime_ns
