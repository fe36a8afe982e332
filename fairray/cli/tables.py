"""Renders tables in the terminal, where users' text stays text."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich import box, table
from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.text import Text

from fairray.errors import shown
from fairray.report.tables.table import Block, Cell, Table, printed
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


def print_facts(facts: Mapping[str, Any]) -> None:
    """A line for each that is not None, with the values aligned."""
    print_lines(*(f"{name + ':':13}{value}" for name, value in facts.items() if value is not None))


def print_tables(*tables: Table) -> None:
    """A note that several tables share is printed once, after the last."""
    for each in tables:
        print_lines("", each.title)
        console().print(Group(*rendered(each, console().width)))
    print_lines("", " ".join(dict.fromkeys(note for each in tables for note in each.notes)))


def print_rows(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """A listing, which unlike a result's table is never continued below."""
    grid = table.Table(*map(printable, columns), box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        grid.add_row(*(_text(cell, stacked=False) for cell in row))
    for column in grid.columns:
        column.overflow = "fold"
    console().print(grid)


def rendered(source: Table, room: int) -> Iterator[RenderableType]:
    """Columns that do not fit are continued below."""
    for most in range(len(source.columns), 0, -1):
        blocks = list(source.blocks(most))
        if all(_fits(_widths(block, room, stacked=True), room) for block in blocks):
            break
    for place, block in enumerate(blocks):
        yield from [""] * bool(place)
        yield from _sections(block, room)


def _sections(block: Block, room: int) -> Iterator[RenderableType]:
    """A heading takes a whole line. Where room is short, intervals go under their figures."""
    stacked = not _fits(_widths(block, room, stacked=False), room)
    widths = _widths(block, room, stacked)

    def grid(header: bool) -> table.Table:
        made = table.Table(
            box=box.SIMPLE_HEAD, show_header=header, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False
        )
        for title, width, numeric in zip(block.columns, widths, block.numeric, strict=True):
            made.add_column(
                printable(title), width=width, justify="right" if numeric else "left", overflow="fold"
            )
        return made

    section = grid(header=True)
    for line in block.lines:
        if isinstance(line, str):
            yield from (section, Text(printable(line), style="bold"))
            section = grid(header=False)
        else:
            section.add_row(*(_text(cell, stacked) for cell in line))
    yield section


def _widths(block: Block, room: int, stacked: bool) -> list[int]:
    """Figures never wrap. Titles do where room is short, and then the widest columns of words."""
    widths = [
        max(
            map(
                cell_len,
                [*title.split(" "), *(line for cell in cells for line in _text(cell, stacked).split("\n"))],
            )
        )
        for title, cells in zip(block.columns, block.cells, strict=True)
    ]
    words = [place for place, numeric in enumerate(block.numeric) if not numeric]
    while not _fits(widths, room) and widths[widest := max(words, key=widths.__getitem__)] > NARROWEST_TEXT:
        widths[widest] -= 1
    roomy = [max(width, cell_len(title)) for width, title in zip(widths, block.columns, strict=True)]
    return roomy if _fits(roomy, room) else widths


def _fits(widths: list[int], room: int) -> bool:
    return sum(widths) + 2 * (len(widths) - 1) <= room


def _text(cell: Cell, stacked: bool) -> str:
    text, detail = printed(cell)
    return printable(text) + (f"\n{detail}" if stacked else f" ({detail})") * bool(detail)
