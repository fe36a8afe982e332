"""Arrays in the cache: Arrow files that are written a part at a time and read through a memory map."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from fairray.data.cache import cached
from fairray.errors import RunError

BATCH_BYTES = 8 * 2**20
# Touching a row can map megabytes around it, which stay resident until the map is closed.
MAPPED_BATCHES = 8
# The column of a file that has only one.
VALUES = "values"

Part = dict[str, np.ndarray]


def cached_arrays(
    kind: str,
    ingredients: Iterable[bytes],
    parts: Callable[[], Iterable[Part]],
    still_true: Callable[[Path], bool] = lambda path: True,
) -> Path:
    """The file that holds `parts()` end to end. All parts but the last must have equally many rows."""
    return cached(
        kind,
        ingredients,
        lambda path: _write(path, iter(parts())),
        lambda path: _is_whole(path) and still_true(path),
        ".arrow",
    )


def read_rows(path: Path, column: str, rows: np.ndarray) -> np.ndarray:
    """A copy of these rows."""
    with _opened(path) as reader:
        first = _values(reader.get_batch(0), column)
        batches, places = np.divmod(rows, len(first))
        found = np.empty((len(rows), *first.shape[1:]), first.dtype)
    remaining = iter(np.unique(batches).tolist())
    while some := list(islice(remaining, MAPPED_BATCHES)):
        with _opened(path) as reader:
            for batch in some:
                wanted = batches == batch
                found[wanted] = _values(reader.get_batch(batch), column)[places[wanted]]
    return found


def read_batches(path: Path, column: str) -> Iterator[np.ndarray]:
    """The whole column, in copies of a batch each."""
    with _opened(path) as reader:
        count = reader.num_record_batches
    for batch in range(count):
        with _opened(path) as reader:
            yield _values(reader.get_batch(batch), column).copy()


def read_column(path: Path, column: str) -> np.ndarray:
    return np.concatenate(list(read_batches(path, column)))


@contextmanager
def _opened(path: Path) -> Iterator[pa.ipc.RecordBatchFileReader]:
    try:
        with pa.memory_map(str(path)) as source:
            yield pa.ipc.open_file(source)
    except (OSError, pa.ArrowInvalid):
        raise RunError(f"{path} has gone from the cache; the same command rebuilds it and resumes") from None


def _is_whole(path: Path) -> bool:
    try:
        with _opened(path) as reader:
            return reader.num_record_batches > 0
    except RunError:
        return False


def _write(path: Path, parts: Iterator[Part]) -> None:
    first = next(parts)
    parts_a_batch = max(BATCH_BYTES // sum(values.nbytes for values in first.values()), 1)
    batch = _batch([first, *islice(parts, parts_a_batch - 1)])
    with path.open("wb") as file, pa.ipc.new_file(file, batch.schema) as writer:
        writer.write_batch(batch)
        while more := list(islice(parts, parts_a_batch)):
            writer.write_batch(_batch(more))


def _batch(parts: list[Part]) -> pa.RecordBatch:
    fields, arrays = [], []
    for name in parts[0]:
        values = np.concatenate([part[name] for part in parts])
        if values.ndim > 1:
            arrays.append(pa.FixedSizeListArray.from_arrays(values.reshape(-1), values[0].size))
        else:
            arrays.append(pa.array(values))
        fields.append(pa.field(name, arrays[-1].type, metadata={"shape": json.dumps(values.shape[1:])}))
    return pa.record_batch(arrays, schema=pa.schema(fields))


def _values(batch: pa.RecordBatch, column: str) -> np.ndarray:
    shape = json.loads(batch.schema.field(column).metadata[b"shape"])
    array = batch[column].values if shape else batch[column]
    return array.to_numpy(zero_copy_only=False).reshape(-1, *shape)
