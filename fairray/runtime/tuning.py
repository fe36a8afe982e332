"""`tune`: from a job to the best trade-off and its verdict."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from fairray.config import Job, JobSource, as_job
from fairray.errors import RunError, UserError
from fairray.run.assembly import Runner
from fairray.run.checking import check_dataset
from fairray.run.lifecycle import claimed, is_done
from fairray.run.listener import Listener
from fairray.runtime.launcher import RayLauncher, launcher_for
from fairray.search.conclusion import SearchResult, conclude, read_result, select
from fairray.search.judging import trial_rows
from fairray.search.space import resolve_search
from fairray.search.trials import Ledger
from fairray.storage.working_copy import output_folder
from fairray.threads import alongside

REFRESH_SECONDS = 1


def tune(job: JobSource, out: str | Path | None = None, *, listener: Listener | None = None) -> SearchResult:
    """Search a job's settings on validation, then rerun the winner against the lambda 0 control.

    The same call resumes an interrupted search.
    """
    job, listener = resolve_search(as_job(job)), listener or Listener()
    name = job.name if job.name.endswith("search") else f"{job.name}-search"
    with output_folder(out, name) as folder, launcher_for(folder) as launcher:
        ledger, runner = Ledger(job, folder), Runner(launcher, listener)
        launcher.check(job)
        _concurrency(job, launcher)
        dataset = runner.dataset(job, folder)
        warnings = check_dataset(job, dataset)
        if not is_done(folder, job, dataset, "search"):
            # The cache fills once for all trials.
            runner.prepare(job, dataset, folder)
            with claimed(folder, job, dataset, "search", warnings=warnings), closing(launcher):
                if "selection" not in folder.summary():
                    _search(ledger, launcher, listener)
                    select(ledger)
                conclude(ledger, runner)
        return read_result(ledger)


def _search(ledger: Ledger, launcher: RayLauncher, listener: Listener) -> None:
    launcher.start()
    from fairray.runtime.tuner import run_trials

    if trials := ledger.trials():
        listener.say(f"Resuming the search, with {len(trials)} of {ledger.search.trials} trials begun.")
        ledger.set_error(0, None)
    with _showing_trials(ledger, listener):
        run_trials(ledger, _concurrency(ledger.job, launcher), shared=launcher.shared)
    if error := ledger.trials()[0].error:
        raise RunError(f"the control failed, so no trial can be judged: {error}")


def _concurrency(job: Job, launcher: RayLauncher) -> int:
    capacity = launcher.placement(job).capacity
    fits, asked = max(1, capacity // job.cluster.workers), job.search and job.search.concurrency
    if asked and asked > fits and not (launcher.shared and job.cluster.wait_minutes):
        raise UserError(
            f"search.concurrency is {asked}, but there is room for {capacity} workers and each trial "
            f"needs {job.cluster.workers}; lower it to {fits}"
        )
    return asked or fits


@contextmanager
def _showing_trials(ledger: Ledger, listener: Listener) -> Iterator[None]:
    def refresh(over: threading.Event) -> None:
        while not over.wait(REFRESH_SECONDS):
            listener.searched(trial_rows(ledger))

    with alongside(refresh):
        yield
    listener.searched(trial_rows(ledger))
