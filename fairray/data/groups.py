"""Which group each row is in."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from fairray.config import INTERSECTION
from fairray.config.data import MAX_GROUPS
from fairray.errors import UserError

MISSING_NAME = "(missing)"
# The group that missing values form if a job says so. Not MISSING_NAME, which reads back as no group.
NOT_STATED = "(not stated)"


@dataclass(frozen=True, eq=False)
class Groups:
    """A code for each row, which indexes `names`; -1 where the value is missing."""

    codes: np.ndarray
    names: list[str]

    def __post_init__(self) -> None:
        codes, names = np.asarray(self.codes), [str(name) for name in self.names]
        if len(set(names)) < len(names):
            raise UserError(f"each group or class needs a name of its own; found {names}")
        if not np.isin(codes, np.arange(-1, len(names))).all():
            raise UserError(f"codes must be whole numbers from -1 (missing) to {len(names) - 1}")
        object.__setattr__(self, "codes", codes.astype(np.int64))
        object.__setattr__(self, "names", names)

    def take(self, rows: np.ndarray) -> "Groups":
        return Groups(self.codes[rows], self.names)

    def with_missing_as_group(self) -> "Groups":
        if (self.codes >= 0).all():
            return self
        names = list(dict.fromkeys([*self.names, NOT_STATED]))
        return Groups(np.where(self.codes < 0, names.index(NOT_STATED), self.codes), names)

    def without_small(self, subjects: np.ndarray, smallest: int) -> "Groups":
        """The rows of a group with fewer subjects have none."""
        members = {*zip(self.codes.tolist(), subjects.tolist(), strict=True)}
        large = np.bincount([code + 1 for code, _ in members], minlength=len(self.names) + 1)[1:] >= smallest
        return Groups(
            np.append(np.where(large, large.cumsum() - 1, -1), -1)[self.codes], [*compress(self.names, large)]
        )

    def values(self) -> list[str | None]:
        return np.array([*self.names, None], dtype=object)[self.codes].tolist()

    def counts(self) -> dict[str, int]:
        """Rows by name; they add up to all rows."""
        missing, *counts = np.bincount(self.codes + 1, minlength=len(self.names) + 1).tolist()
        return dict(zip(self.names, counts, strict=True)) | ({MISSING_NAME: missing} if missing else {})


def intersect(parts: Sequence[Groups]) -> Groups:
    """The combinations of groups that occur. A row that lacks any part is in none."""
    stacked = np.stack([part.codes for part in parts], axis=1)
    known = (stacked >= 0).all(axis=1)
    inverse = np.zeros(known.sum(), dtype=np.int64)
    for part in parts:
        _, first, inverse = np.unique(
            inverse * len(part.names) + part.codes[known], return_index=True, return_inverse=True
        )
    combinations = stacked[known][first]
    if len(combinations) > MAX_GROUPS:
        raise UserError(
            f"an intersection has {len(combinations):,} groups, over the limit of {MAX_GROUPS}; "
            "combine fewer attributes, or merge values with a map"
        )
    codes = np.full(len(stacked), -1)
    codes[known] = inverse
    names = [
        INTERSECTION.join(part.names[code] for part, code in zip(parts, combination, strict=True))
        for combination in combinations
    ]
    return Groups(codes, names)
