"""One Ray Train run. Train's controller imports this module, so it must not import torch itself."""

import tempfile
import threading
import uuid
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import (
    DataParallelTrainer,
    DatasetsCallback,
    PlacementGroupCleanerCallback,
)
from ray.util.placement_group import PlacementGroup

from fairray.errors import RunError, UserError
from fairray.runtime.local_cluster import restore_home

if TYPE_CHECKING:
    from fairray.run.worker import Outcome, Plan


def fit(plan: "Plan", cores: int, on_gpus: bool, tag: int) -> "Outcome":
    """Train with `cores` cores for each worker. Checkpoints are fairray's own, in the run's folder."""
    with tempfile.TemporaryDirectory(prefix="fairray-train-", ignore_cleanup_errors=True) as scratch:
        trainer = _Trainer(
            partial(_work, plan, cores),
            backend_config=_ProcessGroupConfig(Path(scratch), on_gpus),
            scaling_config=ray.train.ScalingConfig(
                num_workers=plan.job.cluster.workers,
                use_gpu=on_gpus,
                resources_per_worker={"CPU": cores, "memory": _marker(tag)} | ({"GPU": 1} if on_gpus else {}),
            ),
            run_config=ray.train.RunConfig(name="run", storage_path=scratch),
        )
        try:
            return _off_the_main_thread(trainer.fit).return_value
        except ray.train.TrainingFailedError as error:
            for failure in getattr(error, "worker_failures", {}).values():
                if isinstance(cause := getattr(failure, "_base_exc", failure), UserError | RunError):
                    raise cause from None
            raise RunError(f"a worker failed; the same command resumes the run.\n{error}") from None


def release_workers(tag: int) -> None:
    """Free what a run reserved, after its driver has died: Ray would keep it until the cluster ends."""
    for identity, group in ray.util.placement_group_table().items():
        if any(
            "CPU" in bundle and bundle.get("memory") == _marker(tag) for bundle in group["bundles"].values()
        ):
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(identity)))


def _marker(tag: int) -> int:
    """Train's reservations have no name, so a few bytes of memory stand in for one."""
    return tag + 1


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Each of these two starts a process for every run: for Ray Data, and for a dashboard that is off."""
        unused = (DatasetsCallback, PlacementGroupCleanerCallback)
        return [
            callback for callback in super()._create_default_callbacks() if not isinstance(callback, unused)
        ]


def _off_the_main_thread(function: Any) -> Any:
    """On the main thread, Train would take over Ctrl-C and exit with status 0."""
    future: Future[Any] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future.result()


def _work(plan: "Plan", cores: int) -> "Outcome | None":
    import torch

    from fairray import distributed
    from fairray.run.worker import work

    torch.set_num_threads(cores)
    on_gpu = torch.distributed.get_backend() == "nccl"
    outcome = work(plan, _own_gpu() if on_gpu else torch.device("cpu"))
    return outcome if distributed.rank() == 0 else None


def _own_gpu() -> Any:
    import ray.train.torch
    import torch

    device = ray.train.torch.get_device()
    torch.cuda.set_device(device)
    return device


@dataclass
class _ProcessGroupConfig(BackendConfig):
    scratch: Path
    on_gpus: bool

    @property
    def backend_cls(self) -> type[Backend]:
        return _ProcessGroup


class _ProcessGroup(Backend):
    """Workers meet through a file. Train's own backend uses torch's TCPStore, which listens everywhere."""

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: _ProcessGroupConfig) -> None:
        meeting = backend_config.scratch / uuid.uuid4().hex
        worker_group.execute(_join, meeting, "nccl" if backend_config.on_gpus else "gloo")


def _join(meeting: Path, backend: str) -> None:
    restore_home()
    import torch.distributed

    context = ray.train.get_context()
    torch.distributed.init_process_group(
        backend,
        init_method=f"file://{meeting}",
        rank=context.get_world_rank(),
        world_size=context.get_world_size(),
    )
