"""Renders tables in the terminal, where users' text stays text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box, table
from rich.console import Console, Group

from fairray.errors import shown
from fairray.report.tables.table import Block, Cell, Table, printed
from fairray.results import TrialRow
from fairray.storage.private_log import public_stderr

WIDTH_IN_A_LOG = 200
# A column of words may be wrapped to this width.
NARROWEST_TEXT = 14


def console(*, stderr: bool = False) -> Console:
    file = public_stderr() if stderr else None
    opened = Console(file=file, stderr=stderr, markup=False, emoji=False, highlight=False)
    if not opened.is_terminal:
        opened.width = WIDTH_IN_A_LOG
    return opened


def printable(text: Any) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", shown(str(text)))


def print_lines(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def print_tables(*tables: Table) -> None:
    """A note that several tables share is printed once, after the last."""
    for each in tables:
        print_lines("", each.title)
        console().print(Group(*rendered(each, console().width)))
    print_lines("", " ".join(dict.fromkeys(note for each in tables for note in each.notes)))


def print_rows(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    console().print(_grid(next(Table("", columns, list(rows)).blocks(len(columns))), stacked=False))


def rendered(source: Table, width: int) -> Iterator[table.Table]:
    """Where it is too wide, intervals go under their figures, and then columns are continued below."""
    for most in range(len(source.columns), 0, -1):
        blocks = list(source.blocks(most))
        if all(_width(block, stacked=True) <= width for block in blocks):
            break
    return (_grid(block, stacked=_width(block, stacked=False) > width) for block in blocks)


def _text(cell: Cell, stacked: bool) -> str:
    text, detail = printed(cell)
    return printable(text) + (f"\n{detail}" if stacked else f" ({detail})") * bool(detail)


def _width(block: Block, stacked: bool) -> int:
    width = 0
    for title, cells, numeric in zip(block.columns, block.cells, block.numeric, strict=True):
        longest = max(len(line) for cell in cells for line in _text(cell, stacked).split("\n"))
        width += 2 + max(longest if numeric else min(longest, NARROWEST_TEXT), *map(len, title.split(" ")))
    return width


def _grid(block: Block, stacked: bool) -> table.Table:
    grid = table.Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for title, numeric in zip(block.columns, block.numeric, strict=True):
        words = printable(title).replace(" ", "\n") if stacked and numeric else printable(title)
        grid.add_column(
            words, justify="right" if numeric else "left", overflow="fold", no_wrap=numeric and stacked
        )
    indent = ""
    for line in block.lines:
        if isinstance(line, str):
            indent = "  "
            grid.add_row(printable(line), style="bold")
        else:
            first, *others = (_text(cell, stacked) for cell in line)
            grid.add_row(indent + first, *others)
    return grid


def trial_table(trials: list[TrialRow]) -> Group:
    from fairray.report.tables.results import trials_table

    return Group(*rendered(trials_table(trials), console(stderr=True).width) if trials else ())


def trial_cells(trial: TrialRow) -> dict[str, str]:
    from fairray.report.tables.results import trials_table

    row = trials_table([trial])
    return {title: printed(cell)[0] for title, cell in zip(row.columns, row.rows[0], strict=True)}
