"""Progress on standard error: bars on a terminal, plain lines in a log."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from fairray.cli.tables import console, printable, rendered
from fairray.evaluation.tasks import task_of
from fairray.evaluation.wording import points, short_name
from fairray.experiments.listener import Listener
from fairray.report.tables.results import trials_table
from fairray.report.tables.table import printed
from fairray.results import Audit, HistoryEntry, TrialRow

SECONDS_BETWEEN_LINES = 30
# Workers that began together finish together, which is no rate yet.
SECONDS_FOR_A_RATE = 5


@contextmanager
def shown_progress() -> Iterator[Listener]:
    terminal = _Terminal()
    try:
        with terminal.live:
            yield terminal
    except KeyboardInterrupt:
        terminal.say("Interrupted. The same command resumes from the last checkpoint.")
        raise


class Pace:
    """A stage's rate and the time left.

    It counts from the first finished unit, since the wait for workers and their models is paid only once.
    """

    def __init__(self, total: int, done: int) -> None:
        self.total, self.done = total, done
        self._first: tuple[float, int] | None = None
        self._rate = 0.0

    def advance(self, units: int, now: float) -> None:
        self.done += units
        if units:
            since, before = self._first = self._first or (now, self.done)
            if now - since >= SECONDS_FOR_A_RATE:
                self._rate = (self.done - before) / (now - since)

    def __str__(self) -> str:
        if not self._rate:
            return ""
        rate = f"{self._rate:,.1f} a second" if self._rate >= 1 else f"one in {duration(1 / self._rate)}"
        return f"{rate}, {duration((self.total - self.done) / self._rate)} left"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 100 else f"{minutes // 60} h {minutes % 60} min"


class _Terminal(Listener):
    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._bars = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[pace]}"),
        )
        self._trial_states: dict[int, str] = {}
        self.live = Live(
            self._bars, console=self._console, transient=True, redirect_stdout=False, refresh_per_second=4
        )

    def say(self, message: str) -> None:
        self._console.print(printable(message), soft_wrap=True)

    @contextmanager
    def stage(self, name: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        task, pace = self._bars.add_task(name, total=total, completed=done, pace=""), Pace(total, done)
        said_at = -math.inf

        def advance(units: int) -> None:
            nonlocal said_at
            pace.advance(units, now := time.monotonic())
            self._bars.update(task, completed=pace.done, pace=str(pace))
            if not self._console.is_terminal and now - said_at > SECONDS_BETWEEN_LINES:
                said_at = now
                self.say(", ".join(filter(None, [f"{name}: {pace.done:,} of {total:,}", str(pace)])))

        advance(0)
        try:
            yield advance
        finally:
            self._bars.remove_task(task)

    def validated(self, record: HistoryEntry) -> None:
        assert record.validation
        audit, task = record.validation, task_of(record.validation)

        def gaps(rows: Audit) -> str:
            return ", ".join(f"{name} {points(rows.metric(task.gaps[0], name))}" for name in rows.attributes)

        headline = f"{short_name(task.headline)} {points(audit.estimate(task.headline).value)}"
        line = f"Epoch {record.epoch}: validation {headline}; {short_name(task.gaps[0])}: {gaps(audit)}"
        self.say(line + (f" (on training rows: {gaps(record.training)})" if record.training else ""))

    def searched(self, trials: list[TrialRow]) -> None:
        if self._console.is_terminal:
            latest = trials[-(self._console.height - 6) :]
            table = rendered(trials_table(latest), self._console.width) if latest else ()
            self.live.update(Group(*table, self._bars))
            return
        for trial in trials:
            if self._trial_states.get(trial.trial) != trial.status:
                self._trial_states[trial.trial] = trial.status
                row = trials_table([trial])
                cells = zip(row.columns, (printed(cell)[0] for cell in row.rows[0]), strict=True)
                self.say(", ".join(f"{title} {cell}" for title, cell in cells if cell != "n/a"))
