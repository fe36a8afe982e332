"""Single workers that each train one run after another, so that Ray and torch start once for many."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import ray

from fairray.cluster.environment import WATCH_SECONDS, set_up_process
from fairray.cluster.placement import Placement
from fairray.cluster.relay import relayed
from fairray.errors import RunError, UserError, WorkerFailure

if TYPE_CHECKING:
    from fairray.experiments.worker import Outcome, Plan


class Pool:
    """It starts a worker whenever none is idle. Those of a `shared` cluster work through a relay."""

    def __init__(self, placement: Placement, *, shared: bool) -> None:
        self._placement, self._shared = placement, shared
        self._idle: list[Any] = []
        self._busy: dict[Any, tuple[Plan, Any, ExitStack]] = {}

    def plans(self) -> list["Plan"]:
        """Those that are being trained."""
        return [plan for plan, _, _ in self._busy.values()]

    def start(self, plan: "Plan") -> None:
        worker, relay = self._idle.pop() if self._idle else self._new_worker(), ExitStack()
        receive = relay.enter_context(relayed(plan)) if self._shared else lambda: plan
        self._busy[worker.train.remote(receive)] = plan, worker, relay

    def next_ended(self, watch: Callable[[], None]) -> tuple["Plan", "Outcome | WorkerFailure"]:
        # On a busy cluster, a worker that has yet to start may be waiting for just these resources.
        self._end_idle()
        while not (ended := ray.wait(list(self._busy), timeout=WATCH_SECONDS)[0]):
            watch()
        plan, worker, relay = self._busy.pop(ended[0])
        self._idle.append(worker)
        with relay:
            try:
                return plan, ray.get(ended[0])
            except ray.exceptions.RayError as error:
                self._end_idle()
                raised = error.cause if isinstance(error, ray.exceptions.RayTaskError) else None
                if isinstance(raised, UserError | RunError):
                    raise raised from None
                failure = (
                    WorkerFailure.of(raised) if raised else WorkerFailure("its worker died, or its node did")
                )
                failure.__cause__ = error
                return plan, failure

    def close(self) -> None:
        for _, worker, relay in self._busy.values():
            ray.kill(worker)
            relay.close()
        self._end_idle()

    def _end_idle(self) -> None:
        while self._idle:
            ray.kill(self._idle.pop())

    def _new_worker(self) -> Any:
        cores, on_gpu = self._placement.cores, self._placement.on_gpus
        resources = {
            "num_cpus": cores,
            "num_gpus": int(on_gpu),
            "accelerator_type": self._placement.cluster.accelerator,
            # Or a trial's worker would be put in its driver's placement group, which has no cores.
            "scheduling_strategy": "DEFAULT",
        }
        return ray.remote(**resources)(_Worker).remote(cores, on_gpu)


class _Worker:
    def __init__(self, cores: int, on_gpu: bool) -> None:
        set_up_process()
        import torch

        torch.set_num_threads(cores)
        # Ray shows a worker its own GPU alone.
        self._device = torch.device("cuda" if on_gpu else "cpu")

    def train(self, receive: Callable[[], "Plan"]) -> "Outcome":
        from fairray.experiments.worker import work

        return work(receive(), self._device)
