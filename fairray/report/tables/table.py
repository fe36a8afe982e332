"""A table as plain data, and the text of its cells."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil, isclose

from fairray.evaluation.wording import amount, points, span
from fairray.report.spreadsheet import to_csv
from fairray.results import Estimate

# On paper: the columns beside the first, and the characters in one. More is continued below, or wraps.
MOST_COLUMNS, WIDEST = 8, 34
NO_BREAK = "\u00a0"
FLAT = (
    "Where the resamples agree, as at 0 or 100, they cannot show the uncertainty, and no interval is given."
)


class Change(Estimate):
    """An estimate that is printed with its sign."""


@dataclass(frozen=True)
class Share:
    """A count that is printed with its percentage of a total."""

    value: int
    total: int


@dataclass(frozen=True)
class Difference:
    """A count that is printed with its sign."""

    value: int


@dataclass(frozen=True)
class Setting:
    """A number that is neither a count nor in points, such as a threshold."""

    value: float


# A bare number is a count, or a mean of counts.
Cell = str | float | Estimate | Share | Difference | Setting | None
Row = Mapping[str, Cell]


@dataclass(frozen=True)
class Block:
    """Some of a table's columns. A line that is one string is a heading over the lines that follow."""

    columns: list[str]
    lines: list[str | list[Cell]]
    numeric: list[bool]

    @property
    def cells(self) -> Iterator[Sequence[Cell]]:
        """A column at a time."""
        return zip(*(line for line in self.lines if not isinstance(line, str)), strict=True)

    @property
    def widths(self) -> list[float]:
        """Each column's share of a page's width."""
        needs = []
        for title, cells in zip(self.columns, self.cells, strict=True):
            longest_word = max(map(len, title.split()), default=0)
            needs.append(4 + max(1.2 * longest_word, min(WIDEST, max(map(len, map(typeset, cells))))))
        return [need / sum(needs) for need in needs]


@dataclass(frozen=True)
class Table:
    """Except in CSV, the first so many columns, its `headings`, become headings over their rows."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()
    headings: int = 0

    @classmethod
    def from_rows(cls, title: str, rows: Sequence[Row], headings: int, *notes: str) -> "Table":
        """Leaves out the columns that are empty, and the intervals that have no width."""
        names = list(dict.fromkeys(name for row in rows for name in row))
        columns = [name for name in names if any(row.get(name) not in ("", None) for row in rows)]
        cells = [[row.get(name) for name in columns] for row in rows]
        tidied = [list(map(_without_flat_interval, row)) for row in cells]
        kept = [note for note in (*notes, FLAT * (tidied != cells)) if note]
        return cls(title, columns, tidied, kept, sum(name in columns for name in names[:headings]))

    @property
    def note(self) -> str:
        return " ".join(self.notes)

    def csv(self) -> str:
        """With the JSON's own numbers: fractions, unrounded, and an interval's ends in two more columns."""
        columns: dict[str, list[Cell]] = {}
        for title, cells in zip(self.columns, zip(*self.rows, strict=True), strict=True):
            # A site or a class may be called as another column is.
            while title in columns:
                title += " "
            columns[title] = [getattr(cell, "value", cell) for cell in cells]
            intervals = [cell.interval if isinstance(cell, Estimate) else None for cell in cells]
            for place, end in enumerate(("low", "high")) if any(intervals) else ():
                columns[f"{title} {end}"] = [ends[place] if ends else None for ends in intervals]
        return to_csv([dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)])

    def blocks(self, most_columns: int = MOST_COLUMNS) -> Iterator[Block]:
        """Each begins with the column that names the rows."""
        first, *others = range(self.headings, len(self.columns))
        size = ceil(len(others) / ceil(len(others) / most_columns))
        for start in range(0, len(others), size):
            places, lines, last = [first, *others[start : start + size]], list[str | list[Cell]](), ""
            for row in self.rows:
                heading = " \N{EN DASH} ".join(str(cell) for cell in row[: self.headings] if cell)
                if heading != last:
                    lines.append(last := heading)
                lines.append([row[place] for place in places])
            numeric = [any(not isinstance(row[place], str | None) for row in self.rows) for place in places]
            yield Block([self.columns[place] for place in places], lines, [False, *numeric[1:]])


def printed(cell: Cell) -> tuple[str, str]:
    """A cell's text, and any interval or percentage that goes beside or under it."""
    match cell:
        case None | str():
            return cell or "", ""
        case Estimate(value=None):
            return "not estimable", ""
        case Estimate(value=value, interval=interval):
            signed = isinstance(cell, Change)
            return points(value, signed), span(interval, signed) if interval else ""
        case Share(count, total):
            return amount(count), f"{count / total:.1%}" if total else ""
        case Difference(count):
            return f"{count:+,}" if count else "0", ""
        case Setting(value):
            return f"{value:.4g}", ""
    return amount(cell), ""


def typeset(cell: Cell) -> str:
    """For paper: on one line, with a true minus sign and an interval that does not break."""
    text, detail = printed(cell)
    text += f" ({detail.replace(' ', NO_BREAK)})" * bool(detail)
    return text.replace("-", "\N{MINUS SIGN}") if isinstance(cell, Estimate | Difference) else text


def _without_flat_interval(cell: Cell) -> Cell:
    flat = isinstance(cell, Estimate) and cell.interval and isclose(*cell.interval, abs_tol=1e-12)
    return replace(cell, interval=None) if isinstance(cell, Estimate) and flat else cell
