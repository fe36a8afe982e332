"""The job's `data` section."""

from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from fairray.config.fields import Section, Seed, Text, Texts

# Columns of predictions.parquet that an attribute would overwrite.
RESERVED_NAMES = ("row", "image", "subject", "split", "label", "similarity", "rank")
RESERVED_PREFIXES = ("score_", "initial_score", "probe_score")


class Column(Section):
    """A manifest column, optionally cut into bins or merged into named groups."""

    column: Text
    bins: Annotated[list[float], Field(min_length=1)] | None = None
    map: dict[Text, Texts] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"column": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.bins and self.map:
            raise ValueError("give bins or map, not both")
        if self.bins and self.bins != sorted(set(self.bins)):
            raise ValueError("bins must increase, as in [50, 60, 70]")
        mapped = [value.casefold() for values in (self.map or {}).values() for value in set(values)]
        if twice := sorted({value for value in mapped if mapped.count(value) > 1}):
            raise ValueError(f"map puts {twice[0]!r} in two groups; keep one")
        return self


class Data(Section):
    manifest: Text
    images: Text | None = None
    image: Text = "image"
    text: Text = "text"
    label: Column | None = None
    subject: Text | None = None
    split: Text | None = None
    split_seed: Seed = 0
    attributes: Annotated[dict[Text, Column], Field(min_length=1)]
    prompts: dict[Text, Texts] = Field(default_factory=dict)
    positive: Text | None = None

    @field_validator("attributes", mode="before")
    @classmethod
    def _from_names(cls, value: Any) -> Any:
        return {str(name): name for name in value} if isinstance(value, list) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.attributes:
            if name in (*RESERVED_NAMES, "score") or name.startswith(RESERVED_PREFIXES) or "&" in name:
                raise ValueError(f"an attribute cannot be called {name!r}; give it another name")
        if self.label and len(self.prompts) < 2:
            raise ValueError("label needs prompts for each class, as in prompts: {no: healthy, yes: ill}")
        if self.prompts and not self.label:
            raise ValueError("prompts need a label column; set label, or remove prompts")
        if len(self.prompts) == 2:
            self.positive = self.positive or list(self.prompts)[-1]
            if self.positive not in self.prompts:
                raise ValueError(f"positive is {self.positive!r}; choose one of {list(self.prompts)}")
        elif self.positive:
            raise ValueError("positive applies to a label with two classes only; remove it")
        return self

    @property
    def classes(self) -> list[str]:
        """The classes in the order of their codes: of two, the positive one is 1."""
        return sorted(self.prompts, key=lambda name: name == self.positive)
