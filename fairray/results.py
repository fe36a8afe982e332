"""What fairray finds and records, as immutable values.

Figures are fractions. Beside a metric `x` stand `x_interval`; for a gap `x_floor`; `x_left_out`, the groups
that it does not cover in full; and `x_reason` or `x_interval_reason`, which say why it is null.

An audit has the overall metrics, `threshold`, `collapsed`, `classes`, `resamples` and `attributes`, each with
its gaps and `groups`. It may have further audits under `probe`, `sites`, `splits` and `findings`, and a
run's has its `requirements`. With
findings, its own figures are means over those that are `judged`.

A comparison has:

- `verdict`; who gained and who lost, in `headline`; why, in `reason`; and further sentences in `caveats`,
  `advice` and `failure`. Its `claim` is about the `method`, or with one seed about two `models`. If it is
  about several `attributes`, `verdicts` has each one's.
- `outcomes`, by attribute and group: `gained`, `lost`, `no clear change`, `not covered`, or `traded` if it
  gave up one rate for the other and is not clearly better off.
- `harmed`, `harm_not_excluded` and `not_covered`, which list groups, those of other attributes as in
  `sex: F`; and `harmed_findings` and `finding_harm_not_excluded`. `unmoved` names two groups that may be as
  far apart as before, and `worst_served` has the groups that were furthest behind, with their `gain`.
- `control`, `candidate` and `change`, each with `gap`, `gap_by_seed`, the metrics and `groups`, among which
  `(missing)` are the rows with no group. An arm also has `gap_floor`, `name`, `runs`, `seeds`, `thresholds`,
  `collapsed`, `unconverged_steps`, `confusion` and `patients`.
- `requirements`, each with its `status` and the `control`'s; `case_mix`; and `site_auc`, that of the site
  alone.
- What else the rule asks: `too_few`, the rates of each group that are not covered; `same_ranking`;
  `gap_if_moved`, the control's at the candidate's selection rate; `one_seed`; `miss_cost_stated`; and whether
  an attribute is `guarded`.
- Its terms: `attribute`, `gap`, `margin`, `group_margin`, `miss_cost`, `split`, `folds`, `seeds`,
  `resamples`, `classes` and `simulated`.
- Its rows: `count`, `subjects`, `counts`, `missing`, `missing_labels` and `left_out`.
- Further comparisons under `other_attributes`, `sites`, `findings` and `arms`. Each arm has the `settings`
  that it changes, and `comparisons` is their number.
- Where the `report` and the `model` are, and the `model_rows` that made it.

A monitoring has `alarm`, with its `reasons`; `notes` on what it could not check; `count` and `skipped`; and
`shifts`, each with the `study`'s figure, the new `value` and the range that `chance` gives. With labels it
has an `audit`, which holds the `requirements`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_serializer, model_validator

# With findings, a mapping from their names.
Threshold = float | dict[str, float | None] | None
Verdict = Literal["levelled up", "improved", "fair enough already", "levelled down", "worse", "inconclusive"]
Outcome = Literal["gained", "traded", "lost", "no clear change", "not covered"]
Fulfilment = Literal["met", "missed", "not shown"]
Status = Literal["running", "finished", "stopped", "failed", "interrupted"]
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


class MeanMetrics(Metrics):
    """Means over seeds: of one arm's runs, or of the changes from control to candidate."""

    gap_by_seed: list[float | None]
    groups: dict[str, Metrics]


class ArmMetrics(MeanMetrics):
    runs: int
    collapsed: int
    collapse_cause: str | None = None
    thresholds: list[Threshold] = []
    name: str = ""
    seeds: list[int] = []
    unconverged_steps: int = 0


class WorstServed(Metrics):
    """The control's lowest group in a metric, and its `gain`. The `widest` is the one that makes the gap."""

    group: str
    metric: str
    widest: bool
    of_class: str | None = None


class CaseMix(Result):
    """In one rate, each arm's `gap` between the control's `best` and `worst` groups.

    It is what the mix has `explained`, plus what is `remaining` among patients of the same kind.
    """

    metric: str
    attribute: str
    best: str
    worst: str
    control: Metrics
    candidate: Metrics


class Contrast(Result):
    """Two arms and their change, with no verdict: overall, by an attribute, in a finding or at a site."""

    attribute: str = ""
    count: int = 0
    counts: dict[str, int] = {}
    missing: int = 0
    missing_labels: int = 0
    left_out: list[str] = []
    unmoved: list[str] | None = None
    worst_served: list[WorstServed] = []
    # By group, the rates that rest on too few subjects to be judged.
    too_few: dict[str, list[str]] = {}
    miss_cost: float | None = None
    # The control's gap at the threshold at which it selects as many rows as the candidate.
    gap_if_moved: float | None = None
    # Whether its groups may not be harmed. An intersection that the job does not name is only shown.
    guarded: bool = False
    # The same by each other attribute, and by its intersection with the judged one.
    other_attributes: "list[Contrast] | None" = None
    control: ArmMetrics
    candidate: ArmMetrics
    change: MeanMetrics

    @property
    def guarded_attributes(self) -> "list[Contrast]":
        return [self, *(other for other in self.other_attributes or () if other.guarded)]


class Evidence(Contrast):
    """All that a verdict rests on: the figures, and the terms that they are judged by."""

    gap: str
    margin: float
    group_margin: float = 0.0
    # With one seed, it is about the two models, and not about the ways in which they were trained.
    claim: Literal["method", "models"] | None = None
    # The number of candidates that stand against this control, if there are several.
    comparisons: int | None = None
    split: str
    folds: int = 1
    seeds: list[int]
    resamples: int
    subjects: int
    simulated: bool = False
    classes: list[str]
    judged: list[str] | None = None
    findings: dict[str, Contrast] | None = None
    sites: dict[str, Contrast] | None = None
    # Those whose gaps are judged, if there are several.
    attributes: list[str] | None = None
    # Whether the candidate ranks the rows as the control does, and only decides otherwise.
    same_ranking: bool = False
    # Whether the arms stand for methods that were each trained once.
    one_seed: bool = False
    miss_cost_stated: bool = False
    requirements: list[Requirement] = []
    case_mix: list[CaseMix] = []
    site_auc: float | None = None

    @property
    def judged_attributes(self) -> list[Contrast]:
        return [self, *(of for of in self.other_attributes or () if of.attribute in (self.attributes or ()))]

    def group_title(self, attribute: str, group: str) -> str:
        return group if attribute == self.attribute else f"{attribute}: {group}"


class Comparison(Evidence):
    """A candidate against its control. `report` and `model` say where those were written."""

    verdict: Verdict
    verdicts: dict[str, Verdict] | None = None
    outcomes: dict[str, dict[str, Outcome]] = {}
    not_covered: list[str] = []
    harmed: list[str]
    harm_not_excluded: list[str]
    harmed_findings: list[str] | None = None
    finding_harm_not_excluded: list[str] | None = None
    # Sentences for a reader, made from the fields above.
    headline: str = ""
    reason: str
    caveats: list[str]
    advice: str | None = None
    failure: str | None = None
    model_rows: str | None = None
    # A study's `comparison.arms`, each with the `settings` that it changes.
    arms: "dict[str, Comparison] | None" = None
    settings: dict[str, Any] | None = None
    report: str | None = None
    model: str | None = None
    # Whether the groups' intervals hold all at once.
    allows_for_groups: bool = True

    def every_arm(self, name: str) -> "dict[str, Comparison]":
        """This comparison under `name`, and then a study's further arms."""
        return {name: self, **(self.arms or {})}


class HistoryEntry(Result):
    """A training step, or the validation after an epoch."""

    kind: Literal["step", "epoch"]
    step: int
    epoch: int
    time: float
    metrics: dict[str, int | float | None] = {}
    distances: dict[str, dict[str, float | None]] = {}
    validation: Audit | None = None
    # Measured on as many training rows as validation has, so that chance widens both gaps alike.
    training: Audit | None = None
    best_epoch: int | None = None

    @property
    def position(self) -> tuple[int, bool]:
        """Orders a history: an epoch's validation comes after its last step."""
        return self.step, self.kind == "epoch"


class Strength(Metrics):
    """One point of a refit's trade-off, on held-out rows. An `objection` says why it may not be chosen."""

    strength: float
    converged: bool = True
    objection: str | None = None

    @model_serializer(mode="wrap")
    def _flatten_estimates(self, serialize: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """Every point of a path has the same keys."""
        return {"gap": None, "gap_floor": None} | super()._flatten_estimates(serialize)


class RefitSummary(Result):
    """The `path` starts with the plain head, and `strength` is the one that was kept."""

    rows: int
    ridge: float
    strength: float
    path: list[Strength]

    @property
    def kept(self) -> Strength:
        return next(point for point in self.path if point.strength == self.strength)


class Origin(Result):
    """How a model was trained, and how well it did on the `split` of its own data that judged it."""

    seed: int
    trained: bool
    fairness: dict[str, Any]
    threshold: Threshold = None
    # As its job stated it, so it may be a target.
    fixed_threshold: float | str | dict[str, float | str] | None = None
    split: str
    metrics: Metrics
    # As keys of a job: its `requirements`, if it had any, and the gap that they are about.
    terms: dict[str, Any] = {}


class Moments(Result):
    """A group of the rows that a model was fitted on, or with no `attribute` all of them.

    `centre` and `variances` are of the embeddings' principal coordinates. The other lists go by target.
    """

    attribute: str
    group: str
    count: int
    effective_count: float
    centre: list[float]
    variances: list[float]
    unfamiliar: float
    scores: list[float]
    score_variances: list[float]
    selection_rates: list[float]


class Reference(Result):
    """What new images are set against. Unless the scores were `held_out`, they are only shown."""

    groups: list[Moments]
    held_out: bool


class Shift(Result):
    """One figure of a group of new rows, or with no `attribute` of all. `target` is a class or a finding."""

    attribute: str
    group: str
    count: int
    measure: str
    target: str
    study: float | None
    value: float
    chance: list[float] | None
    alarm: bool


class Monitoring(Result):
    """New images against a model's own. `skipped` counts, by reason, the rows that are not among `count`."""

    name: str
    alarm: bool
    reasons: list[str]
    notes: list[str]
    count: int
    skipped: dict[str, int]
    shifts: list[Shift]
    audit: Audit | None = None
    # What the model reached on its own data.
    study: Metrics | None = None
    report: str | None = None


class RunSummary(Result):
    """run.json, of a run, a study, a search or a comparison. It is empty, and false, before that begins."""

    format_version: int | None = None
    id: str | None = None
    kind: Literal["run", "study", "search", "comparison", "monitoring"] | None = None
    status: Status | None = None
    name: str = ""
    role: str | None = None
    arm: str | None = None
    ray_job: str | None = None
    started: float = 0.0
    claimed: float | None = None
    updated: float = 0.0
    seconds: float | None = None
    warnings: list[str] = []
    versions: dict[str, str] = {}
    # The data.
    fingerprint: str = ""
    images: dict[str, str] | None = None
    simulated: bool | None = None
    classes: list[str] = []
    findings: list[str] | None = None
    judged: list[str] | None = None
    attributes: dict[str, list[str]] = {}
    data: dict[str, Any] = {}
    long_texts: dict[str, Any] | None = None
    # By attribute, the groups that are too small for their figures to leave the folder.
    small_groups: dict[str, list[str]] | None = None
    # A run.
    weights: str | None = None
    contrastive: str = "softmax"
    steps: int | None = None
    unconverged_steps: int | None = None
    selected_epoch: int | None = None
    threshold: Threshold = None
    refit: RefitSummary | None = None
    refits: dict[str, RefitSummary] | None = None
    # The model that a study with folds hands over: what its arm showed on the folds' test rows.
    study: ArmMetrics | None = None
    # An evaluation of a model that fairray trained.
    origin: Origin | None = None
    # The labelled rows of a new site that its head was fitted again on.
    adapted_on: int | None = None
    # A study, with the verdict on each of `comparison.arms`.
    verdict: Verdict | None = None
    description: str | None = None
    arms: dict[str, Verdict] | None = None
    # A search.
    winner: int | None = None
    selection: str | None = None
    fold_winners: dict[str, int | None] | None = None

    def __bool__(self) -> bool:
        return bool(self.model_fields_set)

    @property
    def each_refit(self) -> dict[str, RefitSummary]:
        """By finding; a label's one refit has no name."""
        return self.refits or ({"": self.refit} if self.refit else {})

    @property
    def strengths(self) -> list[float]:
        return [refit.strength for refit in self.each_refit.values()]


class TrialRow(Metrics):
    """A row of trials.csv: these, the searched keys, and the validation metrics that trials are ranked by."""

    trial: int
    status: str
    epochs: int
    selected_epoch: int | None = None
    outcome: str | None = None
    converged: bool | None = None
    seconds: float | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """The searched keys of the job."""
        return self.model_extra or {}

    def to_dict(self) -> dict[str, Any]:
        first = "trial", "status", *self.settings, "epochs", "selected_epoch"
        return dict.fromkeys(first) | super().to_dict()
