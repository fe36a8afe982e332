"""`submit`: a public function's call, as the command and the files that make it on a cluster."""

import re
import secrets
import shlex
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import fairray
from fairray.api.jobs import check, fold_settings
from fairray.config import (
    BUILT_IN_DATA,
    Job,
    JobSource,
    as_job,
    dump_stated_keys,
    override_job,
    portable_job,
    without_password,
)
from fairray.config.environment import COMMAND_KEY, USER_KEY, VERSION_KEY, user_name
from fairray.errors import UserError
from fairray.experiments.search.space import resolve_search
from fairray.storage.locations import check_uri, is_uri

JOB_FILE, CONTROL_FILE = "job.yaml", "control.yaml"
Location = str | Path


@dataclass(frozen=True)
class _Entrypoint:
    """`words` follow `fairray`, and `jobs` are the files that go along, by their names."""

    name: str
    words: list[str]
    jobs: Mapping[str, Job] = field(default_factory=dict)


def submit(
    command: Literal["plan", "train", "tune", "study", "evaluate", "predict"],
    *arguments: Any,
    address: str | None = None,
    listed_as: str | None = None,
    **options: Any,
) -> str:
    """Start the function of that name on a cluster, with its arguments, and return the Ray job's id at once.

    Only job files are uploaded: the cluster reads data and models from where they are said to be. If a job is
    given as a file, the cluster seeks an included data set in its own FAIRRAY_DATA. `predict` also needs
    `out`, the file for its scores. `listed_as` is what `jobs list` shows as the command.
    """
    if command not in _ENTRYPOINTS:
        raise UserError(f"{command!r} cannot be submitted; choose among {list(_ENTRYPOINTS)}")
    entrypoint = _ENTRYPOINTS[command](*arguments, **options)
    for job in entrypoint.jobs.values():
        _refuse_secrets(job)
    client = fairray.JobsClient(address)
    client.require_our_ray()
    # A model that is only scored needs no training rows, which `check` would ask for.
    if JOB_FILE in entrypoint.jobs and command != "evaluate":
        _check_data(as_job(entrypoint.jobs[JOB_FILE]))
    line = shlex.join(["fairray", *entrypoint.words])
    metadata = {
        VERSION_KEY: fairray.__version__,
        USER_KEY: user_name(),
        COMMAND_KEY: without_password(listed_as or line),
    }
    stem = re.sub(r"[^A-Za-z0-9]+", "-", entrypoint.name).strip("-")[:40]
    identity = f"{stem or 'job'}-{secrets.token_hex(4)}"
    with tempfile.TemporaryDirectory(prefix="fairray-job-") as folder:
        for name, job in entrypoint.jobs.items():
            Path(folder, name).write_text(dump_stated_keys(job), encoding="utf-8")
        client.send(identity, line, Path(folder), metadata)
    return identity


def _plan(job: JobSource) -> _Entrypoint:
    job = _portable(job)
    return _Entrypoint(f"{job.name}-plan", ["check", JOB_FILE, "--plan"], {JOB_FILE: job})


def _train(job: JobSource, out: Location | None = None) -> _Entrypoint:
    job = _portable(job)
    return _Entrypoint(job.name, ["train", JOB_FILE, *_out(out)], {JOB_FILE: job})


def _tune(job: JobSource, out: Location | None = None) -> _Entrypoint:
    resolve_search(job := _portable(job))
    return _Entrypoint(job.name, ["tune", JOB_FILE, *_out(out)], {JOB_FILE: job})


def _study(
    job: JobSource,
    out: Location | None = None,
    *,
    control: JobSource | None = None,
    folds: int | None = None,
    folds_by: str | None = None,
) -> _Entrypoint:
    jobs = {JOB_FILE: (job := _portable(job))} | ({CONTROL_FILE: _portable(control)} if control else {})
    # Only to refuse bad folds here and now.
    override_job(job, fold_settings(folds, folds_by))
    flags = _flags({"control": control and CONTROL_FILE, "folds": folds, "folds-by": folds_by})
    return _Entrypoint(f"{job.name}-study", ["study", JOB_FILE, *flags, *_out(out)], jobs)


def _evaluate(
    model: Location, job: JobSource, out: Location | None = None, *, all_rows: bool = False
) -> _Entrypoint:
    job, words = _portable(job), ["evaluate", _model(model), JOB_FILE, *["--all-rows"] * all_rows, *_out(out)]
    return _Entrypoint(f"{job.name}-evaluation", words, {JOB_FILE: job})


def _predict(
    model: Location,
    images: Location | Iterable[Location],
    out: Location,
    *,
    prompts: Mapping[str, str | Sequence[str]] | None = None,
    device: str = "cpu",
    group: str | None = None,
    workers: int = 1,
) -> _Entrypoint:
    words = ["predict", _model(model), *map(_anchored, [images] if isinstance(images, Location) else images)]
    for name, texts in (prompts or {}).items():
        words += [f"--prompt={name}={text}" for text in ([texts] if isinstance(texts, str) else texts)]
    flags = _flags({"device": device, "group": group, "workers": workers})
    return _Entrypoint("predict", [*words, *flags, *_out(out)])


def _portable(job: JobSource) -> Job:
    return job if isinstance(job, Job) else portable_job(job)


def _flags(values: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def _out(out: Location | None) -> list[str]:
    return _flags({"out": _anchored(out) if out else None})


def _anchored(location: Location) -> str:
    """The job's working directory is not the user's."""
    if not is_uri(location):
        return str(Path(location).expanduser().absolute())
    check_uri(str(location))
    return str(location)


def _model(model: Location) -> str:
    """A name stays as it is. A mistyped runs/NAME must not pass for an id on the hub there."""
    path = Path(model).expanduser()
    is_folder = path.is_dir() or (len(path.parts) > 1 and path.parent.is_dir())
    return _anchored(model) if is_folder or is_uri(model) else str(model)


def _refuse_secrets(job: Job) -> None:
    """Whoever holds the cluster's token can read every job that was sent to it."""
    if job.tracking.uri and job.tracking.uri != without_password(job.tracking.uri):
        raise UserError(
            "tracking.uri holds a password, which is never sent; remove it, and set "
            "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD on the cluster"
        )
    weights = (job.model.pretrained, (job.model.name or "").removeprefix("local-dir:"))
    for location in (*job.data.locations, *weights):
        if location and is_uri(location):
            check_uri(location)


def _check_data(job: Job) -> None:
    """Data that only the cluster can see is checked there, before any worker starts."""
    locations = job.data.locations
    if job.data.manifest not in BUILT_IN_DATA and all(not is_uri(p) and Path(p).exists() for p in locations):
        check(job)


_ENTRYPOINTS: dict[str, Callable[..., _Entrypoint]] = {
    "plan": _plan,
    "train": _train,
    "tune": _tune,
    "study": _study,
    "evaluate": _evaluate,
    "predict": _predict,
}
