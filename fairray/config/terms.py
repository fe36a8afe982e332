"""The terms on which a job is judged, which it states before it is trained."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fairray.config.arms import Arms
from fairray.config.data import FoldCount
from fairray.config.fields import Count, GapName, NonNegative, Positive, Section, Text, Texts, tidy_attribute

Rate = Annotated[float, Field(gt=0, lt=1)]
# The rates of the decisions, each of which is about the rows of one class: 1 or 0.
RATES = {"sensitivity": 1, "specificity": 0}


class Requirements(Section):
    """Each is reported as met, missed or not shown."""

    sensitivity: Rate | None = None
    """The least that every group of every attribute must have, such as 0.9. Unless `evaluation.threshold` is
    given, the threshold moves as far as it must to hold that on new patients."""
    specificity: Rate | None = None
    """Likewise. If no threshold holds both, it holds the sensitivity."""
    gap: Rate | None = None
    """The largest `comparison.gap` that is fair enough, such as 0.05."""
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    """How sure the threshold is to hold those rates in all groups at once. A group with too few subjects for
    that only reaches them among its own rows: 90% at 95% takes 29 cases for one group, and 46 each for
    six."""

    @property
    def minimums(self) -> dict[str, float]:
        return {rate: least for rate in RATES if (least := getattr(self, rate))}


def _tidied(given: Any) -> Any:
    if not isinstance(given, list | tuple):
        return tidy_attribute(given)
    names = list(dict.fromkeys(tidy_attribute(str(name)) for name in given))
    return names[0] if len(names) == 1 else names


class ComparisonSettings(Section, title="Comparison"):
    attribute: Annotated[Text | Texts, BeforeValidator(_tidied)] | None = None
    """The attribute whose gap must fall, or several; by default the first of `fairness.attributes`. The first
    one picks the epoch and ranks trials. No group of any attribute may be harmed."""
    gap: GapName | None = None
    """The gap that must fall; by default `eodds`, or `recall_gap` without a label."""
    findings: Texts | None = None
    """The finding that the verdict is about, or those whose mean it is; by default all. It also picks the
    epoch and ranks trials. A mean cannot be estimated if any of its findings cannot, so leave the rarest
    out."""
    margin: Annotated[float, Field(gt=0, lt=1)] = 0.02
    """The AUC, balanced accuracy, sensitivity and specificity that may be lost."""
    group_margin: NonNegative = 0.01
    """A clear fall in a group's AUC is excused if its whole interval lies within this."""
    miss_cost: Positive | None = None
    """How many false alarms are as bad as one missed case. By default the control's threshold implies it."""
    seeds: Count = 5
    """The seeds of each arm of a study, and of the reruns that end a search."""
    folds: FoldCount | Literal["site"] | None = None
    """A number of folds, so that every row is tested once, or `site` to leave out each site in turn."""
    arms: Arms | None = None
    """Further arms of a study: by name, the keys that each changes. An arm may set keys of `model`,
    `fairness`, `train` and `cluster`, and `evaluation.select`, `data.text`, `data.long_texts` and
    `data.prompts`. `train`, `tune` and `evaluate` ignore arms."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.suggest(group_margin=min(self.group_margin, self.margin))
        if self.group_margin > self.margin:
            raise ValueError("group_margin is above margin, which is what may be lost overall; lower it")
        return self

    @property
    def attributes(self) -> list[str]:
        return [self.attribute] if isinstance(self.attribute, str) else self.attribute or []

    @property
    def first_attribute(self) -> str:
        return self.attributes[0]
