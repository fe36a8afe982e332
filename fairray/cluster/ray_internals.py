"""Every use of what Ray keeps private, for want of a public way. Its tests fail when Ray changes."""

from pathlib import Path
from typing import Any


def start_on_loopback(scratch: Path, **options: Any) -> None:
    """A new cluster, with its sockets and logs in `scratch`."""
    import ray
    from ray._private import ray_constants

    # Read from the environment on import, which the caller's program may have done already.
    ray_constants.ENABLE_RAY_CLUSTER = False
    ray.init(address="local", _temp_dir=str(scratch), **options)


def session_folder() -> Path:
    """Where this node keeps the cluster's own files, such as its logs."""
    from ray._private.worker import global_worker

    return Path(global_worker.node.get_session_dir_path())


def gpu_kind() -> str | None:
    """This machine's, as Ray will name it once it runs."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager

    return NvidiaGPUAcceleratorManager.get_current_node_accelerator_type()


def lean_trainer(*arguments: Any, **options: Any) -> Any:
    """Without two callbacks that each start a process for every run: for Ray Data, and for the dashboard."""
    from ray.train.v2.api import data_parallel_trainer as api

    class Trainer(api.DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            unused = (api.DatasetsCallback, api.PlacementGroupCleanerCallback)
            return [each for each in super()._create_default_callbacks() if not isinstance(each, unused)]

    return Trainer(*arguments, **options)


def worker_failures(error: Exception) -> dict[int, BaseException | None]:
    """By rank, what a worker raised; None for one that died."""
    failures = {
        rank: getattr(each, "_base_exc", each) for rank, each in getattr(error, "worker_failures", {}).items()
    }
    return {rank: None if hasattr(each, "health_check_failure") else each for rank, each in failures.items()}


def jobs_client(
    address: str, connect_seconds: float, greeting_seconds: float, answer_seconds: float
) -> tuple[Any, str]:
    """A client that gives up, where Ray's own would wait forever, and the version of the server's Ray."""
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
            answer = greeting_seconds if endpoint == "/api/version" else answer_seconds
            return super()._do_request(method, endpoint, timeout=(connect_seconds, answer), **options)

    client = Client(address)
    return client, client._server_ray_version
