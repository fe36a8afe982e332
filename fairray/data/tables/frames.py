"""A pandas table in place of a file. Its cells become text, so that the same rules read them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from fairray.data.tables.grid import Grid


@dataclass(frozen=True)
class Frame:
    """Messages call it by its `name`, and number its rows as `iloc` does."""

    name: str
    rows: pd.DataFrame

    def __str__(self) -> str:
        return self.name

    def grid(self) -> Grid:
        """A named index counts as a column."""
        rows = self.rows
        levels = [name for name in rows.index.names if name is not None and name not in rows.columns]
        columns = [*(column for _, column in rows.items()), *map(rows.index.get_level_values, levels)]
        titles = [str(column.name) for column in columns]
        return Grid(pa.table(list(map(_array, map(pd.Series, columns))), titles), np.arange(len(rows)))


Source = Path | Frame
AnyTable: TypeAlias = str | Path | pd.DataFrame


def source_of(table: AnyTable, name: str = "the DataFrame") -> Source:
    return Frame(name, table) if isinstance(table, pd.DataFrame) else Path(table)


def _array(column: pd.Series) -> pa.Array:
    is_float = pd.api.types.is_float_dtype(column)
    return pa.array(column if is_float else column.astype("string"), from_pandas=True)
