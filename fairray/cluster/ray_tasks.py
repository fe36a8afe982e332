"""Work on single workers, as Ray tasks. Ray keeps their processes, so torch is imported once for many."""

import socket
from collections.abc import Callable, Sequence
from typing import Any

from fairray.cluster.environment import set_up_process
from fairray.cluster.placement import Placement
from fairray.errors import RunError, UserError, WorkerFailure
from fairray.experiments.executor import has_gpu

POLL_SECONDS = 0.5
CANCEL_SECONDS = 30


def run_tasks(
    work: Callable[[Any, str], Any],
    receivers: Sequence[Callable[[], Any]],
    placement: Placement,
    watch: Callable[[], None],
    retries: int,
) -> list[Any]:
    """`work` of each receiver's task. `watch` is called meanwhile, and may raise.

    Ray `retries` a task whose process or node died, and never one that raised.
    """
    import ray

    watch()
    remote = ray.remote(
        num_cpus=placement.cores,
        num_gpus=int(placement.on_gpus),
        accelerator_type=placement.cluster.accelerator,
        max_retries=retries,
        # Only the end of a process frees all its CUDA memory, which the next worker on that GPU needs.
        max_calls=int(placement.on_gpus),
        # Or a trial's worker would be put in its driver's placement group, which has no cores.
        scheduling_strategy="DEFAULT",
    )(_returning_errors).options(name=work.__name__)
    started: list[Any] = []
    results: dict[Any, Any] = {}
    # Ray holds a copy of each task's data from when it is submitted, so few are to wait.
    at_once = max(placement.cluster.workers, placement.capacity) + 1
    try:
        while len(results) < len(receivers):
            for receive in receivers[len(started) : len(results) + at_once]:
                started.append(remote.remote(work, receive, placement.cores, placement.device))
            pending = [task for task in started if task not in results]
            for task in ray.wait(pending, timeout=POLL_SECONDS)[0]:
                results[task] = ray.get(task)
                if isinstance(results[task], UserError | RunError):
                    raise results[task]
            watch()
    except ray.exceptions.RayTaskError as error:
        raise WorkerFailure.of(error.cause) from error
    except ray.exceptions.RayError as error:
        raise WorkerFailure("its worker died, or its node did") from error
    finally:
        if pending := [task for task in started if task not in results]:
            for task in pending:
                ray.cancel(task, force=True)
            # So that no worker is still writing when the run's folder is given up.
            ray.wait(pending, num_returns=len(pending), timeout=CANCEL_SECONDS)
    return [results[task] for task in started]


def do_work(work: Callable[[Any, str], Any], receive: Callable[[], Any], cores: int, device: str) -> Any:
    import torch

    set_up_process()
    require_device(device)
    torch.set_num_threads(cores)
    return work(receive(), device)


def require_device(device: str) -> None:
    """Ray counts a node's GPUs by their driver, so it offers those that torch cannot use."""
    if device == "cuda" and not has_gpu():
        raise UserError(
            f"Ray gave a worker on {socket.gethostname()} a GPU that its torch cannot use; install torch "
            "with CUDA there, and a driver that suits it, or set cluster.device: cpu"
        )


def _returning_errors(*arguments: Any) -> Any:
    """Ray shows what a task raises to everyone with the token, and these messages may name an image."""
    try:
        return do_work(*arguments)
    except (UserError, RunError) as error:
        return error
