"""What a frozen tower gives for each image or text, kept one by one: none is encoded twice."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np

from fairray.data.arrays import VALUES, Part, cached_arrays
from fairray.data.cache import entry_path, writing
from fairray.errors import RunError

ROWS_A_PART = 256
# Given the places of some keys, it yields their features in order, a few at a time.
Encode = Callable[[np.ndarray], Iterable[np.ndarray]]


def cached_features(tower: Iterable[bytes], keys: Sequence[bytes], encode: Encode) -> Path:
    """A file with a row for each key. `tower` is all else that the features depend on.

    Whatever `encode` has yielded outlasts a kill, and serves any data set that has the same keys.
    """
    store = entry_path("features", tower, ".sqlite")
    return cached_arrays(
        "features", [store.name.encode(), b"".join(keys)], lambda: _parts(store, keys, encode)
    )


def _parts(store: Path, keys: Sequence[bytes], encode: Encode) -> Iterator[Part]:
    known = _known_keys(store)
    absent = np.flatnonzero([key not in known for key in keys])
    places = iter(absent.tolist())
    for features in encode(absent) if len(absent) else ():
        with _opened(store) as database:
            rows = [(keys[next(places)], vector.astype(np.float32).tobytes()) for vector in features]
            database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", rows)
    for start in range(0, len(keys), ROWS_A_PART):
        with _opened(store) as database:
            query = "SELECT vector FROM features WHERE key = ?"
            found = [database.execute(query, [key]).fetchone() for key in keys[start : start + ROWS_A_PART]]
        if None in found:
            raise RunError(f"{store} was cleared while it was being filled; the same command fills it again")
        yield {VALUES: np.stack([np.frombuffer(vector, np.float32) for (vector,) in found])}


def _known_keys(store: Path) -> set[bytes]:
    """A damaged store is begun again."""
    with suppress(sqlite3.DatabaseError), _opened(store) as database:
        if database.execute("PRAGMA quick_check").fetchone() == ("ok",):
            return {key for (key,) in database.execute("SELECT key FROM features")}
    store.unlink(missing_ok=True)
    return set()


@contextmanager
def _opened(store: Path) -> Iterator[sqlite3.Connection]:
    """For one transaction, so that jobs on other data can fill the same store meanwhile."""
    with writing(store):
        try:
            with closing(sqlite3.connect(store)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, vector BLOB)")
                yield database
        except sqlite3.OperationalError as error:
            # A full or read-only disk, which `writing` explains.
            raise OSError(0, str(error)) from None
