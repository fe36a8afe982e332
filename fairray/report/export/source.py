"""What a finished folder holds for an export. Every figure is read from it, and none is computed anew."""

import csv
import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fairray.config import Job
from fairray.errors import UserError
from fairray.evaluation.tasks import Task, task_of
from fairray.evaluation.wording import sentence
from fairray.report.pages import judged_audit
from fairray.results import Audit, Comparison, RunSummary, TrialRow
from fairray.storage.files import REWRITE, damaged
from fairray.storage.folder import ARMS, RunFolder, arm_folder, by_seed

ALONE = "model"


@dataclass(frozen=True)
class Source:
    """A run has an `audit`, and two arms have a `comparison`. A search without a winner has neither.

    `runs` are those that were judged, by arm. Those of a study's `comparison.arms` are in `further_runs`.
    """

    folder: RunFolder
    split: str
    runs: Mapping[str, Sequence[RunFolder]]
    audit: Audit | None = None
    comparison: Comparison | None = None
    further_runs: Mapping[str, Sequence[RunFolder]] = field(default_factory=dict)
    # On what is left out of a run's figures.
    remarks: Sequence[str] = ()

    @property
    def runs_by_title(self) -> dict[str, Sequence[RunFolder]]:
        """The runs of every arm. The names that the user gave stay as they are."""
        return {sentence(arm): runs for arm, runs in self.runs.items()} | dict(self.further_runs)

    @property
    def rivals(self) -> list[RunFolder]:
        """A run of each arm but the candidate."""
        return [*self.runs.get("control", [])[:1], *(runs[0] for runs in self.further_runs.values())]

    @cached_property
    def jobs(self) -> dict[str, list[Job]]:
        return {arm: [run.job() for run in runs] for arm, runs in self.runs.items()} or {
            ALONE: [self.folder.job()]
        }

    @cached_property
    def summaries(self) -> list[RunSummary]:
        """Those of the model's runs, or of the candidate's."""
        return [run.summary() for run in [[self.folder], *self.runs.values()][-1]]

    @cached_property
    def job(self) -> Job:
        """The model's, or the candidate's. In a search, a fold with no winner is passed over."""
        return max([*self.jobs.values()][-1], key=lambda job: job.fairness.lambda_)

    @property
    def task(self) -> Task:
        return task_of(self.job)

    @cached_property
    def folds(self) -> dict[str, RunFolder]:
        """The first seed's runs, by the names of their folds. Empty where there is one split."""
        runs = next(iter(by_seed(self.runs.get("candidate", [])).values()), [])
        held_out = [(each, run) for run in runs if len(runs) > 1 and (each := run.job().data.held_out)]
        return {
            each.site or f"Fold {each.fold}": run
            for each, run in sorted(held_out, key=lambda pair: pair[0].fold or 0)
        }

    @cached_property
    def trials(self) -> list[TrialRow]:
        if self.folder.summary().kind != "search":
            return []
        text = self.folder.trials_file.read_text(encoding="utf-8", errors="replace")
        rows = list(csv.DictReader(io.StringIO(text)))
        if not rows or any(None in row.values() or "outcome" not in row for row in rows):
            raise damaged(self.folder.trials_file, REWRITE)
        return [TrialRow(**{key: _value(cell) for key, cell in row.items()}) for row in rows]


def read_source(folder: RunFolder) -> Source:
    if not (summary := folder.summary()) or summary.kind == "monitoring":
        raise UserError(f"{folder} holds no run, study or search; give a folder that fairray wrote")
    if not folder.finished:
        raise UserError(f"{folder} is not finished (status: {summary.status}); run its command again")
    if summary.kind == "search" and not summary.winner:
        return Source(folder, "validation", {})
    if summary.kind in ("run", None):
        if not (audit := judged_audit(folder)).resamples:
            raise UserError(f"{folder} has no intervals of its own; export the folder that it is part of")
        return Source(folder, str(audit.split), {ALONE: [folder]}, audit=audit)
    comparison = folder.comparison()
    folds, arms = comparison.folds, comparison.arms or {}
    runs = {arm: judged_runs(folder, arm, getattr(comparison, arm).seeds, folds) for arm in ARMS}
    further = {name: judged_runs(folder, name, arm.candidate.seeds, folds) for name, arm in arms.items()}
    return Source(folder, comparison.split, runs, comparison=comparison, further_runs=further)


def judged_runs(folder: RunFolder, arm: str, seeds: list[int], folds: int) -> list[RunFolder]:
    found = by_seed(
        run for run in folder.children() if run.path.parent.name == arm_folder(arm) and run.finished
    )
    if any(len(found.get(seed, [])) != folds for seed in seeds):
        raise UserError(f"{folder} lacks the runs behind its verdict; export their study, or each run")
    return [run for seed in seeds for run in found[seed]]


def _value(cell: str) -> Any:
    for kind in int, float:
        with suppress(ValueError):
            return kind(cell)
    return {"": None, "True": True, "False": False}.get(cell, cell)
