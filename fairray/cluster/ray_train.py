"""One Ray Train run. Train's controller imports this module, so it must not import torch itself."""

import os
import pickle
import re
import socket
import tempfile
import threading
import time
import uuid
import zlib
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import ray.cloudpickle
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.util.placement_group import PlacementGroup

from fairray.cluster import ray_internals
from fairray.cluster.environment import WATCH_SECONDS, set_up_process
from fairray.cluster.placement import Placement
from fairray.errors import RunError, UserError, WorkerFailure
from fairray.storage.folder import RunFolder

# The others wait while the first worker downloads, validates or uploads. Ray itself notices one that died.
LONGEST_WAIT = timedelta(hours=6)
ENDING_SECONDS = 10


def run_workers(
    function: Callable[[], Any], placement: Placement, folder: RunFolder, watch: Callable[[], None]
) -> Any:
    """What `function` returns on the first worker. `watch` is called meanwhile, and may raise."""
    cluster, cores, on_gpus = placement.cluster, placement.cores, placement.on_gpus
    elastic = cluster.fewest_workers < cluster.workers
    with tempfile.TemporaryDirectory(prefix="fairray-train-", ignore_cleanup_errors=True) as scratch:
        trainer = ray_internals.lean_trainer(
            # As bytes, which the controller need not import torch to pass on.
            partial(_call_pickled, ray.cloudpickle.dumps(function)),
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
            return _watched(trainer.fit, watch, partial(release_workers, folder)).return_value
        except ray.train.TrainingFailedError as error:
            raise _explained(error) from error


def _call_pickled(function: bytes) -> Any:
    return pickle.loads(function)()


def release_workers(folder: RunFolder) -> None:
    """End a run's workers and free what they reserved, which Ray would keep until the command ends."""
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
    failures = ray_internals.worker_failures(error)
    for failure in failures.values():
        if isinstance(failure, UserError | RunError):
            return failure
    for rank, failure in failures.items():
        if failure is None:
            return WorkerFailure(f"worker {rank} died, or its node did")
    cause = next(filter(None, failures.values()), error)
    if re.search(r"Connection (reset|closed) by peer", str(cause)):
        return WorkerFailure("a worker lost its connection to another")
    return WorkerFailure.of(cause)


def _watched(function: Callable[[], Any], watch: Callable[[], None], end: Callable[[], None]) -> Any:
    """On a thread of its own: on the main one, Train would take over Ctrl-C and exit with status 0."""
    future: Future[Any] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=call, name="fairray-train", daemon=True)
    thread.start()
    try:
        while not wait([future], WATCH_SECONDS).done:
            watch()
    except BaseException:
        # Ray ends the whole process, with its records unsent, if a thread calls it while it shuts down.
        deadline = time.monotonic() + ENDING_SECONDS
        while thread.is_alive() and time.monotonic() < deadline:
            end()
            thread.join(0.5)
        raise
    return future.result()


@dataclass
class ProcessGroupConfig(BackendConfig):
    """Joins the workers into torch's process group, listening no wider than they need."""

    on_gpus: bool

    @property
    def backend_cls(self) -> type[Backend]:
        return _ProcessGroup


class _ProcessGroup(Backend):
    """Train's own backend lets torch's TCPStore listen on every address.

    Here, workers on one node meet through a file, and others at the first one's address in the cluster.
    """

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: ProcessGroupConfig) -> None:
        nodes = set(worker_group.execute(lambda: ray.get_runtime_context().get_node_id()))
        meeting = worker_group.execute_single(0, _listen if len(nodes) > 1 else _meeting_file)
        worker_group.execute(_join, meeting, "nccl" if backend_config.on_gpus else "gloo")


def _meeting_file() -> Path:
    """Ray ends the workers before torch can remove it, so it lies among files that go with the cluster."""
    return ray_internals.session_folder() / f"fairray-meeting-{uuid.uuid4().hex}"


def _listen() -> tuple[str, int, int]:
    listener = socket.create_server((ray.util.get_node_ip_address(), 0), backlog=socket.SOMAXCONN)
    host, port = listener.getsockname()
    return host, port, listener.detach()


def _join(meeting: Path | tuple[str, int, int], backend: str) -> None:
    set_up_process()
    context = ray.train.get_context()
    # Gloo would use the address of the host's name, which is often a loopback one.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == ray.util.get_node_ip_address() for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if backend == "nccl":
        import torch
        from ray.train.torch import get_device

        # The work refuses such a worker in plain words. An error here would only be retried.
        if not torch.cuda.is_available():
            return
        torch.cuda.set_device(get_device())
    form_group(meeting, backend, context.get_world_rank(), context.get_world_size())


def form_group(meeting: Path | tuple[str, int, int], backend: str, rank: int, size: int) -> None:
    import torch.distributed as dist

    store: dist.Store
    if isinstance(meeting, Path):
        store = dist.FileStore(str(meeting), size)
    else:
        host, port, descriptor = meeting
        store = dist.TCPStore(host, port, size, rank == 0, master_listen_fd=None if rank else descriptor)
    # Only now, so that a blocked port still fails in minutes. torch leaves a given store's timeout alone.
    store.set_timeout(LONGEST_WAIT)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=LONGEST_WAIT)
