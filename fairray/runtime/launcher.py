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
    """Uses the cluster that this process is connected to.

    `share` is the part of its cores that a run gets; `tag` tells the run's workers from those of others.
    """

    def __init__(self, share: float = 1.0, tag: int = 0) -> None:
        self._share, self._tag = share, tag

    def check(self, job: Job) -> None:
        # Ray waits forever for resources that it can never have.
        if job.cluster.workers > (capacity := self.capacity(job)):
            unit, other_fix = (
                ("GPUs", ", or set cluster.device: cpu") if self._on_gpus(job) else ("cores", "")
            )
            raise UserError(
                f"cluster.workers is {job.cluster.workers}, but this machine has room for {capacity}, "
                f"one for each of its {unit}; lower it{other_fix}"
            )

    def capacity(self, job: Job) -> int:
        """How many of this job's workers fit at once."""
        if not self._on_gpus(job):
            return self._cores()
        import torch

        return min(self._cores(), torch.cuda.device_count())

    def launch(self, plan: "Plan") -> "Outcome":
        from fairray.runtime.trainer import fit

        self.check(plan.job)
        cores = max(1, int(self._cores() * self._share / plan.job.cluster.workers))
        return fit(plan, cores, self._on_gpus(plan.job), self._tag)

    def _on_gpus(self, job: Job) -> bool:
        return job.cluster.device != "cpu" and self.device(job).type == "cuda"

    def _cores(self) -> int:
        import ray

        return int(ray.cluster_resources()["CPU"])


class PrivateRayLauncher(RayLauncher):
    """Starts a cluster of its own when it is first needed, and keeps it until `cleanup` closes."""

    def __init__(self, cleanup: ExitStack, log_file: Path) -> None:
        super().__init__()
        self._cleanup, self._log_file, self._started = cleanup, log_file, False

    def start(self) -> None:
        if not self._started:
            self._cleanup.enter_context(local_cluster(self._log_file))
            self._started = True

    def launch(self, plan: "Plan") -> "Outcome":
        try:
            self.start()
            return super().launch(plan)
        except BaseException:
            # At once, so that no worker is still writing when the folder is given up.
            self._cleanup.close()
            raise

    def _cores(self) -> int:
        """Ray may count fewer once it runs, under a container's quota."""
        if self._started:
            return min(super()._cores(), _usable_cores())
        return _usable_cores()


@contextmanager
def launcher_for(log_file: Path, *, local: bool) -> Iterator[Launcher]:
    with ExitStack() as cleanup:
        yield Launcher() if local else PrivateRayLauncher(cleanup, log_file)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
