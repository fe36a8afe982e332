"""Runs a search's trials under Ray Tune. Each trial drives its own workers."""

import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import closing, nullcontext, redirect_stdout, suppress
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, TrialScheduler
from ray.tune.search import Searcher

from fairray.cluster.environment import set_up_process
from fairray.cluster.executor import RayExecutor
from fairray.cluster.ray_train import release_workers
from fairray.errors import WITHHELD, RunError, UserError, withheld
from fairray.experiments.listener import Listener
from fairray.experiments.run import perform, perform_all
from fairray.experiments.search.proposals import propose
from fairray.experiments.search.ranking import rung_result
from fairray.experiments.search.stopping import RUNGS, EarlyStopping
from fairray.experiments.search.trials import ENDED, Search, Trial
from fairray.experiments.workspace import Workspace
from fairray.results import HistoryEntry
from fairray.storage.private_log import diverted, is_diverted


def run_trials(search: Search, concurrency: int, *, shared: bool) -> None:
    """Run what the search still lacks. Tune's own state is thrown away: the search is what resumes."""
    executor = partial(RayExecutor, nullcontext, shared=shared, share=1 / concurrency)
    trainable = tune.with_parameters(_run_trial, search=search, executor=executor, private=is_diverted())
    # A trial's driver stays by the folder, and only waits: were it to hold a CPU, its workers might not fit.
    driver = tune.PlacementGroupFactory([{"memory": 2**20, f"node:{ray.util.get_node_ip_address()}": 0.001}])
    with (
        tempfile.TemporaryDirectory(prefix="fairray-tune-", ignore_cleanup_errors=True) as scratch,
        search.folder.ray_log.open("a", encoding="utf-8") as log,
        redirect_stdout(log),
    ):
        tune.Tuner(
            tune.with_resources(trainable, driver),
            tune_config=tune.TuneConfig(
                search_alg=_Proposer(search, concurrency),
                scheduler=_GracefulASHA(search) if search.settings.early_stopping else None,
                num_samples=-1,
                # A driver then imports open_clip and reads the data once for all its trials.
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(name="search", storage_path=scratch, verbose=0),
        ).fit()


class _Proposer(Searcher):
    def __init__(self, search: Search, concurrency: int) -> None:
        super().__init__(metric="fitness", mode="max")
        self._search, self._concurrency = search, concurrency
        self._running: dict[str, int] = {}
        self._unfinished = [trial.number for trial in search.trials() if trial.status not in ENDED]
        minutes = search.settings.minutes
        self._deadline = time.time() + 60 * minutes if minutes else None

    def suggest(self, trial_id: str) -> Any:
        # The others are judged against the control, so they wait for it.
        if len(self._running) >= self._concurrency or 0 in self._running.values():
            return None
        trials = self._search.trials()
        if trials and trials[0].error:
            return Searcher.FINISHED
        if self._unfinished:
            number = self._unfinished.pop(0)
        elif trials and (
            len(trials) == self._search.settings.trials or time.time() > (self._deadline or float("inf"))
        ):
            return Searcher.FINISHED
        else:
            number = self._search.add(propose(self._search)).number
        self._running[trial_id] = number
        return {"trial": number}

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        trial = self._search.trials()[self._running.pop(trial_id)]
        if error:
            for run in trial.runs:
                release_workers(run)
        if trial.status not in ENDED:
            self._search.set_error(trial.number, (result or {}).get("failure") or "its process died")
            for run in trial.runs:
                run.close_abandoned("failed")

    def save(self, checkpoint_path: str) -> None:
        """The search is on disk already."""


class _GracefulASHA(ASHAScheduler):
    """Tells a trial to stop and lets it end, where Tune would kill its driver and leak its workers."""

    def __init__(self, search: Search) -> None:
        super().__init__("progress", "fitness", "max", max_t=100, grace_period=RUNGS[0], reduction_factor=2)
        self._search = search
        # After a resume, earlier trials still set the bar.
        for trial in search.trials()[1:]:
            results = [rung_result(search, trial, record) for record in trial.epochs()]
            for result in filter(None, results):
                self._is_stopped(trial, result)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if "progress" in result:
            ours = self._search.trials()[trial.config["trial"]]
            stopping = EarlyStopping(ours.folder, self._search.job_of(ours))
            stopping.decide(result["epoch"], stop=self._is_stopped(ours, result))
        return TrialScheduler.CONTINUE

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        """Its results are all in already."""

    def _is_stopped(self, trial: Trial, result: dict[str, Any]) -> bool:
        # Known to ASHA by number, which outlasts a resume.
        numbered = SimpleNamespace(trial_id=trial.number)
        self.on_trial_add(None, numbered)
        return super().on_trial_result(None, numbered, result) == TrialScheduler.STOP


class _Reporter(Listener):
    def __init__(self, search: Search, trial: Trial) -> None:
        self._search, self._trial = search, trial

    def validated(self, record: HistoryEntry) -> None:
        if result := rung_result(self._search, self._trial, record):
            tune.report(result)


@cache
def _workspace() -> Workspace:
    """One for all the trials that a process drives, which share what they can."""
    return Workspace()


def _run_trial(
    config: dict[str, Any], search: Search, executor: Callable[[], RayExecutor], private: bool
) -> dict[str, Any]:
    """With `private`, its output stays out of Ray's own logs, which the Jobs server shows."""
    set_up_process()
    trial, log = search.trials()[config["trial"]], search.folder.ray_log
    with diverted(log) if private else nullcontext(), closing(executor()) as workers:
        try:
            _train(search, trial, workers)
        except Exception as error:
            with suppress(OSError), log.open("a", encoding="utf-8", errors="backslashreplace") as file:
                print(f"Trial {trial.number} failed", traceback.format_exc(), sep="\n", file=file)
            return {"failure": _failure(error, search.folder.location_of(log))}
    return {"failure": None}


def _train(search: Search, trial: Trial, executor: RayExecutor) -> None:
    # Before a refit, the epochs say nothing about a trial's gap.
    stoppable = search.settings.early_stopping and trial.number > 0 and not search.job_of(trial).refits
    workspace = _workspace()
    workspace.executor = executor
    workspace.finished = search.trials()[0].runs if trial.number else []
    workspace.listener = _Reporter(search, trial) if stoppable else Listener()
    first, *others = search.runs_of(trial)
    stop_after = EarlyStopping(trial.folder, first.job) if stoppable else None
    perform(replace(first, stop_after=stop_after), workspace)
    if others and trial.folder.finished:
        workspace.listener = Listener()
        perform_all(others, workspace)
        search.pool(trial)


def _failure(error: Exception, log: str) -> str:
    """For trials.csv, which goes to MLflow."""
    text = (
        withheld(error) if isinstance(error, UserError | RunError) else f"{type(error).__name__}: {WITHHELD}"
    )
    line = text.partition("\n")[0][:300]
    return line if line == text and WITHHELD not in text else f"{line} (in full in {log})"
