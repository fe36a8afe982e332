"""What the runs of one command have in common: the executor, the listener, and shared results."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar

from fairray.config import Job
from fairray.data.dataset import Dataset
from fairray.data.hold_outs import with_hold_outs
from fairray.data.manifest import read_dataset
from fairray.data.row_cache import fill
from fairray.experiments.checking import without_seen
from fairray.experiments.executor import Executor
from fairray.experiments.listener import Listener
from fairray.storage.checkpoints import CheckpointStore
from fairray.storage.folder import RunFolder

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Run:
    """A job, and the folder that is to hold it."""

    job: Job
    folder: RunFolder
    title: str = ""
    # A fold's or a trial's model is only there to be judged.
    last_stage: Literal["score", "export"] = "export"
    # A run inside a search or a study is not: MLflow gets it with the outer folder.
    tracked: bool = True
    # Further keys of its run.json.
    details: Mapping[str, Any] = field(default_factory=dict)
    # The first worker asks this after each epoch whether to end there.
    stop_after: Callable[[int], bool] | None = None
    # By finding, the head's strength, where a study's folds have chosen it.
    strengths: Mapping[str, float] = field(default_factory=dict)
    # In place of the job's own splits.
    dataset: Dataset | None = None
    # Whether the head that came with the model is fitted again, on the validation rows.
    adapts: bool = False


class Workspace:
    def __init__(self, executor: Executor | None = None, listener: Listener | None = None) -> None:
        self.executor, self.listener = executor or Executor(), listener or Listener()
        # Loading a model seeds torch and drawing a report sets matplotlib's style, for the whole process.
        self.one_at_a_time = threading.RLock()
        # Of the runs whose workers are training.
        self.training: set[CheckpointStore] = set()
        # Runs that another process finished, whose training a run takes if its own would be the same.
        self.finished: list[RunFolder] = []
        self._results: dict[str, dict[Hashable, Future[Any]]] = defaultdict(dict)
        self._looking = threading.Lock()
        self._warned: set[str] = set()

    def once(self, kind: str, key: Hashable, compute: Callable[[], Result], *, keep: int) -> Result:
        """Runs that ask for one key share one result. Of each `kind`, the last `keep` are remembered."""
        with self._looking:
            results = self._results[kind]
            known = results.pop(key, None)
            results[key] = result = known or Future()
            while len(results) > keep:
                del results[next(iter(results))]
        if not known:
            try:
                result.set_result(compute())
            except BaseException as error:
                with self._looking:
                    results.pop(key, None)
                result.set_exception(error)
        return result.result()

    def dataset(self, job: Job, *, rehearsed: bool = False) -> Dataset:
        """If the model is to be `rehearsed`, one that cannot work is refused before the images are read."""

        def check_model() -> None:
            if rehearsed:
                from fairray.model.rehearsal import rehearse

                with self.one_at_a_time:
                    rehearse(job.towers)

        # On one machine this process has every core, and a fault in an image need not wait for Ray to start.
        decode = partial(self.executor.fill, job) if self.executor.shared else fill
        read = partial(read_dataset, job, self.listener.stage, check_model, decode)
        dataset = self.once("data", data_key(job), read, keep=2)
        check_model()
        return without_seen(job, with_hold_outs(dataset, job.data))

    def rows_of(self, run: Run) -> Dataset:
        rehearsed = run.last_stage == "export" and not run.folder.finished
        return run.dataset or self.dataset(run.job, rehearsed=rehearsed)

    def warn(self, warnings: list[str]) -> list[str]:
        """Each is said once, however many runs have it."""
        with self._looking:
            unsaid = [warning for warning in warnings if warning not in self._warned]
            self._warned.update(warnings)
        for warning in unsaid:
            self.listener.say(f"Warning: {warning}")
        return warnings


def data_key(job: Job) -> Hashable:
    """Jobs with equal keys read the same rows, whatever they then hold out."""
    return job.data.model_dump_json(exclude={"hold_out", "inner_hold_out"}), *job.reported_attributes
