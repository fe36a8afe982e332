"""One Ray Train run. Train's controller imports this module, so it must not import torch itself."""

import atexit
import re
import tempfile
import threading
import zlib
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import TYPE_CHECKING, Any

import ray.train
from ray.train.v2.api.data_parallel_trainer import (
    DataParallelTrainer,
    DatasetsCallback,
    PlacementGroupCleanerCallback,
)
from ray.util.placement_group import PlacementGroup

from fairray.errors import RunError, UserError
from fairray.folder import RunFolder
from fairray.runtime.placement import Placement
from fairray.runtime.process_group import ProcessGroupConfig

if TYPE_CHECKING:
    from fairray.run.worker import Outcome, Plan

WATCH_SECONDS = 2


class WorkerFailure(Exception):
    """A worker died, or failed in a way that is not known to repeat itself."""


def fit(
    receive: Callable[[], "Plan"], placement: Placement, folder: RunFolder, watch: Callable[[], None]
) -> "Outcome":
    """Each worker calls `receive` for its plan. Checkpoints are fairray's own, in the run's folder."""
    return run_workers(partial(_work, receive, placement.cores), placement, folder, watch)


def run_workers(
    function: Callable[[], Any], placement: Placement, folder: RunFolder, watch: Callable[[], None]
) -> Any:
    """What `function` returns on the first worker. `watch` is called meanwhile, and may raise."""
    cluster, cores, on_gpus = placement.cluster, placement.cores, placement.on_gpus
    elastic = cluster.fewest_workers < cluster.workers
    with tempfile.TemporaryDirectory(prefix="fairray-train-", ignore_cleanup_errors=True) as scratch:
        trainer = _Trainer(
            function,
            backend_config=ProcessGroupConfig(on_gpus),
            scaling_config=ray.train.ScalingConfig(
                num_workers=(cluster.fewest_workers, cluster.workers) if elastic else cluster.workers,
                use_gpu=on_gpus,
                accelerator_type=cluster.accelerator,
                resources_per_worker={"CPU": cores, "memory": _marker(folder)}
                | ({"GPU": 1} if on_gpus else {}),
            ),
            run_config=ray.train.RunConfig(name="run", storage_path=scratch),
        )
        try:
            return _watched(trainer.fit, watch).return_value
        except ray.train.TrainingFailedError as error:
            raise _explained(error) from error


def release_workers(folder: RunFolder) -> None:
    """Free what a run reserved, after its driver has died: Ray would keep it until the command ends."""
    for identity, group in ray.util.placement_group_table().items():
        if any(
            "CPU" in bundle and bundle.get("memory") == _marker(folder)
            for bundle in group["bundles"].values()
        ):
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(identity)))


def _marker(folder: RunFolder) -> int:
    """Train's reservations have no name, so a few megabytes of memory stand in for one."""
    return zlib.crc32(str(folder).encode()) % 2**24 + 1


def _explained(error: Exception) -> Exception:
    failures = {
        rank: getattr(failure, "_base_exc", failure)
        for rank, failure in getattr(error, "worker_failures", {}).items()
    }
    for failure in failures.values():
        if isinstance(failure, UserError | RunError):
            return failure
    for rank, failure in failures.items():
        if hasattr(failure, "health_check_failure"):
            return WorkerFailure(f"worker {rank} died, or its node did")
    cause = next(iter(failures.values()), error)
    if re.search(r"Connection (reset|closed) by peer", str(cause)):
        return WorkerFailure("a worker lost its connection to another")
    return WorkerFailure(f"a worker failed with {type(cause).__name__}: {' '.join(str(cause).split())[:200]}")


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Each of these two starts a process for every run: for Ray Data, and for a dashboard that is off."""
        unused = (DatasetsCallback, PlacementGroupCleanerCallback)
        return [
            callback for callback in super()._create_default_callbacks() if not isinstance(callback, unused)
        ]


def _watched(function: Callable[[], Any], watch: Callable[[], None]) -> Any:
    """On a thread of its own: on the main one, Train would take over Ctrl-C and exit with status 0."""
    future: Future[Any] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    try:
        while not wait([future], WATCH_SECONDS).done:
            watch()
    except BaseException:
        # The thread notices Ray's shutdown late, and can crash an interpreter that is ending by then.
        atexit.register(thread.join, 5)
        raise
    return future.result()


def _work(receive: Callable[[], "Plan"], cores: int) -> "Outcome | None":
    import torch

    from fairray import distributed
    from fairray.run.worker import work

    torch.set_num_threads(cores)
    on_gpu = torch.distributed.get_backend() == "nccl"
    outcome = work(receive(), _own_gpu() if on_gpu else torch.device("cpu"))
    return outcome if distributed.rank() == 0 else None


def _own_gpu() -> Any:
    import ray.train.torch
    import torch

    device = ray.train.torch.get_device()
    torch.cuda.set_device(device)
    return device
