"""Judges trials on validation figures, each against the control's."""

import math
from dataclasses import dataclass
from typing import Any

from fairray.config import Job
from fairray.evaluation.gaps import GAP_PARTS
from fairray.evaluation.wording import name_of, points
from fairray.search.space import value_at
from fairray.search.trials import Ledger, Trial

Audit = dict[str, Any]
# When trials are ranked, a point lost beyond the margin outweighs this many points of the metric.
SHORTFALL_WEIGHT = 5
WORST_MERIT = -SHORTFALL_WEIGHT - 1.0


@dataclass(frozen=True)
class Judge:
    job: Job

    @property
    def metric(self) -> str:
        assert self.job.search and self.job.search.metric
        return self.job.search.metric

    @property
    def guards(self) -> tuple[str, ...]:
        """The figures that must stay within the margin of the control's."""
        return (
            ("auc", "worst_auc", "balanced_accuracy") if self.job.data.label else ("recall", "worst_recall")
        )

    def figure(self, audit: Audit, name: str) -> float | None:
        return audit[name] if name in audit else audit["attributes"][self.job.comparison.attribute].get(name)

    def merit(self, audit: Audit, control: Audit) -> float:
        """Higher is better. It steers the proposals and early stopping; `objection` decides who may win."""
        value = self.figure(audit, self.metric)
        if value is None or audit["collapsed"]:
            return WORST_MERIT
        shortfall = max(self._losses(audit, control).values(), default=0) - self.job.comparison.margin
        return max(
            WORST_MERIT,
            (-value if self.metric in GAP_PARTS else value) - SHORTFALL_WEIGHT * max(shortfall, 0),
        )

    def objection(self, trial: Trial, control: Audit) -> str | None:
        """Why a trial cannot win, if it cannot."""
        audit = trial.validation()
        if audit is None or trial.status != "finished":
            return {"failed": f"failed: {trial.error}", "stopped": "stopped early"}.get(
                trial.status, "not finished"
            )
        if audit["collapsed"]:
            return "collapsed"
        if trial.folder.summary()["unconverged_steps"]:
            return "the distance did not converge"
        if self.figure(audit, self.metric) is None:
            return f"its {name_of(self.metric)} cannot be estimated"
        for name, loss in self._losses(audit, control).items():
            if loss > self.job.comparison.margin:
                return f"its {name_of(name)} " + (
                    "cannot be estimated" if math.isinf(loss) else f"fell by {points(loss)}"
                )
        if self.merit(audit, control) <= self.merit(control, control):
            return f"its {name_of(self.metric)} is no better than the control's"
        return None

    def winner(self, trials: list[Trial]) -> Trial | None:
        """The best trial that nothing speaks against; of equals, the first."""
        control = trials[0].validation()
        assert control
        qualified = [trial for trial in trials[1:] if self.objection(trial, control) is None]
        return max(qualified, key=lambda trial: self.merit(trial.validation() or {}, control), default=None)

    def _losses(self, audit: Audit, control: Audit) -> dict[str, float]:
        pairs = {name: (self.figure(control, name), self.figure(audit, name)) for name in self.guards}
        return {
            name: math.inf if after is None else before - after
            for name, (before, after) in pairs.items()
            if before is not None
        }


def trial_rows(ledger: Ledger, winner: int | None = None) -> list[dict[str, Any]]:
    """The rows of trials.csv."""
    judge, trials, rows = Judge(ledger.job), ledger.trials(), []
    control = trials[0].validation() if trials else None
    for trial in trials:
        audit, summary = trial.validation(), trial.folder.summary()
        row = {"trial": trial.number, "status": trial.status}
        for key in dict.fromkeys(["fairness.lambda", *ledger.search.space]):
            row[key] = trial.settings[key] if key in trial.settings else value_at(ledger.job, key)
        row |= {"epochs": len(trial.epochs()), "selected_epoch": summary.get("selected_epoch")}
        for column, name in {
            "gap": ledger.job.comparison.gap,
            **{n: n for n in (*judge.guards, judge.metric)},
        }.items():
            if column == "gap" or name != ledger.job.comparison.gap:
                row[column] = judge.figure(audit, str(name)) if audit else None
        if trial.number in (0, winner):
            row["outcome"] = "winner" if trial.number else "control"
        else:
            row["outcome"] = (judge.objection(trial, control) or "qualifies") if control else None
        converged = not summary["unconverged_steps"] if audit else None
        rows.append(row | {"converged": converged, "seconds": summary.get("seconds")})
    return rows
