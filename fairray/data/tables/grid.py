"""A file's columns before any is chosen, and the limits on a table's size."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from fairray.errors import UserError

MAX_CELL_BYTES = 2**20
MAX_COLUMNS = 16_384
LONG_CELL = f"a cell is over the limit of {MAX_CELL_BYTES // 2**20} MB"
# So that a large table is never held as Python objects.
ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Grid:
    """Titles may be blank or repeated. `numbers` are the rows' numbers, as a spreadsheet shows them."""

    columns: pa.Table
    numbers: np.ndarray
    semicolons: bool = False
    warnings: Sequence[str] = ()


def from_rows(header: Sequence[str], rows: Iterable[tuple[int, Sequence[str]]]) -> Grid:
    """Each row is its number, and a cell for each title."""
    numbers, cells, batches, width = list[int](), list[str](), [], len(header)

    def pack() -> None:
        columns = [pa.array(cells[place::width], pa.large_string()) for place in range(width)]
        batches.append(pa.record_batch(columns, header))
        cells.clear()

    for number, row in rows:
        numbers.append(number)
        cells.extend(row)
        if not len(numbers) % ROWS_AT_ONCE:
            pack()
    pack()
    return Grid(pa.Table.from_batches(batches), np.array(numbers))


def check_width(path: Path, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise UserError(f"{path}: over the limit of {MAX_COLUMNS:,} columns; keep those that you need")
