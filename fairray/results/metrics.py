"""Figures with their intervals and noise floors, and the audit that holds them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_serializer, model_validator

# With findings, a mapping from their names.
Threshold = float | dict[str, float | None] | None
Fulfilment = Literal["met", "missed", "not shown"]
METRICS = (
    *("auc", "sensitivity", "specificity", "selection_rate", "accuracy", "balanced_accuracy", "ppv", "npv"),
    *("average_precision", "calibration_error", "brier", "score_distance", "similarity_distance"),
    *("recall", "recall_at_1", "recall_at_5", "recall_at_10", "worst_auc", "worst_recall"),
    *("es_auc", "es_accuracy", "gap", "eodds", "dpd", "auc_gap", "recall_gap"),
    *("net_benefit", "gain", "explained", "remaining", "unfamiliar"),
)
ESTIMATE_KEY = re.compile(f"({'|'.join(METRICS)})(?:_(interval|interval_reason|reason|floor|left_out))?")


class Result(BaseModel):
    """A stored key that no field declares is kept, and is written back."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)
    # The public API sets this, so that results need not import the reports.
    notebook_view: ClassVar[Callable[["Result"], str | None] | None] = None

    def to_dict(self) -> dict[str, Any]:
        """The JSON that is stored, and that `--json` prints."""
        return self.model_dump(exclude_unset=True)

    def replace(self, **changes: Any) -> Self:
        """A copy with other values for some fields."""
        return self.model_copy(update=changes)

    def stated(self) -> dict[str, Any]:
        """The fields that were given, as keywords for another result."""
        return {name: value for name, value in self if name in self.model_fields_set}

    def _repr_html_(self) -> str | None:
        return Result.notebook_view(self) if Result.notebook_view else None


class NoiseFloor(Result):
    """The gap that equally served groups of these sizes would show: its mean and its 95th percentile."""

    mean: float
    p95: float


@dataclass(frozen=True)
class Estimate:
    """A metric as a fraction, with its 95% interval. Where either is None, a reason may say why.

    A gap also has its noise `floor`. The groups in `left_out` are not covered, or only in part.
    """

    value: float | None
    interval: list[float] | None = None
    interval_reason: str | None = None
    reason: str | None = None
    floor: NoiseFloor | None = None
    left_out: list[str] | None = None

    def is_below(self, bound: float) -> bool:
        """Whether the whole interval lies below `bound`."""
        return self.interval is not None and self.interval[1] < bound

    def is_above(self, bound: float) -> bool:
        return self.interval is not None and self.interval[0] > bound

    @property
    def leans_below_zero(self) -> bool:
        """By more than half of the interval's reach, which is about a standard error."""
        return self.value is not None and self.value + (self.interval or [0, self.value])[1] < 0

    @property
    def exceeds_floor(self) -> bool:
        return self.value is not None and self.floor is not None and self.value > self.floor.p95

    @property
    def standing(self) -> Literal["above", "borderline", "masked", "within", "unknown"]:
        """What a gap's noise floor and its interval say together.

        `above` and `within`: they agree. `borderline`: above the floor, but the interval reaches zero.
        `masked`: a small group lifts the floor above the gap, yet the interval shows that two groups differ.
        """
        if self.value is None or not self.floor:
            return "unknown"
        if self.exceeds_floor:
            return "above" if self.is_above(0) else "borderline"
        return "masked" if self.is_above(0) else "within"


class Patients(Result):
    """Subjects with and without the positive label, and how many of each were misjudged."""

    cases: int
    missed: float
    others: int
    false_alarms: float


class Requirement(Result):
    """A least rate for every group, or the largest gap. `groups` are those that miss it, or may."""

    metric: str
    bound: float
    status: Fulfilment
    control: Fulfilment | None = None
    # The lowest group's rate, or the gap.
    value: float | None = None
    attribute: str | None = None
    finding: str | None = None
    groups: list[str] = []


class Metrics(Result):
    """Estimates by metric. As attributes and in JSON they lie flat: `auc`, `auc_interval`, `auc_reason`."""

    estimates: dict[str, Estimate] = Field(default_factory=dict, exclude=True)
    # A mean over seeds need not be a whole number.
    confusion: dict[str, int | float] | None = None
    patients: Patients | None = None

    def estimate(self, name: str) -> Estimate:
        """One without a value, if this metric was not measured."""
        return self.estimates.get(name, Estimate(None))

    @model_validator(mode="before")
    @classmethod
    def _gather_estimates(cls, flat: Any) -> Any:
        if not isinstance(flat, dict) or "estimates" in flat:
            return flat
        fields: dict[str, Any] = {"estimates": {}}
        for key, value in flat.items():
            # An estimate cannot tell a null floor from an absent one, so such a key is kept as it is.
            if (found := ESTIMATE_KEY.fullmatch(key)) and (value is not None or found[2] != "floor"):
                fields["estimates"].setdefault(found[1], {"value": None})[found[2] or "value"] = value
            else:
                fields[key] = value
        return fields

    @model_serializer(mode="wrap")
    def _flatten_estimates(self, serialize: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for name, estimate in self.estimates.items():
            for key, part in vars(estimate).items():
                if key == "value":
                    flat[name] = part
                elif part or (key == "interval" and estimate.interval_reason):
                    flat[f"{name}_{key}"] = part.to_dict() if key == "floor" else part
        return flat | serialize(self)

    if TYPE_CHECKING:
        # Type checkers see the usual metrics, and report a misspelt one.
        auc: float | None = None
        sensitivity: float | None = None
        specificity: float | None = None
        balanced_accuracy: float | None = None
        recall: float | None = None
        worst_auc: float | None = None
        gap: float | None = None
        eodds: float | None = None
        dpd: float | None = None
        auc_gap: float | None = None
        recall_gap: float | None = None
        gap_floor: NoiseFloor | None = None
        eodds_floor: NoiseFloor | None = None
        dpd_floor: NoiseFloor | None = None
        auc_gap_floor: NoiseFloor | None = None
        recall_gap_floor: NoiseFloor | None = None
    else:

        def __getattr__(self, key: str) -> Any:
            if found := ESTIMATE_KEY.fullmatch(key):
                return getattr(self.estimate(found[1]), found[2] or "value")
            return super().__getattr__(key)


class CalibrationBin(Result):
    """So many rows had this mean `score`, and it came true with this `frequency`."""

    count: int
    score: float
    frequency: float


class GroupMetrics(Metrics):
    count: int
    subjects: int
    labels: dict[str, int] | None = None
    missing_labels: int = 0
    calibration_curve: list[CalibrationBin] | None = None
    by_class: dict[str, Metrics] | None = None


class AttributeMetrics(Metrics):
    missing: int
    groups: dict[str, GroupMetrics]


class Audit(GroupMetrics):
    """One model's metrics on one split: overall, and by attribute and group.

    With `findings`, each has an audit of its own, and the figures here are means over the `judged` ones.
    """

    threshold: Threshold
    threshold_reason: str | None = None
    collapsed: bool
    collapsed_reason: str | None = None
    classes: list[str]
    judged: list[str] | None = None
    resamples: int
    attributes: dict[str, AttributeMetrics]
    probe: "Audit | None" = None
    sites: "dict[str, Audit] | None" = None
    findings: "dict[str, Audit] | None" = None
    requirements: list[Requirement] = []
    # An audit of a run's own predictions names its split, and holds the audit of each split.
    split: str | None = None
    splits: "dict[str, Audit] | None" = None

    def metric(self, name: str, attribute: str) -> float | None:
        """An overall metric, or else the attribute's."""
        return (self if name in self.estimates else self.attributes[attribute]).estimate(name).value
