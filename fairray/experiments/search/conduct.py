"""A search, start to finish: run the trials, select the winner, and study it against the control."""

import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from fairray.config import dump_job, override_job
from fairray.errors import RunError
from fairray.evaluation.wording import name_of, points
from fairray.experiments.checking import check_dataset
from fairray.experiments.lifecycle import claimed, is_done
from fairray.experiments.listener import Listener
from fairray.experiments.run import Runner
from fairray.experiments.search.ranking import Ranking, trial_rows
from fairray.experiments.search.trials import Search, Trial
from fairray.experiments.study import Study
from fairray.report.spreadsheet import to_csv
from fairray.results import Audit, Comparison, TrialRow
from fairray.storage.files import read_json, write_json, write_text
from fairray.storage.folder import RunFolder
from fairray.storage.watching import alongside

REFRESH_SECONDS = 1


@dataclass(frozen=True)
class SearchResult:
    """`winner` is a trial's number, and None if no trial qualified; `comparison` is then None too."""

    folder: RunFolder
    trials: list[TrialRow]
    winner: int | None
    description: str
    comparison: Comparison | None


def run_search(search: Search, runner: Runner, run_trials: Callable[[Search], None]) -> SearchResult:
    """`run_trials` runs those that the search still lacks. The same call resumes an interrupted search."""
    job, folder = search.job, search.folder
    dataset = runner.dataset(job, folder)
    warnings = check_dataset(job, dataset)
    if not is_done(folder, job, dataset, "search"):
        # The cache fills once for all trials.
        runner.prepare(job, dataset, folder)
        with claimed(folder, job, dataset, "search", warnings=warnings), closing(runner.launcher):
            if folder.summary().selection is None:
                _run_trials(search, runner.listener, run_trials)
                select(search)
            _conclude(search, runner)
    summary, comparison = folder.summary(), None
    if summary.winner:
        stored = Comparison(read_json(folder.comparison_file))
        comparison = _study_of(search).with_places(stored, folder.comparison_report_file)
    return SearchResult(
        folder, trial_rows(search, summary.winner), summary.winner, str(summary.selection), comparison
    )


def _run_trials(search: Search, listener: Listener, run_trials: Callable[[Search], None]) -> None:
    def refresh(over: threading.Event) -> None:
        while not over.wait(REFRESH_SECONDS):
            listener.searched(trial_rows(search))

    if trials := search.trials():
        listener.say(f"Resuming the search, with {len(trials)} of {search.settings.trials} trials begun.")
        search.set_error(0, None)
    with alongside(refresh):
        run_trials(search)
    listener.searched(trial_rows(search))
    if error := search.trials()[0].error:
        raise RunError(f"the control failed, so no trial can be judged: {error}")


def select(search: Search) -> None:
    """Once this is in the summary, the search tries nothing more: the test split may have been opened."""
    trials, folder = search.trials(), search.folder
    winner = Ranking(search.job).winner(trials)
    write_json(folder.metrics_file, {"validation": (winner or trials[0]).validation()})
    if winner:
        winner.folder.update_summary(role="winner", name=f"{search.name_of(winner)} (winner)")
    folder.update_summary(winner=winner and winner.number, selection=_selection(search, winner))


def _study_of(search: Search) -> Study:
    """Without a winner, the control stands in for it."""
    trials = search.trials()
    return Study(
        search.folder, *(search.job_of(trials[number]) for number in (0, search.folder.summary().winner or 0))
    )


def _conclude(search: Search, runner: Runner) -> None:
    from fairray.report.pages import write_search_report

    folder, summary, study = search.folder, search.folder.summary(), _study_of(search)
    rows, best = trial_rows(search, summary.winner), study.candidate
    write_text(folder.trials_file, to_csv(rows))
    write_text(folder.best_job_file, dump_job(override_job(best, {"name": f"{best.name[:95]}-best"})))
    runner.listener.say(description := str(summary.selection))
    comparison = study.train_and_compare(runner, folder.comparison_report_file) if summary.winner else None
    if comparison:
        description += f" Verdict: {comparison.verdict}. {comparison.reason}"
    write_search_report(folder, rows, comparison)
    folder.update_summary(
        status="finished", verdict=comparison and comparison.verdict, description=description
    )


def _selection(search: Search, winner: Trial | None) -> str:
    ranking, margin = Ranking(search.job), points(search.job.comparison.margin)
    tried = search.trials()[1:]
    failed = sum(trial.status == "failed" for trial in tried)
    failures = f"{failed} of {len(tried)} trials failed; trials.csv says why. " if failed else ""
    if winner is None and failed == len(tried):
        return f"{failures}No trial could be judged, so best.yaml is the control."
    if winner is None:
        return failures + (
            f"No trial had a better {name_of(ranking.metric)} than the control while staying within "
            f"{margin} points of its accuracy. best.yaml is the control, and the test split stays shut."
        )
    settings = ", ".join(f"{key} {value}" for key, value in winner.settings.items())
    after, before = (
        ranking.value(trial.validation() or Audit(), ranking.metric) for trial in (winner, search.trials()[0])
    )
    return failures + (
        f"Trial {winner.number} wins, with {settings}: on validation its {name_of(ranking.metric)} is "
        f"{points(after or 0)}, and the control's {'not estimable' if before is None else points(before)}."
    )
