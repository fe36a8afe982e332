"""A file's columns before any is chosen, and the limits on a table's size."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from fairray.errors import UserError

MAX_CELL_BYTES = 2**20
MAX_COLUMNS = 16_384
# Real tables shrink some tenfold in a compressed file.
MAX_EXPANSION, ALWAYS_UNPACKED_BYTES = 200, 64 * 2**20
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


def expansion_limit(path: Path) -> int:
    return max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * path.stat().st_size)


def check_expansion(path: Path, unpacked_bytes: int) -> None:
    """Refuse a compressed file before it fills the memory."""
    if unpacked_bytes > expansion_limit(path):
        raise UserError(
            f"{path} would unpack to {unpacked_bytes // 2**20:,} MB or more, over the limit of "
            f"{MAX_EXPANSION} times its size; save the table as plain CSV"
        )
