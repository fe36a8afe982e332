"""The `fairness` section of a job: the penalty, and where it is fitted."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fairray.config.fields import (
    NonNegative,
    Positive,
    Section,
    Text,
    tidy_attribute,
)


class Fairness(Section):
    attributes: dict[Text, NonNegative] = Field(default_factory=dict)
    """The attributes to be fair to; by default all. A list, or weights such as `{age: 1, "age & sex": 0.2}`,
    where `&` makes an intersection."""
    method: Literal["training", "refit", "balanced_rows", "group_thresholds"] = "training"
    """Where fairness is fitted: in `training`, as in FairCLIP, or in a `refit` of the last layer. A job that
    has a label and says nothing of training gets the frozen recipe: `refit`, lambda 3 and `max_loss` 0.01.
    Two baselines are refits too: `balanced_rows` weighs each group and label alike, and `group_thresholds`
    fits a threshold for each group of `comparison.attribute`."""
    head: Literal["stacked", "linear"] = "stacked"
    """What a refit fits. `stacked` is a few weights over probes of several layers. `linear` is a logistic
    regression on the embedding alone."""
    lambda_: NonNegative = Field(1.0, alias="lambda")
    """The penalty's strength, where `method` puts it. At 0, with no `training_lambda`, the job is its own
    control."""
    over_groups: Literal["sum", "mean"] = "sum"
    """How an attribute's groups' distances are joined. `sum` is FairCLIP's. With `mean`, one lambda suits
    attributes of few groups and of many."""
    training_lambda: NonNegative = 0.0
    """For a job with a refit: the strength of an independent penalty in training."""
    max_loss: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The AUC and balanced accuracy that a refit may lose, such as 0.01. It then chooses among ten strengths,
    five a decade up to `lambda`. Keep it below `comparison.margin`."""
    warmup_fraction: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of training over which lambda rises from 0, so that a new model learns before it is
    penalised. Use it with `evaluation.select: last`."""
    epsilon: Positive = 0.01
    """Sinkhorn's regularisation, in squared standard deviations if the scores are standardised. For
    standardised `decision` scores it is 1 by default."""
    score: Literal["pair", "decision"] = "pair"
    """What is compared between groups. `pair` is an image's similarity to its own text, as published.
    `decision` is its similarity to a class's prompts less that to the best other class, and is the default
    with a label, unless the gap is `recall_gap`."""
    given_label: bool = False
    """Compare groups within each label, which aims at equal error rates and not equal selection rates. For
    `decision` scores it is true by default, unless the gap is `dpd`."""
    standardize: bool = True
    """Centre and scale the scores by the global batch's, so that lambda and epsilon carry over between
    models, and shrinking all scores gains nothing."""
    distance: Literal["sinkhorn", "wasserstein", "kl", "mmd_gaussian", "mmd_laplacian"] = "sinkhorn"
    """The distance between a group's scores and everyone's. Each needs its own lambda."""
    cost: Literal["squared", "absolute"] = "squared"
    """Sinkhorn's cost: `(x - y)² / 2`, which is GeomLoss's `p=2, blur=sqrt(epsilon)`, or `abs(x - y)`, which
    is its `p=1, blur=epsilon`."""
    debiased: bool = True
    """Subtract each sample's distance from itself."""
    solver: Literal["fast", "host", "pot"] = "fast"
    """`fast` solves on the GPU if there is one, and `host` never does. `pot` is the slow reference."""
    bandwidth: Positive = 0.5
    """The kernel's width in `kl` and the MMDs."""
    scope: Literal["global", "shard"] = "global"
    """`shard` penalises each worker's shard alone. It is a baseline, whose result depends on
    `cluster.workers`."""

    @field_validator("attributes", mode="before")
    @classmethod
    def _from_names(cls, value: Any) -> Any:
        names = [value] if isinstance(value, str) else value
        weights = dict.fromkeys(map(str, names), 1.0) if isinstance(names, list) else names
        return {tidy_attribute(k): v for k, v in weights.items()} if isinstance(weights, dict) else weights

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_loss is not None and self.method == "training":
            raise ValueError(
                "max_loss chooses the strength of a refit; set method: refit, or set max_loss: null and "
                "let `fairray tune` choose lambda"
            )
        if self.training_lambda and self.method == "training":
            raise ValueError(
                "with method: training, lambda is the strength in training; remove training_lambda, "
                "or set method: refit to have a fair head as well"
            )
        return self

    @property
    def strength_in_training(self) -> float:
        return self.lambda_ if self.method == "training" else self.training_lambda
