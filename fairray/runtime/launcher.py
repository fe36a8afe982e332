"""Runs a plan's workers under Ray Train."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fairray.config import Job
from fairray.errors import UserError
from fairray.run.launcher import Launcher
from fairray.runtime.local_cluster import local_cluster

if TYPE_CHECKING:
    from fairray.run.worker import Outcome, Plan


class RayLauncher(Launcher):
    """Uses the cluster that this process is connected to. `share` is the part of its cores that a run gets."""

    def __init__(self, share: float = 1.0) -> None:
        self._share = share

    def check(self, job: Job) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        require_room(job, cores, "cores")

    def launch(self, plan: "Plan") -> "Outcome":
        import ray

        from fairray.runtime.trainer import fit

        # Ray waits forever for resources that it can never have.
        resources, on_gpus = ray.cluster_resources(), self.device(plan.job).type == "cuda"
        require_room(plan.job, int(resources["CPU"]), "cores")
        if on_gpus:
            require_room(plan.job, int(resources.get("GPU", 0)), "GPUs", ", or set cluster.device: cpu")
        cores = max(1, int(resources["CPU"] * self._share / plan.job.cluster.workers))
        return fit(plan, cores, on_gpus)


class PrivateRayLauncher(RayLauncher):
    """Starts a cluster of its own when it is first needed, and keeps it for later runs."""

    def __init__(self, cleanup: ExitStack, log_file: Path) -> None:
        super().__init__()
        self._cleanup, self._log_file, self._started = cleanup, log_file, False

    def start(self) -> None:
        if not self._started:
            self._cleanup.enter_context(local_cluster(self._log_file))
            self._started = True

    def launch(self, plan: "Plan") -> "Outcome":
        self.start()
        return super().launch(plan)


@contextmanager
def launcher_for(out: Path, *, local: bool) -> Iterator[Launcher]:
    with ExitStack() as cleanup:
        yield Launcher() if local else PrivateRayLauncher(cleanup, out / "ray.log")


def require_room(job: Job, available: int, unit: str, other_fix: str = "") -> None:
    if job.cluster.workers > available:
        raise UserError(
            f"cluster.workers is {job.cluster.workers}, but this machine has {available} {unit} and each "
            f"worker needs one; lower it{other_fix}"
        )
