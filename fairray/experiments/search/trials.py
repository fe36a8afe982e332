"""The trials of a search, as they stand in its folder. Trial 0 is the control."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairray.config import Job, override_job
from fairray.config.search import SearchSettings
from fairray.evaluation.auditing import audit
from fairray.evaluation.predictions import read_pooled
from fairray.experiments.folds import FINAL, Fold
from fairray.experiments.workspace import Run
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
    # With `search.folds`, the runs of its other folds.
    others: Sequence[RunFolder] = ()

    @property
    def runs(self) -> list[RunFolder]:
        return [self.folder, *self.others]

    @property
    def status(self) -> str:
        if self.error:
            return "failed"
        status = self.folder.summary().status or "pending"
        if status == "finished" and self.others and not self.pooled_file.exists():
            return "running"
        # A failure counts once the search has noted it: until then it may be the search that was killed.
        return "interrupted" if status == "failed" else status

    def validation(self) -> Audit | None:
        """The metrics of its chosen checkpoint, once it has one; with folds, of all their held-out rows."""
        if self.others:
            return Audit(**read_json(self.pooled_file)) if self.status == "finished" else None
        return self.folder.metrics()["validation"] if self.status in ("finished", "stopped") else None

    @property
    def pooled_file(self) -> Path:
        return self.folder.path / "pooled.json"

    def converged(self) -> bool:
        summaries = (run.summary() for run in self.runs)
        return all(summary.heads_converged and not summary.unconverged_steps for summary in summaries)

    def epochs(self) -> list[HistoryEntry]:
        return [entry for entry in self.folder.history() if entry.kind == "epoch"]


@dataclass(frozen=True)
class Search:
    """All that a search remembers is on disk, so that resuming it is the same as going on.

    Inside a study's `fold`, it never sees that fold's test rows.
    """

    job: Job
    folder: RunFolder
    fold: Fold | None = None

    @property
    def settings(self) -> SearchSettings:
        assert self.job.search
        return self.job.search

    def trials(self) -> list[Trial]:
        trials = []
        for number, entry in enumerate(self._entries()):
            name = f"trials/{self._prefix}{number:03}"
            others = [
                self.folder.child(f"{name}-{fold}") for fold in range(2, (self.settings.folds or 1) + 1)
            ]
            trials.append(Trial(number, self.folder.child(name), **entry, others=others))
        return trials

    def add(self, settings: dict[str, Any]) -> Trial:
        write_json(self._file, {"trials": [*self._entries(), {"settings": settings}]})
        return self.trials()[-1]

    def set_error(self, number: int, error: str | None) -> None:
        entries = self._entries()
        entries[number]["error"] = error
        write_json(self._file, {"trials": entries})

    def name_of(self, trial: Trial) -> str:
        return f"{self.job.name} {self._prefix}trial {trial.number}" + ("" if trial.number else " (control)")

    def job_of(self, trial: Trial) -> Job:
        """The job with a trial's settings, as `fairray train` takes it."""
        return override_job(self.job, {**trial.settings, "search": None})

    def runs_of(self, trial: Trial) -> list[Run]:
        """One, or one for each of `search.folds`. None of them gets the test rows."""
        job = override_job(self.job_of(trial), self.fold.settings if self.fold else {})
        runs, count = [], self.settings.folds if trial.others else None
        for number, folder in enumerate(trial.runs, start=1):
            rows = {"data.inner_hold_out": {"fold": number, "of": count}} if count else {}
            name = self.name_of(trial) + f", fold {number}" * (number > 1)
            details = {"name": name, "role": "trial" if trial.number else "control"}
            in_fold = override_job(job, {**rows, "evaluation.test": bool(count)})
            runs.append(Run(in_fold, folder, last_stage="score", tracked=False, details=details))
        return runs

    def pool(self, trial: Trial) -> None:
        """Once all its folds are trained."""
        write_json(trial.pooled_file, audit(read_pooled(trial.runs, "test"), resamples=0))

    @property
    def _prefix(self) -> str:
        return f"{self.fold.name}-" if self.fold and self.fold.name != FINAL else ""

    @property
    def _file(self) -> Path:
        return self.folder.path / f"{self._prefix}search.json"

    def _entries(self) -> list[dict[str, Any]]:
        return read_json(self._file)["trials"] if self._file.exists() else []
