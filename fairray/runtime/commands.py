"""The public functions that train or score a model."""

import hashlib
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fairray.config import JobSource, as_job, dump_job, override_job
from fairray.config.data import SPLITS
from fairray.data.groups import Groups
from fairray.errors import UserError
from fairray.folder import RunFolder
from fairray.model.usage import model_settings, read_usage, weights_fingerprint
from fairray.run.assembly import Runner
from fairray.run.launcher import Launcher
from fairray.run.listener import Listener
from fairray.run.study import run_study
from fairray.runtime.launcher import launcher_for
from fairray.storage.working_copy import output_folder

DEMO_JOB = Path(__file__).parents[1] / "data" / "demo.yaml"


def train(
    job: JobSource, out: str | Path | None = None, *, local: bool = False, listener: Listener | None = None
) -> RunFolder:
    """Train a job into `out` (default: runs/NAME), or resume it there. `local` does without Ray."""
    job = as_job(job)
    with output_folder(out, job.name) as folder, _launcher(folder, local) as launcher:
        return Runner(launcher, listener or Listener()).train(job, folder)


def study(
    job: JobSource,
    out: str | Path | None = None,
    *,
    control: JobSource | None = None,
    local: bool = False,
    listener: Listener | None = None,
) -> dict[str, Any]:
    """Train a job and its control on `comparison.seeds` seeds each, and return their comparison.

    The control is the same job at lambda 0 unless another is given.
    """
    job = as_job(job)
    control = as_job(control) if control else override_job(job, {"fairness.lambda": 0})
    with output_folder(out, f"{job.name}-study") as folder, _launcher(folder, local) as launcher:
        return run_study(Runner(launcher, listener or Listener()), job, control, folder)


def demo(
    out: str | Path | None = None, *, local: bool = False, listener: Listener | None = None
) -> dict[str, Any]:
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

    A model that fairray exported keeps its threshold if the job has its prompts and fixes no other.
    With `all_rows`, every row is a test row, as for data from another site.
    """
    given = as_job(job)
    job = override_job(given, {"model": model_settings(str(model)), "train.epochs": 0})
    usage = read_usage(job.model)
    if "decoding" in usage and "decoding" not in given.data.model_fields_set:
        job = override_job(job, {"data.decoding": usage["decoding"]})
    if job.evaluation.threshold is None and (usage.get("prompts"), usage.get("positive")) == (
        job.data.prompts,
        job.data.positive,
    ):
        job = override_job(job, {"evaluation.threshold": usage["threshold"]})
    runner = Runner(Launcher(), listener or Listener())
    dataset = runner.dataset(job)
    if all_rows:
        if len(job.data.classes) == 2 and job.evaluation.threshold is None:
            raise UserError(
                "with --all-rows no threshold can be chosen on validation; set evaluation.threshold"
            )
        job = override_job(job, {"evaluation.test": True, "evaluation.probe": False})
        dataset = replace(dataset, splits=Groups(np.full(len(dataset), SPLITS.index("test")), SPLITS))
    described = f"{dump_job(job)} {dataset.fingerprint()} {weights_fingerprint(job.model)}"
    identity = hashlib.sha256(described.encode()).hexdigest()[:8]
    with output_folder(out, f"{job.name}-evaluation-{identity}") as folder:
        return runner.train(job, folder, dataset=dataset)


def _launcher(folder: RunFolder, local: bool) -> AbstractContextManager[Launcher]:
    return nullcontext(Launcher()) if local else launcher_for(folder)
