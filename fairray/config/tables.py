"""The keys of `data` that assemble its rows: joined tables, made columns and filters."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fairray.config.fields import FromNames, Section, Text, Texts

MAX_JOINS = 16


class Join(Section):
    """A table that adds columns, and never rows. `keys` maps a column so far to this table's."""

    table: Text
    """Any table that could be a manifest."""
    sheet: Text | None = None
    """A workbook's sheet."""
    keys: Annotated[dict[Text, Text], Field(min_length=1), FromNames]
    """Columns of both tables, or a mapping from ours to its. A blank matches nothing."""
    repeated: Literal["stop", "missing", "first", "last", "commonest"] = "stop"
    """What to do if a key's rows disagree in a column that the job uses. Under `commonest`, a tie is
    missing."""
    unmatched: Literal["missing", "skip", "stop"] = "missing"
    """What to do about a row with no partner. A label that it lacks is missing, never unmentioned."""


class MadeColumn(Section):
    """What a regular expression finds in another column: its first group, if it has one."""

    of: Text
    """The other column."""
    pattern: Annotated[str, Field(min_length=1, max_length=1000)]
    """The regular expression, in RE2's syntax."""

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"not a regular expression ({error}); write it like 'patient[0-9]+'") from None
        return pattern


class Filter(Section):
    """The rows to keep, by one column. A row with no value fails every filter but `exclude`."""

    keep: Texts | None = None
    """The values to keep. A plain list means the same."""
    exclude: Texts | None = None
    """The values to leave out."""
    at_least: float | None = None
    """The lowest number to keep."""
    below: float | None = None
    """Numbers from this one up are left out."""

    @model_validator(mode="before")
    @classmethod
    def _from_values(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Filter) else {"keep": value}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if all(value is None for value in vars(self).values()):
            raise ValueError("give the values to keep, or exclude, at_least or below")
        return self
