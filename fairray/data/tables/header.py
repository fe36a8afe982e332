"""Finds the header, and in it the columns that a job names."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fairray.data.problems import all_problems
from fairray.data.tables.spelling import fold
from fairray.errors import quoted

SEARCHED_ROWS = 50
# open_clip's names for the two columns that a job need not name.
OPEN_CLIP_NAMES = {"image": "filepath", "text": "title"}
# What ChestX-ray14 calls a column since its table of 2020.
LATER_NAMES = {"Patient Gender": "Patient Sex"}


@dataclass(frozen=True)
class Wanted:
    """The columns to read; if none is named, all of them."""

    required: Sequence[str] = ()
    optional: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.required, *self.optional]))

    def count_in(self, header: Sequence[str]) -> int:
        """How many of the required columns `header` has; if none is required, of the optional ones."""
        return sum(bool(matches(name, header)) for name in set(self.required or self.optional))

    def locate(self, path: Path, header: Sequence[str]) -> dict[str, int]:
        """The position of each wanted column, under the name by which it was asked for."""
        if not self.names:
            titles = [title.strip() for title in header]
            return {title: place for place, title in enumerate(titles) if title and titles.count(title) == 1}
        found = {name: matches(name, header) for name in self.names}
        # In a table that lacks its header, these are a row's cells.
        titles, strange = [title.strip()[:60] for title in header if title.strip()], []
        with all_problems() as problems:
            for name, places in found.items():
                if len(places) > 1:
                    problems.add(f"{path}: {len(places)} columns are called {name!r}; rename all but one")
                elif places or name not in self.required:
                    continue
                elif close := difflib.get_close_matches(name, titles, n=1):
                    problems.add(f"{path}: no column {name!r}; did you mean {quoted(repr(close[0]))}?")
                else:
                    strange.append(repr(name))
            if strange:
                hint = f"its columns are {quoted(titles[:40])}" if titles else "the table is empty"
                problems.add(f"{path}: no column {' or '.join(strange)}; {hint}")
        return {name: places[0] for name, places in found.items() if places}


def matches(name: str, header: Sequence[str]) -> list[int]:
    """The positions that fit `name` best: as it is, else in any case, else whatever parts its words."""
    for key in (str.strip, fold, _squeezed):
        wanted = key(name)
        if found := [position for position, title in enumerate(header) if wanted and key(title) == wanted]:
            return found
    if name in OPEN_CLIP_NAMES and set(OPEN_CLIP_NAMES.values()) <= set(map(fold, header)):
        return matches(OPEN_CLIP_NAMES[name], header)
    return matches(LATER_NAMES[name], header) if name in LATER_NAMES else []


def header_position(rows: Sequence[Sequence[str]], wanted: Wanted) -> int:
    """Which of the first rows is the header, as a title may stand above it.

    It is the first that names most of the wanted columns; if none names any, the first that is nearly full.
    """
    named = [wanted.count_in(row) for row in rows]
    if any(named):
        return named.index(max(named))
    # pandas and R leave the first title blank.
    filled = [sum(bool(cell.strip()) for cell in row[1:]) for row in rows]
    return next((position for position, count in enumerate(filled) if count > 0.7 * max(filled)), 0)


def _squeezed(title: str) -> str:
    return re.sub(r"[ _-]", "", fold(title))
