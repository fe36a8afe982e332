"""The job's `evaluation`, `comparison` and `search` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fairray.config.fields import (
    Count,
    GapName,
    Positive,
    Section,
    Seed,
    Text,
    tidy_attribute,
)


class Evaluation(Section):
    select: Literal["auc", "es_auc", "worst_auc", "recall", "last"] | None = None
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    test: bool = True
    probe: bool = False
    resamples: Annotated[int, Field(ge=100, le=100_000)] = 1000


class Comparison(Section):
    attribute: Annotated[Text, BeforeValidator(lambda name: tidy_attribute(name))] | None = None
    gap: GapName | None = None
    margin: Annotated[float, Field(gt=0, lt=1)] = 0.02
    seeds: Count = 5


class Range(Section):
    """The values that a search tries for one key."""

    choice: Annotated[list[Any], Field(min_length=1)] | None = None
    uniform: tuple[float, float] | None = None
    log_uniform: tuple[float, float] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_choices(cls, value: Any) -> Any:
        return {"choice": value} if isinstance(value, list) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if [self.choice, self.uniform, self.log_uniform].count(None) != 2:
            raise ValueError("give one of choice, uniform and log_uniform")
        if (bounds := self.uniform or self.log_uniform) and bounds[0] >= bounds[1]:
            raise ValueError("write the lower end first, as in [0.1, 10]")
        if self.log_uniform and self.log_uniform[0] <= 0:
            raise ValueError("a log range starts above 0; lambda 0 is always tried, as the control")
        return self


class Search(Section):
    space: dict[Text, Range] = Field(default_factory=dict)
    algorithm: Literal["optuna", "random", "grid"] = "optuna"
    trials: Annotated[int, Field(ge=2, le=10_000)] | None = None
    minutes: Positive | None = None
    concurrency: Count | None = None
    early_stopping: bool = True
    metric: (
        Literal[
            GapName,
            "auc",
            "balanced_accuracy",
            "worst_auc",
            "es_auc",
            "es_accuracy",
            "recall",
            "worst_recall",
        ]
        | None
    ) = None
    seed: Seed = 0
