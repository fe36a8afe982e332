"""Joins Ray Train's workers into torch's process group, listening no wider than they need."""

import os
import socket
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray.train
from ray.train.backend import Backend, BackendConfig

from fairray.runtime.environment import restore_home


@dataclass
class ProcessGroupConfig(BackendConfig):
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
    return Path(tempfile.gettempdir(), f"fairray-meeting-{uuid.uuid4().hex}")


def _listen() -> tuple[str, int, int]:
    listener = socket.create_server((ray.util.get_node_ip_address(), 0), backlog=socket.SOMAXCONN)
    host, port = listener.getsockname()
    return host, port, listener.detach()


def _join(meeting: Path | tuple[str, int, int], backend: str) -> None:
    restore_home()
    import torch.distributed as dist

    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    # Gloo would use the address of the host's name, which is often a loopback one.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == ray.util.get_node_ip_address() for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    store: dist.Store
    if isinstance(meeting, Path):
        store = dist.FileStore(str(meeting), size)
    else:
        host, port, descriptor = meeting
        store = dist.TCPStore(host, port, size, rank == 0, master_listen_fd=None if rank else descriptor)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
