"""The executor on Ray. Work for one worker is a Ray task, and work for a group is a run of Ray Train."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from fairray.cluster import ray_internals
from fairray.cluster.connection import is_shared, private_cluster, require_visible, shared_cluster
from fairray.cluster.environment import WATCH_SECONDS
from fairray.cluster.placement import Node, Placement
from fairray.cluster.ray_tasks import do_work, run_tasks
from fairray.cluster.relay import Relay
from fairray.config import Job
from fairray.errors import RunError, UserError, WorkerFailure, marked
from fairray.experiments.executor import Executor, Result, Work
from fairray.storage.folder import RunFolder

# A lost node gets at least this long to be replaced.
GRACE_MINUTES = 5
# Each worker holds about a gigabyte. `cluster.cores` lifts the limit.
SMALL_RUNS_AT_ONCE = 8
logger = logging.getLogger(__name__)


@contextmanager
def ray_executor(folder: RunFolder | None) -> Iterator["RayExecutor"]:
    """Joins the cluster that is present, or else starts a private one, when a worker is first needed."""
    shared = is_shared()
    with closing(
        RayExecutor(partial(shared_cluster if shared else private_cluster, folder), shared)
    ) as executor:
        yield executor


class RayExecutor(Executor):
    """On a `shared` cluster, nodes come and go, and workers may not see this machine's disk.

    `share` is the part of the cluster's cores that this command, or this trial, may take.
    """

    in_process = False

    def __init__(
        self, connect: Callable[[], AbstractContextManager[Any]], shared: bool, share: float = 1.0
    ) -> None:
        self.shared, self._connect, self._share = shared, connect, share
        self._connection, self._started = ExitStack(), False
        self._relay = Relay(needed=shared)
        # While runs go side by side, each on a single worker: how many do.
        self._lanes: int | None = None
        self._stopping = threading.Event()

    def start(self) -> None:
        if not self._started:
            self._connection.enter_context(self._connect())
            self._connection.callback(self._relay.close)
            self._started = True

    def close(self) -> None:
        self._connection.close()
        self._started = False

    def check(self, job: Job) -> None:
        # Ray waits forever for resources that it can never have.
        placement = self._placement(job)
        shortage = placement.shortage("the cluster" if self.shared else "this machine")
        if shortage and not (self.shared and job.cluster.wait_minutes):
            fixes = ", or set cluster.device: cpu" * placement.on_gpus
            fixes += ", or set cluster.wait_minutes if it adds nodes on demand" * self.shared
            raise UserError(f"{shortage}; lower it{fixes}")

    def check_folder(self, folder: RunFolder) -> None:
        if self.shared:
            self.start()
            require_visible(folder)

    def concurrency(self, job: Job) -> int:
        """How many of a search's trials run at once."""
        capacity = self._placement(job).capacity
        fits, asked = max(1, capacity // job.cluster.workers), job.search and job.search.concurrency
        if asked and asked > fits and not (self.shared and job.cluster.wait_minutes):
            raise UserError(
                f"search.concurrency is {asked}, but there is room for {capacity} workers and each trial "
                f"needs {job.cluster.workers}; lower it to {fits}"
            )
        return asked or fits

    def device(self, job: Job) -> str:
        return self._placement(job).device

    def worker_count(self, job: Job) -> int:
        return job.cluster.workers

    def workers(self, job: Job) -> dict[str, Any]:
        placement = self._placement(job)
        return {
            "count": job.cluster.workers,
            "device": placement.device,
            "cores": placement.cores,
            "nodes": placement.addresses if self.shared else [],
        }

    def on_workers(self, work: Work[Result], tasks: Sequence[Any], job: Job) -> list[Result]:
        self.start()
        return self._retried_by_ray(work, tasks, self._placement(job))

    def on_cores(self, work: Work[Result], tasks: Sequence[Any], job: Job) -> list[Result]:
        self.start()
        placement = self._placement(job).on_cpus()
        at_once = min(len(tasks) * (self._lanes or 1), SMALL_RUNS_AT_ONCE)
        return self._retried_by_ray(work, tasks, placement.of_single_workers(at_once))

    def on_group(self, work: Work[Result], task: Any, job: Job, folder: RunFolder) -> Result:
        """Restarts are counted here and not by Ray Train, which would also repeat a user's mistake."""
        self.start()
        restarts = 0
        while True:
            try:
                return self._attempt(work, task, self._placement(job), folder)
            except WorkerFailure as failure:
                with folder.ray_log.open("a", encoding="utf-8") as log:
                    print(failure.__cause__, file=log)
                if (restarts := restarts + 1) > job.cluster.restarts:
                    more = f"There is more in {folder.location_of(folder.ray_log)}"
                    raise RunError(f"{marked(failure)}. {more}; the same command resumes the run.") from None
                folder.note(f"Restart {restarts} of at most {job.cluster.restarts}: {failure}.")

    def room(self, jobs: Sequence[Job]) -> int:
        if not _suit_single_workers(jobs):
            return 1
        placement = self._placement(jobs[0])
        if placement.on_gpus or placement.cluster.cores:
            most = len(jobs)
        else:
            # A tower that trains keeps every core busy by itself, and each copy of it takes much memory.
            most = min(len(jobs), SMALL_RUNS_AT_ONCE) if all(map(_is_small, jobs)) else 1
        return max(1, min(most, int(placement.capacity * self._share)))

    def side_by_side(self, runs: Sequence[Callable[[], None]], jobs: Sequence[Job]) -> None:
        """Each run has a thread here, which mostly waits for its workers."""
        room = self.room(jobs)
        self._lanes = room if _suit_single_workers(jobs) else None
        try:
            if room == 1:
                return super().side_by_side(runs, jobs)
            # In this thread: Ray's processes end with the one that started them.
            self.start()
            # A run that waits for the stage that it shares with another leaves its worker free.
            with ThreadPoolExecutor(room * (1 + any(job.refits for job in jobs))) as threads:
                try:
                    for ended in as_completed([threads.submit(run) for run in runs]):
                        ended.result()
                finally:
                    self._stopping.set()
                    threads.shutdown(cancel_futures=True)
        finally:
            self._lanes = None
            self._stopping.clear()

    def _attempt(self, work: Work[Result], task: Any, placement: Placement, folder: RunFolder) -> Result:
        watch = self._watchdog(placement, folder.note)
        # The loan ends with the attempt, which cuts off whatever is left of its workers.
        with self._relay.lending([task]) as receivers:
            if self._lanes or placement.cluster.workers == 1:
                alone = placement.of_single_workers(self._lanes or 1)
                return run_tasks(work, receivers, alone, watch, retries=0)[0]
            from fairray.cluster.ray_train import run_workers

            try:
                in_each = partial(do_work, work, receivers[0], placement.cores, placement.device)
                return run_workers(in_each, placement, folder, watch)
            except WorkerFailure:
                raise
            except BaseException:
                # Workers that write to the folder themselves must end before it is given up.
                if not self.shared:
                    self.close()
                raise

    def _retried_by_ray(self, work: Work[Result], tasks: Sequence[Any], placement: Placement) -> list[Result]:
        watch = self._watchdog(placement, logger.warning)
        try:
            with self._relay.lending(tasks) as receivers:
                return run_tasks(work, receivers, placement, watch, placement.cluster.restarts)
        except WorkerFailure as failure:
            raise RunError(f"{marked(failure)}; the same command resumes.") from failure.__cause__

    def _watchdog(self, placement: Placement, note: Callable[[str], None]) -> Callable[[], None]:
        """Raises once the cluster has been too small for too long. A cluster that is only busy is a queue."""
        minutes, since = max(placement.cluster.wait_minutes, GRACE_MINUTES), None
        looked = time.monotonic()

        def watch() -> None:
            nonlocal since, looked
            if self._stopping.is_set():
                raise KeyboardInterrupt
            if time.monotonic() - looked < WATCH_SECONDS:
                return
            looked = time.monotonic()
            if not (shortage := replace(placement, nodes=_nodes()).shortage("the cluster")):
                since = None
            elif since is None:
                since = time.monotonic()
                note(f"Waiting up to {minutes:g} minutes for nodes: {shortage}.")
            elif time.monotonic() - since > 60 * minutes:
                raise RunError(f"no nodes came in {minutes:g} minutes: {shortage}. The same command resumes.")

        return watch

    def _placement(self, job: Job) -> Placement:
        if self.shared:
            self.start()
            return Placement(job.cluster, _nodes(), self._share)
        # Once it runs, Ray may count fewer cores, under a container's quota.
        (node,) = _nodes() if self._started else [_this_machine(job)]
        return Placement(job.cluster, [{**node, "CPU": min(node["CPU"], usable_cores())}], self._share)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _is_small(job: Job) -> bool:
    """Whether it trains on cached features alone."""
    return {job.towers.train_image, job.towers.train_text} <= {"projection", "none"}


def _suit_single_workers(jobs: Sequence[Job]) -> bool:
    """Several small runs end sooner on a worker each than on a group, and with the same results."""
    return len(jobs) > 1 and all(
        job.cluster == jobs[0].cluster
        and (job.cluster.workers == 1 or (_is_small(job) and job.fairness.scope == "global"))
        for job in jobs
    )


def _nodes() -> list[Node]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _this_machine(job: Job) -> Node:
    node: dict[str, float] = {"CPU": usable_cores()}
    if job.cluster.device != "cpu":
        import torch

        node["GPU"] = torch.cuda.device_count()
    if job.cluster.accelerator:
        node[f"accelerator_type:{ray_internals.gpu_kind()}"] = 1
    return node
