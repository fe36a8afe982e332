"""The cache of what is computed for each image or text: its survey, pixels, hidden states or features.

All that a value depends on, other than the image or text itself, names a folder. The folder holds shards:
small Arrow files whose rows have keys. A job uses any shard that holds its rows and adds shards for the rest,
so new images cost only their own work and disk, and a kill or a damaged file costs one shard.
"""

import hashlib
import itertools
import json
import math
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from fairray.errors import RunError
from fairray.storage.cache import entry_path, make_room, writing
from fairray.storage.cache_use import claim
from fairray.storage.checksums import BLANK_SEAL, matches_seal, seal
from fairray.storage.files import PARTIAL, atomically
from fairray.storage.watching import alongside

KEYS, VALUES = "keys", "values"
SHARD_ROWS = 128
POLL_SECONDS, LOOKS_BETWEEN_DROPS = 1, 30
Columns = dict[str, np.ndarray]
# Given a name and a total, it yields a function that counts finished units, as `Listener.stage` does.
Stage = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


def no_progress(name: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
    return nullcontext(lambda units: None)


@dataclass(frozen=True)
class CachedRows:
    """Row `i` is entry `places[i]` of the shard `paths[shards[i]]`, or is absent if its shard is -1."""

    paths: tuple[Path, ...]
    shards: np.ndarray
    places: np.ndarray

    def __len__(self) -> int:
        return len(self.shards)

    def read(self, rows: np.ndarray, column: str = VALUES) -> np.ndarray:
        """A copy. One shard is mapped at a time, since all that an open map has touched stays in memory."""
        shards, places, first = self.shards[rows], self.places[rows], _mapped(self.paths[0], column)
        found = np.empty((len(rows), *first.shape[1:]), first.dtype)
        order = shards.argsort()
        distinct, starts = np.unique(shards[order], return_index=True)
        for shard, own in zip(distinct, np.split(order, starts)[1:], strict=True):
            found[own] = _mapped(self.paths[shard], column)[places[own]]
        return found

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, shards=self.shards[rows], places=self.places[rows])

    def relocated(self, cache: Path) -> Self:
        """The same rows, with the shards under another machine's cache."""
        return replace(self, paths=tuple(cache.joinpath(*path.parts[-3:]) for path in self.paths))


@dataclass(frozen=True)
class RowCache:
    """One folder of shards. Keys are 64-bit digests."""

    folder: Path

    @classmethod
    def named(cls, kind: str, ingredients: Iterable[bytes]) -> "RowCache":
        return cls(entry_path(kind, ingredients))

    def find(self, keys: np.ndarray) -> CachedRows:
        """A damaged shard is removed, so that its rows count as absent."""
        wanted, positions = np.unique(keys, return_inverse=True)
        index, paths = pd.Index(wanted), list[Path]()
        shards, places = np.full(len(wanted), -1), np.zeros(len(wanted), int)
        for path in sorted(self.folder.glob("[!.]*.arrow")):
            with suppress(RunError):
                rows = index.get_indexer(_mapped(path, KEYS))
                useful = np.flatnonzero((rows >= 0) & (shards[rows] < 0))
                # Other data's shards are not read whole.
                if not len(useful):
                    continue
                claim([path])
                if is_sound(path):
                    shards[rows[useful]], places[rows[useful]] = len(paths), useful
                    paths.append(path)
                    continue
            path.unlink(missing_ok=True)
        return CachedRows(tuple(paths), shards[positions], places[positions])

    def path_of(self, keys: np.ndarray) -> Path:
        return self.folder / f"{hashlib.sha256(keys.tobytes()).hexdigest()[:32]}.arrow"

    def has_shard(self, keys: np.ndarray) -> bool:
        return is_sound(self.path_of(keys))

    def add(self, keys: np.ndarray, columns: Columns) -> None:
        with writing(self.folder):
            for abandoned in self.folder.glob(f"{PARTIAL}*"):
                abandoned.unlink()
            with atomically(self.path_of(keys)) as scratch:
                _write(scratch, {KEYS: keys, **columns})


@dataclass(frozen=True)
class Filling:
    """Rows to compute, one for each key. `items` say what each is, such as an image's name in `source`.

    A worker calls `start(source, device)` once. The result turns items and their keys into columns.
    """

    cache: RowCache
    keys: np.ndarray
    items: np.ndarray
    source: Any
    start: Callable[[Any, str], Callable[[np.ndarray, np.ndarray], Columns]]
    shard_rows: int = SHARD_ROWS

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, keys=self.keys[rows], items=self.items[rows])

    def shards(self) -> list[np.ndarray]:
        return in_chunks(np.arange(len(self.keys)), self.shard_rows)

    def shared_among(self, workers: int) -> list[Self]:
        """The same shards, in at most so many parts."""
        size = self.shard_rows * math.ceil(len(self.shards()) / workers)
        return [self.take(rows) for rows in in_chunks(np.arange(len(self.keys)), size)]


def fill(filling: Filling, device: str = "cpu") -> None:
    """A worker's part. One that takes over from a lost worker passes over the shards that it finished."""
    compute = filling.start(filling.source, device)
    for shard in map(filling.take, filling.shards()):
        if not filling.cache.has_shard(shard.keys):
            filling.cache.add(shard.keys, compute(shard.items, shard.keys))


def filled(
    filling: Filling, title: str, stage: Stage, run: Callable[[Filling], CachedRows | None] = fill
) -> CachedRows:
    """A row for each key, once `run` has computed those that the cache lacks.

    A `run` that only times the work returns the few rows that it made, which stand in for all.
    """
    found = filling.cache.find(filling.keys)
    if (found.shards >= 0).all():
        return found
    absent = np.flatnonzero(found.shards < 0)
    lacking = filling.take(absent[np.unique(filling.keys[absent], return_index=True)[1]])
    pending = {filling.cache.path_of(lacking.keys[rows]): len(rows) for rows in lacking.shards()}
    claim(pending)
    make_room()

    def count(over: threading.Event) -> None:
        for look in itertools.count(1):
            last_look = over.wait(POLL_SECONDS)
            advance(sum(pending.pop(path) for path in pending.keys() & set(filling.cache.folder.glob("*"))))
            if last_look or not look % LOOKS_BETWEEN_DROPS:
                make_room()
            if last_look:
                return

    with stage(title, len(lacking.keys)) as advance, alongside(count):
        if few := run(lacking):
            return few.take(np.arange(len(filling.keys)) % len(few))
    found = filling.cache.find(filling.keys)
    if (found.shards < 0).any():
        raise RunError(f"{filling.cache.folder} was cleared while it was filled; the same command fills it")
    return found


def in_chunks(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(rows, range(size, len(rows), size))


def is_sound(path: Path) -> bool:
    try:
        return bool(matches_seal(path))
    except OSError:
        return False


def _write(path: Path, columns: Columns) -> None:
    fields, arrays = [], []
    for name, values in columns.items():
        flat = pa.array(values.reshape(-1))
        arrays.append(pa.FixedSizeListArray.from_arrays(flat, values.size // len(values)))
        fields.append(pa.field(name, arrays[-1].type, metadata={"shape": json.dumps(values.shape[1:])}))
    schema = pa.schema(fields, {"checksum": BLANK_SEAL})
    with path.open("wb") as file, pa.ipc.new_file(file, schema) as writer:
        writer.write_batch(pa.record_batch(arrays, schema=schema))
    seal(path)


def _mapped(path: Path, column: str) -> np.ndarray:
    """The map lasts as long as the array."""
    try:
        with pa.memory_map(str(path)) as source:
            batch = pa.ipc.open_file(source).get_batch(0)
            shape = json.loads(batch.schema.field(column).metadata[b"shape"])
            return batch[column].values.to_numpy(zero_copy_only=False).reshape(-1, *shape)
    except (OSError, pa.ArrowException, LookupError, TypeError, ValueError):
        raise RunError(f"{path} has gone from the cache; the same command rebuilds it and resumes") from None
