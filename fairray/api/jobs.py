"""The public functions that take a job."""

import re
import secrets
import shlex
import tempfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal

import fairray
from fairray.cluster.executor import ray_executor
from fairray.config import (
    BUILT_IN_DATA,
    Job,
    JobSource,
    as_job,
    dump_job,
    override_job,
    portable_job,
    without_password,
)
from fairray.config.environment import VERSION_KEY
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
from fairray.storage.folder import RunFolder
from fairray.storage.locations import check_uri, is_uri
from fairray.storage.migrations import job_with_defaults_of
from fairray.storage.working_copy import for_reading, output_folder

DEMO_JOB = Path(__file__).parents[1] / "data" / "demo.yaml"


def check(job: JobSource, listener: Listener | None = None) -> dict[str, Any]:
    """Validate a job's data without loading its model. Returns the counts and any warnings."""
    job = as_job(job)
    arms_of(job)
    return describe_dataset(job, load_dataset(job, (listener or Listener()).stage))


def train(
    job: JobSource, out: str | Path | None = None, *, local: bool = False, listener: Listener | None = None
) -> RunFolder:
    """Train a job into `out` (default: runs/NAME), or resume it there. `local` does without Ray."""
    job = as_job(job)
    with output_folder(out, job.name) as folder, _executor(folder, local) as executor:
        return perform(Run(job_with_defaults_of(folder.path, job), folder), Workspace(executor, listener))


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
    if folds is not None and folds_by:
        raise UserError("give --folds or --folds-by, not both")
    job = as_job(job)
    if folds is not None or folds_by:
        job = override_job(
            job,
            {"comparison.folds": "site", "data.site": folds_by} if folds_by else {"comparison.folds": folds},
        )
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


def demo(
    out: str | Path | None = None, *, local: bool = False, listener: Listener | None = None
) -> Comparison:
    """A study on built-in, simulated data, with nothing to download."""
    return study(DEMO_JOB, out, local=local, listener=listener)


def evaluate(
    model: str | Path,
    job: JobSource,
    out: str | Path | None = None,
    *,
    all_rows: bool = False,
    listener: Listener | None = None,
) -> RunFolder:
    """Score a job's data with a model as it is: a run or model folder, an id on the hub, or `NAME:TAG`.

    A model that fairray exported keeps its head, and needs a job with the same classes for that. It keeps its
    threshold if the job fixes no other; without a head, only under its own prompts.
    With `all_rows`, every row is a test row, as for data from another site. Given a study's or a search's
    folder, it scores both arms, and the folder that it returns has their `comparison()`.
    """
    job, workspace = as_job(job), Workspace(listener=listener)
    source = for_reading(model) if is_stored(str(model)) else None
    if source and source.summary().kind in ("study", "search"):
        arms = {
            place: ExternalTest.prepared(str(run.path), job, workspace, all_rows=all_rows)
            for place, run in study_models(source).items()
        }
        with output_folder(out, folder_name(list(arms.values()))) as folder:
            return evaluate_arms(arms, workspace, folder)
    evaluation = ExternalTest.prepared(str(model), job, workspace, all_rows=all_rows)
    with output_folder(out, folder_name([evaluation])) as folder:
        return perform(evaluation.run(folder), workspace)


def _executor(folder: RunFolder, local: bool) -> AbstractContextManager[Executor]:
    return nullcontext(Executor()) if local else ray_executor(folder)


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


def submit(
    command: Literal["train", "tune"],
    job: JobSource,
    out: str | Path | None = None,
    *,
    address: str | None = None,
) -> str:
    """Start `fairray train` or `fairray tune` on a cluster, and return the Ray job's id at once.

    Only the resolved job file is uploaded: the cluster reads the data from where the job says it is.
    If the job is given as a file, the cluster seeks an included data set in its own FAIRRAY_DATA.
    """
    if command not in ("train", "tune"):
        raise UserError(f"only train and tune can be submitted, not {command!r}")
    job = job if isinstance(job, Job) else portable_job(job)
    if command == "tune":
        resolve_search(job)
    _refuse_secrets(job, out)
    client = fairray.JobsClient(address)
    client.require_our_ray()
    _check_data(as_job(job))
    words = ["fairray", command, "job.yaml"]
    if out:
        words += ["--out", str(out) if is_uri(out) else str(Path(out).expanduser().absolute())]
    identity = f"{re.sub(r'[^A-Za-z0-9]+', '-', job.name).strip('-')[:40] or 'job'}-{secrets.token_hex(4)}"
    with tempfile.TemporaryDirectory(prefix="fairray-job-") as folder:
        Path(folder, "job.yaml").write_text(dump_job(job), encoding="utf-8")
        client.send(identity, shlex.join(words), Path(folder), {VERSION_KEY: fairray.__version__})
    return identity


def _refuse_secrets(job: Job, out: str | Path | None) -> None:
    """Whoever holds the cluster's token can read every job that was sent to it."""
    if job.tracking.uri and job.tracking.uri != without_password(job.tracking.uri):
        raise UserError(
            "tracking.uri holds a password, which is never sent; remove it, and set "
            "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD on the cluster"
        )
    weights = (job.model.pretrained, (job.model.name or "").removeprefix("local-dir:"))
    for location in (*job.data.locations, *weights, out):
        if location and is_uri(location):
            check_uri(str(location))


def _check_data(job: Job) -> None:
    """Data that only the cluster can see is checked there, before any worker starts."""
    locations = job.data.locations
    if job.data.manifest not in BUILT_IN_DATA and all(not is_uri(p) and Path(p).exists() for p in locations):
        check(job)
