"""The `search` section of a job: what `fairray tune` tries."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fairray.config.data import MAX_FOLDS
from fairray.config.fields import (
    Count,
    GapName,
    Positive,
    Section,
    Seed,
    Text,
)


class Range(Section):
    """The values that a search tries for one key."""

    choice: Annotated[list[Any], Field(min_length=1)] | None = None
    """These values. A plain list means the same."""
    uniform: tuple[float, float] | None = None
    """Any value between these two."""
    log_uniform: tuple[float, float] | None = None
    """The same on a log scale."""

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


class SearchSettings(Section, title="Search"):
    space: dict[Text, Range] = Field(default_factory=dict)
    """The keys to search: any but those that fix the rows, the seed, the judging or the cluster. By default
    they are lambda from 0.1 to 100 and epsilon from 1e-3 to 1, on log scales; for a refit, both from 0.1 to
    10; for raw scores, from 10 to 10,000 and from 1e-5 to 1e-2."""
    algorithm: Literal["optuna", "random", "grid"] = "optuna"
    """`optuna` tries the job's own values if they are in the space, spreads trials over it until there are
    six, and then uses Optuna's TPE."""
    trials: Annotated[int, Field(ge=2, le=10_000)] | None = None
    """The number of trials, with the control; by default 12, or the whole grid."""
    minutes: Positive | None = None
    """No trial starts after this long."""
    concurrency: Count | None = None
    """Trials at once; by default as many as fit. With 1, the same seed proposes the same trials."""
    early_stopping: bool = True
    """ASHA stops the worse half at one and two thirds of the epochs, by the first fold. It never stops the
    control; a refit, whose epochs say nothing of its gap; or a trial whose lambda is still warming up."""
    folds: Annotated[int, Field(ge=1, le=MAX_FOLDS)] | None = None
    """Judge each trial on so many folds of the training and validation rows; by default 3. MLflow files their
    pooled figures under `test`, which is not the job's test split. With `comparison.folds`, the search that
    gives the final model takes all rows. 1 is the validation rows alone, which is all that a search has
    inside `comparison.folds` that keep a test split shut."""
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
    """What ranks the trials; by default `comparison.gap`."""
    seed: Seed = 0
    """The seed of the proposals."""
