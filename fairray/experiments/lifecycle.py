"""Claims a folder for one job, and keeps its status true."""

import os
import platform
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib import metadata
from typing import Any

from filelock import Timeout

import fairray
from fairray.config import BUILT_IN_DATA, Job, settings_that_matter
from fairray.config.environment import ray_job_id
from fairray.data.dataset import Dataset
from fairray.errors import UserError, withheld
from fairray.evaluation.small_groups import small_groups
from fairray.evaluation.tasks import task_of
from fairray.model.usage import weights_fingerprint
from fairray.storage.files import enough_space, remove
from fairray.storage.folder import RunFolder
from fairray.tracking.mirror import mirrored
from fairray.training.own_loss import own_loss_fingerprint

PACKAGES = ("torch", "open_clip_torch", "timm", "transformers", "numpy", "POT", "ray", "mlflow")


def is_done(folder: RunFolder, job: Job, dataset: Dataset, kind: str) -> bool:
    """Whether `folder` holds this job, finished. Raises if it holds anything but this job."""
    summary, own_loss = folder.summary(), own_loss_fingerprint(job)
    if not summary:
        if not folder.is_empty():
            raise UserError(f"{folder} exists and is not a fairray folder; choose another with --out")
        return False
    if summary.kind != kind:
        raise UserError(f"{folder} holds a {summary.kind}; choose another folder with --out")
    if not folder.job_file.exists():
        return False
    stored = folder.job()
    before, now = settings_that_matter(stored), settings_that_matter(job)
    # It plays no part in scoring a model.
    penalty_counts = job.learns or stored.learns
    for key in before | now:
        if before.get(key) != now.get(key) and (penalty_counts or not key.startswith("fairness.")):
            raise UserError(
                f"{folder} holds another job: its {key} is {before.get(key)!r}, not {now.get(key)!r}; "
                f"choose another folder with --out, or go on with {folder.location_of(folder.job_file)}"
            )
    if summary.fingerprint != dataset.fingerprint():
        raise UserError(f"{folder} holds this job on other data; choose another folder with --out")
    if weights_fingerprint(job.model) not in (None, summary.weights):
        raise UserError(
            f"{folder} holds this job on other weights than those now in its model's file; "
            "choose another folder with --out"
        )
    if summary.own_loss not in (None, own_loss):
        raise UserError(
            f"{folder} holds this job with other code in the module of train.own_loss; "
            "choose another folder with --out"
        )
    if stored.evaluation.test and not job.evaluation.test and folder.finished:
        raise UserError(f"{folder} has opened the test split already; choose another folder with --out")
    wants_more = job.evaluation.test > stored.evaluation.test or (
        kind != "run" and job.comparison.seeds != stored.comparison.seeds
    )
    return summary.status in ("finished", "stopped") and not wants_more


@contextmanager
def claimed(
    folder: RunFolder, job: Job, dataset: Dataset, kind: str, *, tracked: bool = True, **details: Any
) -> Iterator[None]:
    """Hold `folder` as `running`. The body sets the final status; if it raises, the status says how it ended.

    `details` go into its summary. A run inside a search or a study is not `tracked`: the outer folder's
    mirror covers it.
    """
    with _locked(folder), enough_space(folder):
        # Asked again under the lock: another command may have filled the folder meanwhile.
        is_done(folder, job, dataset, kind)
        folder.close_abandoned()
        # In an inner run, the outer folder's mirror may be in the middle of a write.
        if tracked:
            folder.remove_partial_files()
        remove(folder.public_copy.path)
        first_time = {"id": uuid.uuid4().hex, "started": time.time(), "seconds": 0}
        summary = first_time | folder.summary().to_dict() | _description(job, dataset, kind) | details
        if "warnings" in details:
            # The summary goes to MLflow, and its warnings into the report.
            summary["warnings"] = list(map(withheld, details["warnings"]))
        now = {"kind": kind, "status": "running", "claimed": time.time(), "ray_job": ray_job_id()}
        folder.update_summary(**summary | now)
        folder.write_job(job)
        with mirrored(folder, job.tracking) if tracked else nullcontext():
            try:
                with _room_for_the_status(folder):
                    yield
            except BaseException as error:
                with suppress(OSError):
                    folder.close_abandoned("failed" if isinstance(error, Exception) else "interrupted")
                raise


@contextmanager
def _room_for_the_status(folder: RunFolder) -> Iterator[None]:
    """Keeps space back, so that a run which fills the disk can still say that it failed."""
    with tempfile.TemporaryFile(dir=folder.path, buffering=0) as reserve:
        # Random, since a file system may compress zeros away.
        reserve.write(os.urandom(2 * folder.summary_file.stat().st_size))
        yield


@contextmanager
def _locked(folder: RunFolder) -> Iterator[None]:
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        held = folder.lock().acquire()
    except Timeout:
        raise UserError(
            f"another command is writing to {folder}; wait, or choose another with --out"
        ) from None
    except OSError as error:
        raise UserError(
            f"cannot write to {folder}: {error.strerror}; choose another folder with --out"
        ) from None
    with held:
        yield


def _description(job: Job, dataset: Dataset, kind: str) -> dict[str, Any]:
    scored = ["validation", *["test"] * job.evaluation.test]
    # A study's folds judge every row together.
    if kind == "study" and job.comparison.folds:
        scored = []
    versions = {"fairray": fairray.__version__, "python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "name": job.name,
        "fingerprint": dataset.fingerprint(),
        "images": {split: dataset.images_fingerprint(split) for split in dataset.splits.names},
        "weights": weights_fingerprint(job.model),
        **({"own_loss": own_loss_fingerprint(job)} if job.train.own_loss else {}),
        "simulated": job.data.manifest in BUILT_IN_DATA,
        **task_of(job).stored(),
        "attributes": {name: groups.names for name, groups in dataset.attributes.items()},
        "data": dataset.counts(),
        "small_groups": small_groups(job, dataset, scored),
        "versions": versions,
    }
