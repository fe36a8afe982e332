"""Where the heavy part of each stage runs. This executor is `--local`; the one on Ray is in cluster/."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from fairray.config import Job
from fairray.data.row_cache import Filling, fill
from fairray.errors import UserError
from fairray.storage.folder import RunFolder

Result = TypeVar("Result")
# Given a task, and `cpu` or `cuda`. A task is a frozen dataclass that holds all that the work needs.
Work = Callable[[Any, str], Result]


class Executor:
    """One worker, in this process."""

    # Whether the workers may be on other machines than this one.
    shared = False
    in_process = True

    def check(self, job: Job) -> None:
        """Refuse a job that can never fit."""
        if job.cluster.device == "cuda" and not has_gpu():
            raise UserError("cluster.device is cuda, but torch sees no GPU here; set it to cpu or auto")
        if job.cluster.accelerator and not has_gpu():
            raise UserError("cluster.accelerator names a GPU, but torch sees none here; remove it")

    def check_folder(self, folder: RunFolder) -> None:
        """Refuse an output folder that was not known at the start, if its results would be lost."""

    def device(self, job: Job) -> str:
        """That of the job's workers."""
        return "cuda" if job.cluster.device != "cpu" and has_gpu() else "cpu"

    def worker_count(self, job: Job) -> int:
        return 1

    def workers(self, job: Job) -> dict[str, Any]:
        """Their `count`, `device` and `cores` each, and the `nodes` of a cluster that have room for one."""
        import torch

        return {"count": 1, "device": self.device(job), "cores": torch.get_num_threads(), "nodes": []}

    def on_workers(self, work: Work[Result], tasks: Sequence[Any], job: Job) -> list[Result]:
        """Each task on one of the job's workers, with its device."""
        device = self.device(job)
        try:
            return [work(task, device) for task in tasks]
        finally:
            if device == "cuda":
                _free_gpu_memory()

    def on_cores(self, work: Work[Result], tasks: Sequence[Any], job: Job) -> list[Result]:
        """For work that needs no GPU, and gains more from a process each than from many cores."""
        return [work(task, "cpu") for task in tasks]

    def off_the_head(self, job: Job, call: Callable[[], Result]) -> Result:
        """For heavy statistics. On one machine this process has every core, and makes the call itself."""
        return self.on_cores(_statistics, [_Call(call)], job)[0] if self.shared else call()

    def on_group(self, work: Work[Result], task: Any, job: Job, folder: RunFolder) -> Result:
        """One task on all the job's workers at once, as torch's process group. Returns the first's result."""
        return work(task, self.device(job))

    def fill(self, job: Job, filling: Filling) -> Any:
        self.on_workers(fill, filling.shared_among(self.worker_count(job)), job)

    def room(self, jobs: Sequence[Job]) -> int:
        """How many runs of these jobs go side by side."""
        return 1

    def side_by_side(self, runs: Sequence[Callable[[], None]], jobs: Sequence[Job]) -> None:
        for run in runs:
            run()

    def close(self) -> None:
        """End the workers."""


@dataclass(frozen=True)
class _Call:
    function: Callable[[], Any]


def _statistics(task: _Call, device: str) -> Any:
    return task.function()


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _free_gpu_memory() -> None:
    """torch keeps what an encoding tower held, which training would then count as taken."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
