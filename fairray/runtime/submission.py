"""`submit`: checks a job, and hands it to a cluster."""

import re
import secrets
import shlex
import tempfile
from pathlib import Path
from typing import Literal

import fairray
from fairray.config import BUILT_IN_DATA, Job, JobSource, as_job, dump_job, without_password
from fairray.errors import UserError
from fairray.ray_job import VERSION_KEY
from fairray.runtime.jobs import JobsClient
from fairray.search.space import resolve_search
from fairray.storage.locations import check_uri, is_uri


def submit(
    command: Literal["train", "tune"],
    job: JobSource,
    out: str | Path | None = None,
    *,
    address: str | None = None,
) -> str:
    """Start `fairray train` or `fairray tune` on a cluster, and return the Ray job's id at once.

    Only the resolved job file is uploaded: the cluster reads the data from where the job says it is.
    """
    if command not in ("train", "tune"):
        raise UserError(f"only train and tune can be submitted, not {command!r}")
    job = as_job(job)
    if command == "tune":
        resolve_search(job)
    _refuse_secrets(job, out)
    client = JobsClient(address)
    client.require_our_ray()
    _check_data(job)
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
    for location in (job.data.manifest, job.data.images, *weights, out):
        if location and is_uri(location):
            check_uri(str(location))


def _check_data(job: Job) -> None:
    """Data that only the cluster can see is checked there, before any worker starts."""
    locations = filter(None, [job.data.manifest, job.data.images])
    if job.data.manifest != BUILT_IN_DATA and all(not is_uri(p) and Path(p).exists() for p in locations):
        fairray.check(job)
