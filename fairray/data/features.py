"""What a frozen tower gives for each image or text, kept one by one: none is encoded twice."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from fairray.data.arrays import VALUES, Part, cached_arrays
from fairray.data.cache import entry_path, writing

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
    with writing(store):
        try:
            with closing(_opened(store)) as database:
                _fill(database, keys, encode)
                for start in range(0, len(keys), ROWS_A_PART):
                    yield {
                        VALUES: np.stack([_read(database, key) for key in keys[start : start + ROWS_A_PART]])
                    }
        except sqlite3.OperationalError as error:
            raise OSError(0, str(error)) from None


def _opened(store: Path) -> sqlite3.Connection:
    """A damaged store is begun again."""
    if store.exists() and not _is_sound(store):
        store.unlink()
    database = sqlite3.connect(store)
    database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, vector BLOB)")
    return database


def _is_sound(store: Path) -> bool:
    with closing(sqlite3.connect(store)) as database:
        try:
            return database.execute("PRAGMA quick_check").fetchone() == ("ok",)
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError:
            return False


def _fill(database: sqlite3.Connection, keys: Sequence[bytes], encode: Encode) -> None:
    known = {key for (key,) in database.execute("SELECT key FROM features")}
    absent = np.flatnonzero([key not in known for key in keys])
    places = iter(absent.tolist())
    for features in encode(absent) if len(absent) else ():
        with database:
            rows = [(keys[next(places)], vector.astype(np.float32).tobytes()) for vector in features]
            database.executemany("INSERT INTO features VALUES (?, ?)", rows)


def _read(database: sqlite3.Connection, key: bytes) -> np.ndarray:
    (vector,) = database.execute("SELECT vector FROM features WHERE key = ?", [key]).fetchone()
    return np.frombuffer(vector, np.float32)
