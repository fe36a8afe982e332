"""Rows of totals or means under a table, which would pass for cases.

No word decides alone, since `Total` is also a kind of surgery and `Sum` a surname.
"""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from fairray.data.tables.spelling import NUMBER, fold
from fairray.errors import UserError

MOST_ROWS = 8
# With fewer terms, an ordinary value may happen to be their sum.
FEWEST_TERMS, MANY_TERMS = 5, 10
_CAPTION = re.compile(
    r"\W*((grand|sub|overall|column) ?-?)?"
    r"(total[set]?|totaal|totaux|sums?|summ?[ae]|soma|somm[ae]|som|summary|overall|all|(ins)?gesamt\w*"
    r"|ergebnis|razem|toplam|итого|всего|合计|总计|合計|總計|합계|σ|means?|averages?|avg|mittelwert"  # noqa: RUF001
    r"|durchschnitt|moyenne|m[eé]dia|promedio|gemiddelde|平均|median|count|anzahl|sd|std|stdev|(min|max)(imum)?)"
    r"( (g[eé]n[eé]rale?|geral|total|all|patients|cases|rows|images|score|of \w+))?"
    r"\W*((n ?= ?|(?<=[:(]) ?)\d+( \w+)?\W*)?"
)
_FILLER = re.compile(r"[-.?/*_ ]*|n/?a|nan|null|none|#\D.*|n ?= ?\d+|\d+ (patients|cases|rows|images)")


def count_totals(path: Path, cells: pd.DataFrame) -> int:
    """How many of the last rows are totals. One that also has a case's cells is refused."""
    # A mean and a deviation may follow the total.
    last_rows = cells.iloc[: -MOST_ROWS - 1 : -1].to_numpy()
    captioned = np.cumprod([any(_CAPTION.fullmatch(fold(cell[:80])) for cell in row) for row in last_rows])
    for count in range(min(max(captioned.sum(), 1), len(cells) - 2), 0, -1):
        above = [column for _, column in cells.iloc[:-count].items()]
        rows = [list(map(_kind, above, row)) for row in last_rows[:count]]
        if not any("text" in kinds for kinds in rows) and any(map(_is_total, rows)):
            return count
        if count == 1 and "long sum" in rows[0]:
            raise UserError(f"{path}: row {cells.index[-1]} looks like a total of the rows above; remove it")
    return 0


def _is_total(kinds: list[str]) -> bool:
    sums = kinds.count("sum") + kinds.count("long sum")
    if "caption" in kinds:
        return sums > 0 or "number" not in kinds or {"mean", "blank"} <= set(kinds)
    return "number" not in kinds and (
        sums > 1 or ("blank" in kinds and (sums > 0 or kinds.count("mean") > 1))
    )


def _kind(above: pd.Series, cell: str) -> str:
    """What a cell is to the column above it. A case has a `text`, or a `number` within the column's range."""
    if _FILLER.fullmatch(fold(cell)):
        return "blank"
    if not re.fullmatch(NUMBER, cell.replace(",", ".")):
        return "caption" if _CAPTION.fullmatch(fold(cell[:80])) and not (above == cell).any() else "text"
    of_row, distinct = above.factorize()
    distinct, cell = distinct.str.replace(",", "."), cell.replace(",", ".")
    terms = distinct.where(distinct.str.fullmatch(NUMBER)).astype("float64[pyarrow]").to_numpy(float)[of_row]
    if not len(terms := terms[np.isfinite(terms)]):
        return "other"
    value, rounding = float(cell), 0.5 * 10.0 ** -len(cell.partition(".")[2]) + 1e-9
    if terms.min() <= value <= terms.max():
        return "mean" if value % 1 and abs(value - terms.mean()) <= rounding else "number"
    are_whole, count = not (terms % 1).any(), np.count_nonzero(terms)
    if count < FEWEST_TERMS or abs(value - terms.sum()) > (0 if are_whole else max(rounding, value / 1000)):
        return "other"
    return "long sum" if value % 1 and count >= MANY_TERMS and value > max(1, 2 * terms.max()) else "sum"
