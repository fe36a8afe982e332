"""A run is six stages: prepare, train, embed, fit the head, score, export."""

import time
from collections.abc import Sequence
from functools import partial

from fairray.data.dataset import Dataset
from fairray.data.row_cache import no_progress
from fairray.experiments.checking import check_dataset
from fairray.experiments.interruption import saving_when_signalled
from fairray.experiments.lifecycle import claimed, is_done
from fairray.experiments.listener import AmongOthers, Listener
from fairray.experiments.recovery import mend_report, output_fault, require_checkpoints
from fairray.experiments.workspace import Run, Workspace
from fairray.storage.folder import RunFolder


def perform(run: Run, workspace: Workspace) -> RunFolder:
    """Take a run to its end, from wherever its folder says that it stopped."""
    perform_all([run], workspace)
    return run.folder


def perform_all(runs: Sequence[Run], workspace: Workspace) -> None:
    """Side by side, as far as the executor has room. What two runs share is computed once."""
    unfinished = [run for run in runs if _is_unfinished(run, workspace)]
    workspace.finished += [run.folder for run in runs if run not in unfinished]
    jobs = [run.job for run in unfinished]
    side_by_side = workspace.executor.room(jobs) > 1

    def announced(run: Run) -> None:
        if run.title:
            workspace.listener.say(f"Run {runs.index(run) + 1} of {len(runs)}: the {run.title}")
        listener = AmongOthers(workspace.listener, run.title) if side_by_side else workspace.listener
        _through_the_stages(run, workspace.rows_of(run), workspace, listener)
        advance(1)

    counting = workspace.listener.stage if len(unfinished) > 1 else no_progress
    with saving_when_signalled(workspace.training), counting("Runs", len(unfinished)) as advance:
        workspace.executor.side_by_side([partial(announced, run) for run in unfinished], jobs)


def _through_the_stages(run: Run, dataset: Dataset, workspace: Workspace, listener: Listener) -> None:
    # Only now, since they import torch: a mistake in the job or the data is reported in a moment.
    from fairray.experiments import stages

    job, folder, began = run.job, run.folder, time.time()
    warnings = workspace.warn(check_dataset(job, dataset))
    prepared = stages.prepare(job, dataset, workspace, folder)
    details = {**run.details, **prepared.details, "warnings": warnings + workspace.warn(prepared.warnings)}
    with claimed(folder, job, dataset, "run", tracked=run.tracked, **details):
        trained = stages.train(run, prepared, workspace, listener)
        embedded = stages.embed(prepared, trained, workspace)
        refit = (
            stages.adapt_head(prepared, embedded)
            if run.adapts
            else stages.fit_head(prepared, embedded, workspace, run.strengths)
        )
        familiar = stages.fit_familiar(run, prepared, embedded, workspace)
        scores = stages.score(run, prepared, trained, embedded, refit, familiar, workspace)
        folder.update_summary(seconds=(folder.summary().seconds or 0) + time.time() - began)
        if run.last_stage == "export":
            stages.export(folder, prepared, trained, scores, workspace)
        folder.update_summary(status="stopped" if trained.stopped else "finished")


def _is_unfinished(run: Run, workspace: Workspace) -> bool:
    """Raises for a run that cannot be finished, before any other begins."""
    folder = run.folder
    workspace.executor.check(run.job)
    if is_done(folder, run.job, workspace.rows_of(run), "run"):
        # A trial that was stopped early would train on if it were scored again.
        if not (folder.finished and (fault := output_fault(folder))):
            mend_report(folder)
            workspace.listener.say(f"{folder} holds this run, finished.")
            return False
        workspace.warn([f"{fault}, so the run is scored again."])
    require_checkpoints(folder)
    return True
