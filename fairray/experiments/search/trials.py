"""The trials of a search, as they stand in its folder. Trial 0 is the control."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairray.config import Job, override_job, schema
from fairray.results import Audit, HistoryEntry
from fairray.storage.files import read_json, write_json
from fairray.storage.folder import RunFolder

ENDED = ("finished", "stopped", "failed")


@dataclass(frozen=True)
class Trial:
    """`settings` are the keys that it changes in the job; `error` says why it failed."""

    number: int
    folder: RunFolder
    settings: dict[str, Any]
    error: str | None = None

    @property
    def status(self) -> str:
        if self.error:
            return "failed"
        status = self.folder.summary().status or "pending"
        # A failure counts once the search has noted it: until then it may be the search that was killed.
        return "interrupted" if status == "failed" else status

    def validation(self) -> Audit | None:
        """The metrics of its chosen checkpoint, once it has one."""
        return self.folder.metrics()["validation"] if self.status in ("finished", "stopped") else None

    def epochs(self) -> list[HistoryEntry]:
        return [entry for entry in self.folder.history() if entry.kind == "epoch"]


@dataclass(frozen=True)
class Search:
    """All that a search remembers is on disk, so that resuming it is the same as going on."""

    job: Job
    folder: RunFolder

    @property
    def settings(self) -> schema.Search:
        assert self.job.search
        return self.job.search

    def trials(self) -> list[Trial]:
        return [
            Trial(number, self.folder.child(f"trials/{number:03}"), **entry)
            for number, entry in enumerate(self._entries())
        ]

    def add(self, settings: dict[str, Any]) -> Trial:
        write_json(self._file, {"trials": [*self._entries(), {"settings": settings}]})
        return self.trials()[-1]

    def set_error(self, number: int, error: str | None) -> None:
        entries = self._entries()
        entries[number]["error"] = error
        write_json(self._file, {"trials": entries})

    def name_of(self, trial: Trial) -> str:
        return f"{self.job.name} trial {trial.number}" + ("" if trial.number else " (control)")

    def job_of(self, trial: Trial) -> Job:
        """The job with a trial's settings, as `fairray train` takes it."""
        return override_job(self.job, {**trial.settings, "search": None})

    @property
    def _file(self) -> Path:
        return self.folder.path / "search.json"

    def _entries(self) -> list[dict[str, Any]]:
        return read_json(self._file)["trials"] if self._file.exists() else []
