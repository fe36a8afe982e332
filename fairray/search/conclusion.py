"""Ends a search: picks the winner, reruns it against the control, and writes the outputs."""

from dataclasses import dataclass
from typing import Any

from fairray.config import dump_job, override_job
from fairray.evaluation.wording import name_of, points
from fairray.files import read_json, write_json, write_text
from fairray.folder import RunFolder
from fairray.run.assembly import Runner
from fairray.run.study import arms_of, places, train_and_compare
from fairray.search.judging import Judge, trial_rows
from fairray.search.trials import Ledger, Trial
from fairray.spreadsheet import to_csv


@dataclass(frozen=True)
class SearchResult:
    """`winner` is a trial's number, and None if no trial qualified; `comparison` is then None too."""

    folder: RunFolder
    trials: list[dict[str, Any]]
    winner: int | None
    description: str
    comparison: dict[str, Any] | None


def read_result(ledger: Ledger) -> SearchResult:
    folder, summary = ledger.folder, ledger.folder.summary()
    comparison = (
        read_json(folder.comparison_file) | places(folder, folder.comparison_report_file, ledger.job)
        if summary["winner"]
        else None
    )
    return SearchResult(
        folder, trial_rows(ledger, summary["winner"]), summary["winner"], summary["selection"], comparison
    )


def select(ledger: Ledger) -> None:
    """Once this is in the summary, the search tries nothing more: the test split may have been opened."""
    trials, folder = ledger.trials(), ledger.folder
    winner = Judge(ledger.job).winner(trials)
    write_json(folder.metrics_file, {"validation": (winner or trials[0]).validation()})
    if winner:
        winner.folder.update_summary(role="winner", name=f"{trial_name(ledger, winner)} (winner)")
    folder.update_summary(winner=winner and winner.number, selection=_selection(ledger, winner))


def conclude(ledger: Ledger, runner: Runner) -> None:
    from fairray.report import write_search_report

    folder, summary, trials = ledger.folder, ledger.folder.summary(), ledger.trials()
    control, best = ledger.job_of(trials[0]), ledger.job_of(trials[summary["winner"] or 0])
    rows = trial_rows(ledger, summary["winner"])
    write_text(folder.trials_file, to_csv(rows))
    write_text(folder.best_job_file, dump_job(override_job(best, {"name": f"{best.name[:95]}-best"})))
    runner.listener.say(summary["selection"])
    comparison, description = None, summary["selection"]
    if summary["winner"]:
        comparison = train_and_compare(runner, best, control, folder)
        write_json(folder.comparison_file, comparison)
        description += f" Verdict: {comparison['verdict']}. {comparison['reason']}"
    write_search_report(folder, rows, comparison, *arms_of(best, control, folder))
    folder.update_summary(
        status="finished", verdict=comparison and comparison["verdict"], description=description
    )


def trial_name(ledger: Ledger, trial: Trial) -> str:
    return f"{ledger.job.name} trial {trial.number}" + ("" if trial.number else " (control)")


def _selection(ledger: Ledger, winner: Trial | None) -> str:
    judge, margin = Judge(ledger.job), points(ledger.job.comparison.margin)
    tried = ledger.trials()[1:]
    failed = sum(trial.status == "failed" for trial in tried)
    failures = f"{failed} of {len(tried)} trials failed; trials.csv says why. " if failed else ""
    if winner is None and failed == len(tried):
        return f"{failures}No trial could be judged, so best.yaml is the control."
    if winner is None:
        return failures + (
            f"No trial had a better {name_of(judge.metric)} than the control while staying within "
            f"{margin} points of its accuracy. best.yaml is the control, and the test split stays shut."
        )
    settings = ", ".join(f"{key} {value}" for key, value in winner.settings.items())
    after, before = (
        judge.figure(trial.validation() or {}, judge.metric) for trial in (winner, ledger.trials()[0])
    )
    return failures + (
        f"Trial {winner.number} wins, with {settings}: on validation its {name_of(judge.metric)} is "
        f"{points(after or 0)}, and the control's {'not estimable' if before is None else points(before)}."
    )
