"""How a run tells its caller what is going on."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fairray.results import HistoryEntry, TrialRow
from fairray.storage.folder import RunFolder
from fairray.storage.watching import HistoryReader, alongside

POLL_SECONDS = 0.2


class Listener:
    """Receives a run's progress, and ignores it. Subclass it to show progress."""

    def say(self, message: str) -> None:
        """A line worth keeping."""

    @contextmanager
    def stage(self, name: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        """A stretch of work; it yields a function that counts finished units."""
        yield lambda units: None

    def validated(self, record: HistoryEntry) -> None:
        """An epoch's entry in the history."""

    def searched(self, trials: list[TrialRow]) -> None:
        """The trials of a search so far, as the rows of trials.csv."""


class AmongOthers(Listener):
    """For one of several runs side by side: its lines and its bar are named, and its epochs left out."""

    def __init__(self, listener: Listener, title: str) -> None:
        self._listener, self._title = listener, title

    def say(self, message: str) -> None:
        if not message.startswith("Starting"):
            self._listener.say(f"The {self._title}: {message}")

    @contextmanager
    def stage(self, name: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        with self._listener.stage(f"{name} the {self._title}", total, done) as advance:
            yield advance


@dataclass(frozen=True)
class WorkCounter:
    """Lets workers in other processes count finished units: the file grows by a byte for each."""

    path: Path

    def __call__(self, units: int) -> None:
        with self.path.open("ab") as file:
            file.write(bytes(units))


@contextmanager
def counted_by_workers(listener: Listener, name: str, total: int) -> Iterator[WorkCounter]:
    def follow(over: threading.Event) -> None:
        shown, last_look = 0, False
        while not last_look:
            last_look = over.wait(POLL_SECONDS)
            # A worker that takes over from a lost one counts its units again.
            done = min(total, os.fstat(file.fileno()).st_size)
            advance(done - shown)
            shown = done

    with tempfile.NamedTemporaryFile() as file, listener.stage(name, total) as advance, alongside(follow):
        yield WorkCounter(Path(file.name))


@contextmanager
def following(folder: RunFolder, listener: Listener, done: int, steps: int) -> Iterator[None]:
    """Pass on what workers add to the history, which reads the same in this process as under Ray."""
    reader = HistoryReader(folder, after=(done, True))
    events_shown = len(folder.events())

    def follow(over: threading.Event) -> None:
        nonlocal events_shown
        while True:
            last_look = over.wait(POLL_SECONDS)
            for event in folder.events()[events_shown:]:
                listener.say(event)
                events_shown += 1
            for entry in reader.new_entries():
                if entry.kind == "step":
                    advance(1)
                else:
                    listener.validated(entry)
            if last_look:
                return

    with listener.stage("Training", steps, done) as advance, alongside(follow):
        yield
