"""The public functions that take a job."""

import time
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from fairray.cluster.executor import ray_executor
from fairray.config import (
    JobSource,
    as_job,
    override_job,
)
from fairray.config.environment import ray_job_id
from fairray.config.schema import CONTROL
from fairray.data.manifest import load_dataset
from fairray.errors import UserError
from fairray.experiments.checking import describe_dataset
from fairray.experiments.executor import Executor
from fairray.experiments.external import ExternalTest, evaluate_arms, folder_name, study_models
from fairray.experiments.folds import folds_of
from fairray.experiments.listener import Listener
from fairray.experiments.run import perform
from fairray.experiments.search.conduct import SearchResult, run_search
from fairray.experiments.search.space import resolve_search
from fairray.experiments.search.trials import Search
from fairray.experiments.study import Study, arms_of
from fairray.experiments.workspace import Run, Workspace
from fairray.model.usage import is_stored
from fairray.results import Comparison
from fairray.storage.cache_use import claims_released
from fairray.storage.folder import RunFolder
from fairray.storage.migrations import job_with_defaults_of
from fairray.storage.working_copy import for_reading, output_folder

DEMO_JOB = Path(__file__).parents[1] / "data" / "demo.yaml"


@claims_released()
def check(job: JobSource, listener: Listener | None = None) -> dict[str, Any]:
    """Validate a job's data without loading its model. Returns the counts and any warnings."""
    job = as_job(job)
    arms_of(job)
    return describe_dataset(job, load_dataset(job, (listener or Listener()).stage))


@claims_released()
def plan(job: JobSource, *, local: bool = False, listener: Listener | None = None) -> dict[str, Any]:
    """Check a job, time a few images and steps on its workers, and say what `train` and `study` would take.

    Returns the `workers`, the seconds and disk of each command, what the `cache` gains, and the memory.
    """
    began, job = time.perf_counter(), as_job(job)
    from fairray.experiments.planning.plan import make_plan

    with _executor(None, local) as executor:
        return make_plan(job, executor, listener or Listener(), began)


@claims_released()
def train(
    job: JobSource, out: str | Path | None = None, *, local: bool = False, listener: Listener | None = None
) -> RunFolder:
    """Train a job into `out` (default: runs/NAME), or resume it there. `local` does without Ray."""
    job = as_job(job)
    with output_folder(out, job.name) as folder, _executor(folder, local) as executor:
        return perform(Run(job_with_defaults_of(folder.path, job), folder), Workspace(executor, listener))


@claims_released()
def study(
    job: JobSource,
    out: str | Path | None = None,
    *,
    control: JobSource | None = None,
    folds: int | None = None,
    folds_by: str | None = None,
    local: bool = False,
    listener: Listener | None = None,
) -> Comparison:
    """Train a job and its control on `comparison.seeds` seeds each, and return their comparison.

    The control is the same job without fairness, unless another is given. With `folds`, or with `folds_by` a
    column of sites, every row is a test row once. Each of the job's `comparison.arms` is compared with the
    same control, under `arms`, and all the verdicts then allow for their number.
    """
    job = override_job(job, settings) if (settings := fold_settings(folds, folds_by)) else as_job(job)
    control = as_job(control) if control else override_job(job, CONTROL)
    with output_folder(out, f"{job.name}-study") as folder, _executor(folder, local) as executor:
        job = job_with_defaults_of(folder.path, job)
        for begun in sorted(folder.path.glob("control/*"))[:1]:
            control = job_with_defaults_of(begun, control)
        arms = arms_of(job)
        executor.check(job)
        workspace = Workspace(executor, listener)
        dataset = workspace.dataset(job, rehearsed=not folder.finished)
        return Study(folder, control, job, folds_of(job, dataset), arms).run(workspace)


def fold_settings(folds: int | None, folds_by: str | None) -> dict[str, Any]:
    if folds is not None and folds_by:
        raise UserError("give --folds or --folds-by, not both")
    if folds_by:
        return {"comparison.folds": "site", "data.site": folds_by}
    return {} if folds is None else {"comparison.folds": folds}


def demo(
    out: str | Path | None = None, *, local: bool = False, listener: Listener | None = None
) -> Comparison:
    """A study on built-in, simulated data, with nothing to download."""
    return study(DEMO_JOB, out, local=local, listener=listener)


@claims_released()
def evaluate(
    model: str | Path,
    job: JobSource,
    out: str | Path | None = None,
    *,
    all_rows: bool = False,
    local: bool = False,
    listener: Listener | None = None,
) -> RunFolder:
    """Score a job's data with a model as it is: a run or model folder, an id on the hub, or `NAME:TAG`.

    A model that fairray exported keeps its head, and needs a job with the same classes for that. It keeps its
    threshold if the job fixes no other; without a head, only under its own prompts.
    With `all_rows`, every row is a test row, as for data from another site. Given a study's or a search's
    folder, it scores both arms, and the folder that it returns has their `comparison()`.
    Several `cluster.workers` encode the images on Ray, unless it is `local`.
    """
    job = as_job(job)
    source = for_reading(model) if is_stored(str(model)) else None
    with scoring_executor(job.cluster.workers, local=local) as executor:
        executor.check(job)
        workspace = Workspace(executor, listener)
        prepared = partial(ExternalTest.prepared, given=job, workspace=workspace, all_rows=all_rows)
        if source and source.summary().kind in ("study", "search"):
            arms = {place: prepared(str(run.path)) for place, run in study_models(source).items()}
            with output_folder(out, folder_name(list(arms.values()))) as folder:
                executor.check_folder(folder)
                return evaluate_arms(arms, workspace, folder)
        evaluation = prepared(str(model))
        with output_folder(out, folder_name([evaluation])) as folder:
            executor.check_folder(folder)
            return perform(evaluation.run(folder), workspace)


def scoring_executor(workers: int, *, local: bool = False) -> AbstractContextManager[Executor]:
    """One worker does without Ray, but not in a submitted job: a cluster's head is not for heavy work."""
    return _executor(None, local or (workers == 1 and not ray_job_id()))


def _executor(folder: RunFolder | None, local: bool) -> AbstractContextManager[Executor]:
    return nullcontext(Executor()) if local else ray_executor(folder)


@claims_released()
def tune(job: JobSource, out: str | Path | None = None, *, listener: Listener | None = None) -> SearchResult:
    """Search a job's settings on validation, then rerun the winner against the lambda 0 control.

    The same call resumes an interrupted search.
    """
    job = as_job(job)
    name = job.name if job.name.endswith("search") else f"{job.name}-search"
    with output_folder(out, name) as folder, ray_executor(folder) as executor:
        job = resolve_search(job_with_defaults_of(folder.path, job))
        executor.check(job)
        executor.concurrency(job)

        def run_trials(search: Search) -> None:
            # In this order, since Ray reads its settings on import.
            executor.start()
            from fairray.cluster import ray_tune

            ray_tune.run_trials(search, executor.concurrency(job), shared=executor.shared)

        return run_search(Search(job, folder), Workspace(executor, listener), run_trials)
