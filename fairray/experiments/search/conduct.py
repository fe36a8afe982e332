"""A search, start to finish: run the trials, select the winner, and study it against the control."""

import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

from fairray.config import Job, dump_job, override_job
from fairray.errors import RunError
from fairray.evaluation.wording import name_of, points
from fairray.experiments.checking import check_dataset, seed_warnings
from fairray.experiments.conclusion import conclude
from fairray.experiments.folds import Fold, final_fold, folds_of
from fairray.experiments.lifecycle import claimed, is_done
from fairray.experiments.listener import Listener
from fairray.experiments.search.ranking import Ranking, trial_rows
from fairray.experiments.search.space import value_at
from fairray.experiments.search.trials import Search, Trial
from fairray.experiments.study import Study
from fairray.experiments.workspace import Workspace
from fairray.report.spreadsheet import to_csv
from fairray.results import Comparison, TrialRow
from fairray.storage.files import write_json, write_text
from fairray.storage.folder import RunFolder
from fairray.storage.watching import alongside

REFRESH_SECONDS = 1
CHOSEN_ON_THE_FOLDS = (
    "# These settings were chosen on all the rows of the search's folds, so those rows cannot test them.\n"
    "# Quote the search's verdict. Turn evaluation.test or comparison.folds on only for other data.\n"
)


@dataclass(frozen=True)
class SearchResult:
    """A search's `winner`, as a trial's number, and its `comparison`. Both are None if none qualified."""

    folder: RunFolder
    trials: list[TrialRow]
    winner: int | None
    description: str
    comparison: Comparison | None


def run_search(search: Search, workspace: Workspace, run_trials: Callable[[Search], None]) -> SearchResult:
    """`run_trials` runs those that the search still lacks. The same call resumes an interrupted search."""
    job, folder = search.job, search.folder
    dataset = workspace.dataset(job, rehearsed=not folder.finished)
    warnings, folds = check_dataset(job, dataset), folds_of(job, dataset)
    search = replace(search, fold=final_fold(job) if folds else None)
    if not is_done(folder, job, dataset, "search"):
        for fold in folds:
            check_dataset(in_fold := override_job(job, fold.settings), workspace.dataset(in_fold))
        workspace.warn(seed_warnings(job))
        from fairray.experiments.stages import prepare

        # The cache fills once for all trials.
        prepare(job, dataset, workspace, folder)
        with claimed(folder, job, dataset, "search", warnings=warnings), closing(workspace.executor):
            if folder.summary().selection is None:
                _run_trials(search, workspace.listener, run_trials)
                select(search)
            for fold in folds if folder.summary().winner else []:
                _search_in(replace(search, fold=fold), fold.name, workspace.listener, run_trials)
            _conclude(search, _study_of(search, folds), workspace)
    summary, comparison = folder.summary(), None
    if summary.winner:
        comparison = _study_of(search, folds).with_places(folder.comparison(), folder.comparison_report_file)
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


def _search_in(search: Search, fold: str, listener: Listener, run_trials: Callable[[Search], None]) -> None:
    """The winner on all rows has seen every fold's test rows, so each fold is judged with one of its own."""
    winners = search.folder.summary().fold_winners or {}
    if fold not in winners:
        listener.say(f"Searching inside {fold}.")
        _run_trials(search, listener, run_trials)
        winner = Ranking(search.job).winner(search.trials())
        search.folder.update_summary(fold_winners=winners | {fold: winner and winner.number})


def select(search: Search) -> None:
    """Once this is in the summary, the search tries nothing more: the test split may have been opened."""
    trials, folder = search.trials(), search.folder
    winner = Ranking(search.job).winner(trials)
    write_json(folder.metrics_file, {"validation": (winner or trials[0]).validation()})
    if winner:
        winner.folder.update_summary(role="winner", name=f"{search.name_of(winner)} (winner)")
    folder.update_summary(winner=winner and winner.number, selection=_selection(search, winner))


def _study_of(search: Search, folds: list[Fold]) -> Study:
    """Without a winner, the control stands in for it."""
    trials, summary = search.trials(), search.folder.summary()
    winner, searched = trials[summary.winner or 0], []
    # What the winner on all rows changed goes back to the job's own value, unless a fold's winner sets it.
    unchanged = {key: value_at(search.job, key) for key in winner.settings}
    for fold in folds if summary.fold_winners else []:
        own = replace(search, fold=fold).trials()[(summary.fold_winners or {})[fold.name] or 0]
        searched.append(replace(fold, searched=unchanged | own.settings))
    return Study(search.folder, search.job_of(trials[0]), search.job_of(winner), searched)


def _conclude(search: Search, study: Study, workspace: Workspace) -> None:
    from fairray.report.pages import write_search_report

    folder, summary = search.folder, search.folder.summary()
    rows = trial_rows(search, summary.winner)
    write_text(folder.trials_file, to_csv([row.to_dict() for row in rows]))
    write_text(folder.best_job_file, _best_yaml(study.candidate))
    workspace.listener.say(description := str(summary.selection))
    comparison = study.train_and_compare(workspace, folder.comparison_report_file) if summary.winner else None
    write_search_report(folder, rows, comparison)
    if comparison:
        conclude(folder, comparison, description)
    else:
        folder.update_summary(status="finished", verdict=None, description=description)


def _best_yaml(winner: Job) -> str:
    job = override_job(winner, {"name": f"{winner.name[:95]}-best"})
    if not job.comparison.folds:
        return dump_job(job)
    untested = override_job(job, {"comparison.folds": None, "evaluation.test": False})
    return CHOSEN_ON_THE_FOLDS + dump_job(untested)


def _selection(search: Search, winner: Trial | None) -> str:
    ranking, margin = Ranking(search.job), points(search.job.comparison.margin)
    tried, stated = search.trials()[1:], search.job.requirements.gap or search.job.requirements.minimums
    failed = sum(trial.status == "failed" for trial in tried)
    failures = f"{failed} of {len(tried)} trials failed; trials.csv says why. " if failed else ""
    if winner is None and failed == len(tried):
        return f"{failures}No trial could be judged, so best.yaml is the control."
    if winner is None:
        shut = ", and the test split stays shut" * (not search.job.comparison.folds)
        aim = "met the requirements better" if stated else f"had a better {name_of(ranking.metric)}"
        return failures + (
            f"No trial {aim} than the control while staying within "
            f"{margin} points of its accuracy. best.yaml is the control{shut}."
        )
    settings = ", ".join(f"{key} {value}" for key, value in winner.settings.items())
    own, control = winner.validation(), search.trials()[0].validation()
    assert own and control
    after, before = (ranking.value(audit, ranking.metric) for audit in (own, control))
    rows = "on its folds" if winner.others else "on validation"
    missed = (
        f" It misses the requirements by {points(short)} points on average."
        if (short := ranking.unmet(own))
        else ""
    )
    return failures + (
        f"Trial {winner.number} wins, with {settings}: {rows} its {name_of(ranking.metric)} is "
        f"{points(after or 0)}, and the control's {'not estimable' if before is None else points(before)}."
        f"{missed}"
    )
