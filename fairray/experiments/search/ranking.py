"""Ranks trials by their validation metrics, each against the control's: at the end, and to stop early."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from fairray.config import Job
from fairray.evaluation.metrics import GAP_PARTS
from fairray.evaluation.requirements import checked_in_audit
from fairray.evaluation.tasks import task_of
from fairray.evaluation.wording import name_of, points
from fairray.experiments.search.space import value_at
from fairray.experiments.search.stopping import EarlyStopping
from fairray.experiments.search.trials import Search, Trial
from fairray.results import Audit, HistoryEntry, TrialRow

# A point beyond the margin or short of a requirement outweighs this many points of the metric.
SHORTFALL_WEIGHT = 5
WORST_FITNESS = -2 * SHORTFALL_WEIGHT - 1.0


@dataclass(frozen=True)
class Ranking:
    job: Job

    @property
    def metric(self) -> str:
        assert self.job.search and self.job.search.metric
        return self.job.search.metric

    def value(self, audit: Audit, name: str) -> float | None:
        return audit.metric(name, self.job.comparison.first_attribute)

    def fitness(self, audit: Audit, control: Audit) -> float:
        """Higher is better. It steers the proposals and early stopping; `objection` decides who may win."""
        value = self.value(audit, self.metric)
        if value is None or audit.collapsed:
            return WORST_FITNESS
        shortfall = max(self._losses(audit, control).values(), default=0) - self.job.comparison.margin
        merit, enough = -value if self.metric in GAP_PARTS else value, self.job.requirements.gap
        if enough and self.metric == self.job.comparison.gap and value <= enough:
            # A smaller gap than was asked for is not worth any accuracy.
            merit = -enough * (1 - (self.value(audit, task_of(self.job).ranked_by[0]) or 0))
        return max(WORST_FITNESS, merit - SHORTFALL_WEIGHT * (max(shortfall, 0) + self.unmet(audit)))

    def unmet(self, audit: Audit) -> float:
        """By how much the job's requirements are missed on average, as measured."""
        stated = self.job.requirements
        shortfalls = [
            max(0, of.value - of.bound if of.metric == "gap" else of.bound - of.value)
            for of in (checked_in_audit(self.job, audit) if stated.gap or stated.minimums else ())
            if of.value is not None
        ]
        return fmean(shortfalls or [0])

    def objection(self, trial: Trial, control: Audit) -> str | None:
        """Why a trial cannot win, if it cannot."""
        audit = trial.validation()
        if audit is None or trial.status != "finished":
            reasons = {"failed": f"failed: {trial.error}", "stopped": "stopped early"}
            return reasons.get(trial.status, "not finished")
        if audit.collapsed:
            return "collapsed"
        if not trial.converged():
            return "the distance did not converge"
        if self.value(audit, self.metric) is None:
            return f"its {name_of(self.metric)} cannot be estimated"
        for name, loss in self._losses(audit, control).items():
            if loss > self.job.comparison.margin:
                return f"its {name} " + (
                    "cannot be estimated" if math.isinf(loss) else f"fell by {points(loss)}"
                )
        if self.fitness(audit, control) <= self.fitness(control, control):
            if self.unmet(audit) > self.unmet(control):
                return "it is further from the requirements than the control"
            if self.job.requirements.gap and not self.unmet(control):
                return "the control meets the requirements, and is as accurate"
            return f"its {name_of(self.metric)} is no better than the control's"
        return None

    def winner(self, trials: list[Trial]) -> Trial | None:
        """The best that nothing speaks against, of those that meet the requirements if any does."""
        control = trials[0].validation()
        assert control
        qualified = [trial for trial in trials[1:] if self.objection(trial, control) is None]
        ranks = {
            trial.number: (not self.unmet(audit), self.fitness(audit, control))
            for trial in qualified
            if (audit := trial.validation())
        }
        return max(qualified, key=lambda trial: ranks[trial.number], default=None)

    def _losses(self, audit: Audit, control: Audit) -> dict[str, float]:
        """By the metric's name in words. No finding may lose more than the margin either."""
        task = task_of(self.job)
        pairs = {name_of(key): (self.value(control, key), self.value(audit, key)) for key in task.ranked_by}
        for finding, before in (control.findings or {}).items():
            after = (audit.findings or {})[finding]
            pairs |= {
                f"{name_of(name)} for {finding}": (before.estimate(name).value, after.estimate(name).value)
                for name in task.guarded
            }
        return {
            name: math.inf if after is None else before - after
            for name, (before, after) in pairs.items()
            if before is not None
        }


def trial_rows(search: Search, winner: int | None = None) -> list[TrialRow]:
    """The rows of trials.csv."""
    ranking, trials, rows = Ranking(search.job), search.trials(), []
    control = trials[0].validation() if trials else None
    gap, ranked = str(search.job.comparison.gap), (*task_of(search.job).ranked_by, ranking.metric)
    columns = {"gap": gap} | {name: name for name in ranked if name != gap}
    for trial in trials:
        audit, summary = trial.validation(), trial.folder.summary()
        row: dict[str, Any] = {"trial": trial.number, "status": trial.status}
        for key in dict.fromkeys(["fairness.lambda", *search.settings.space]):
            row[key] = trial.settings[key] if key in trial.settings else value_at(search.job, key)
        row |= {"epochs": len(trial.epochs()), "selected_epoch": summary.selected_epoch}
        row |= {column: ranking.value(audit, name) if audit else None for column, name in columns.items()}
        if trial.number in (0, winner):
            row["outcome"] = "winner" if trial.number else "control"
        else:
            row["outcome"] = (ranking.objection(trial, control) or "qualifies") if control else None
        converged = trial.converged() if audit else None
        rows.append(TrialRow(**row, converged=converged, seconds=summary.seconds))
    return rows


def rung_result(search: Search, trial: Trial, entry: HistoryEntry) -> dict[str, Any] | None:
    """What ASHA ranks, if an epoch is at a rung: its fitness against the control at the same stage."""
    job = search.job_of(trial)
    rung = EarlyStopping(trial.folder, job).rung_at(entry.epoch)
    if rung is None:
        return None
    control = search.trials()[0]
    stages = [earlier.validation for earlier in control.epochs()] or [control.validation()]
    same_stage = stages[math.ceil(entry.epoch * len(stages) / job.train.epochs) - 1]
    assert entry.validation and same_stage
    fitness = Ranking(search.job).fitness(entry.validation, same_stage)
    return {"progress": rung, "epoch": entry.epoch, "fitness": fitness}
