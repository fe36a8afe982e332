"""Lets workers on other nodes use what lies on the driver's disk, through an actor beside the driver.

The actor dies with the driver, so no worker can write to a folder that its command has given up.
"""

import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from fairray.data.images.files import FileList
from fairray.data.images.picture import BadImage
from fairray.data.images.store import ImageStore
from fairray.data.row_cache import CachedRows, RowCache, is_sound
from fairray.errors import RunError, UserError
from fairray.experiments.listener import WorkCounter
from fairray.experiments.search.stopping import EarlyStopping
from fairray.storage.cache import has_room, make_room
from fairray.storage.cache_use import claim
from fairray.storage.checkpoints import CheckpointStore
from fairray.storage.files import atomically, cache_folder
from fairray.storage.folder import RunFolder

# A task's fields of these types stay with the driver. Its `inputs` are copied to the worker's node.
LENT = (RunFolder, CheckpointStore, EarlyStopping, ImageStore, FileList, RowCache, CachedRows, WorkCounter)
# The history goes on while a checkpoint is being written, and several workers read images at once.
THREADS = 16


class Relay:
    """Its actor starts with the first loan. Where it is not `needed`, tasks go out as they are."""

    def __init__(self, *, needed: bool) -> None:
        self._needed, self._starting = needed, threading.Lock()
        self._actor: Any = None

    @contextmanager
    def lending(self, tasks: Sequence[Any]) -> Iterator[Sequence[Callable[[], Any]]]:
        """For each task, a function that gives it to a worker on any node, until this block ends."""
        if not self._needed:
            yield [partial(_as_it_is, task) for task in tasks]
            return
        import ray

        with self._starting:
            here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
            options = {"max_concurrency": THREADS, "label_selector": here, "scheduling_strategy": "DEFAULT"}
            actor = self._actor = self._actor or ray.remote(num_cpus=0, **options)(_Lender).remote()
        loan, lent, receivers = uuid.uuid4().hex, {}, []

        def proxy(target: object) -> _Proxy:
            lent[id(target)] = target
            return _Proxy(actor, loan, id(target))

        for task in tasks:
            fields = {name: proxy(value) for name, value in vars(task).items() if isinstance(value, LENT)}
            shards = proxy(_Shards(cache_folder())) if hasattr(task, "inputs") else None
            stores = {
                name: of
                for name, of in vars(task).items()
                if isinstance(of, ImageStore | FileList) and of.buckets
            }
            receivers.append(partial(_receive, replace(task, **fields), shards, **stores))
        ray.get(actor.lend.remote(loan, lent))
        try:
            yield receivers
        finally:
            if self._actor is actor:
                ray.get(actor.recall.remote(loan))

    def close(self) -> None:
        actor, self._actor = self._actor, None
        if actor:
            import ray

            ray.kill(actor)


class _Lender:
    def __init__(self) -> None:
        self._loans: dict[str, dict[int, Any]] = {}

    def lend(self, loan: str, targets: dict[int, Any]) -> None:
        self._loans[loan] = targets

    def recall(self, loan: str) -> None:
        del self._loans[loan]

    def call(self, loan: str, target: int, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            return getattr(self._loans[loan][target], method)(*arguments)
        except (UserError, RunError, BadImage, OSError) as error:
            # Returned, since Ray shows what is raised to everyone with the token.
            return error


@dataclass(frozen=True)
class _Proxy:
    """Stands in for an object whose methods are to run on the driver's node."""

    lender: Any
    loan: str
    target: int

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(self._call, method)

    def __call__(self, *arguments: Any) -> Any:
        return self._call("__call__", *arguments)

    def _call(self, method: str, *arguments: Any) -> Any:
        import ray

        answer = ray.get(self.lender.call.remote(self.loan, self.target, method, arguments))
        if isinstance(answer, Exception):
            raise answer
        return answer


@dataclass(frozen=True)
class _Shards:
    """The driver's cache. A shard has the same place in every node's."""

    cache: Path

    def size(self, places: list[Path]) -> int:
        return sum((self.cache / place).stat().st_size for place in places)

    def read(self, place: Path) -> bytes:
        return (self.cache / place).read_bytes()


def _as_it_is(task: Any) -> Any:
    return task


def _receive(task: Any, shards: Any, **stores: ImageStore | FileList) -> Any:
    """A node that can reach a bucket fetches its own images, and any other has the head fetch them.

    A node without room for hidden states takes the pixels, and its workers run the first blocks.
    """
    task = replace(task, **{name: store for name, store in stores.items() if store.is_within_reach()})
    if shards is None:
        return task
    inputs = task.inputs.relocated(cache_folder())
    plain = inputs.without_hidden_states()
    claim(inputs.files())
    absent = [path for path in set(inputs.files()) - set(plain.files()) if not path.exists()]
    if absent and not _fetched_with_room_to_spare(absent, shards):
        inputs = plain
        if hasattr(task, "folder"):
            task.folder.note(
                f"Node {_node()} has no room to spare in {cache_folder()}, "
                "so the frozen first blocks run in every step there."
            )
    _fetch(inputs.files(), shards)
    return replace(task, inputs=inputs)


def _fetched_with_room_to_spare(paths: list[Path], shards: Any) -> bool:
    if not has_room(shards.size([path.relative_to(cache_folder()) for path in paths])):
        return False
    try:
        _fetch(paths, shards)
    except RunError:
        # A quota, which the pixels need.
        for path in paths:
            with suppress(OSError):
                path.unlink()
        return False
    return True


def _fetch(paths: list[Path], shards: Any) -> None:
    """Shards are named for their content, so a node fetches each once for all its workers and runs."""
    claim(paths)
    if absent := [path for path in paths if not is_sound(path)]:
        make_room(shards.size([path.relative_to(cache_folder()) for path in absent]))
    for path in absent:
        try:
            path.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(path.parent.with_suffix(".lock")):
                if not is_sound(path):
                    with atomically(path) as scratch:
                        scratch.write_bytes(shards.read(path.relative_to(cache_folder())))
        except OSError as error:
            raise RunError(
                f"node {_node()} cannot cache {path}: {error.strerror}; set FAIRRAY_CACHE there"
            ) from None


def _node() -> str:
    import ray

    return ray.util.get_node_ip_address()
