"""Gathers what is wrong with some data, so that one attempt names all of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from fairray.errors import UserError, marked

RANGES_SHOWN = 100


class Problems:
    """Raises each problem at once, unless it comes from `all_problems`."""

    def __init__(self, gathered: list[str] | None = None) -> None:
        self._gathered = gathered

    @property
    def found(self) -> bool:
        return bool(self._gathered)

    def add(self, message: str) -> None:
        if self._gathered is None:
            raise UserError(message)
        self._gathered.append(message)


@contextmanager
def all_problems() -> Iterator[Problems]:
    """Let the body go on past its problems, then raise them as one error."""
    gathered: list[str] = []
    try:
        yield Problems(gathered)
    except UserError as error:
        gathered.append(marked(error))
    messages = list(dict.fromkeys(gathered))
    if len(messages) > 1:
        raise UserError("\n- ".join([f"{len(messages)} problems:", *messages]))
    if messages:
        raise UserError(messages[0])


def row_list(numbers: Sequence[int] | np.ndarray, most: int = RANGES_SHOWN) -> str:
    """Row numbers as `rows 2, 5-9`, cut off after `most` ranges."""
    rows = np.unique(numbers)
    ends = np.append(np.flatnonzero(np.diff(rows) != 1), len(rows) - 1)[:most]
    starts = np.append(0, ends[:-1] + 1)
    ranges = [f"{rows[a]}" if a == b else f"{rows[a]}-{rows[b]}" for a, b in zip(starts, ends, strict=True)]
    rest = len(rows) - 1 - ends[-1]
    return f"row{'s' * (len(rows) > 1)} {', '.join(ranges)}" + (f" and {rest:,} more" if rest else "")
