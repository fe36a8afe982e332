"""Two arms side by side, and the verdict on them."""

from typing import Any, Literal

from fairray.results.metrics import (
    Metrics,
    Requirement,
    Result,
    Threshold,
)

Verdict = Literal["levelled up", "improved", "fair enough already", "levelled down", "worse", "inconclusive"]
Outcome = Literal["gained", "traded", "lost", "no clear change", "not covered"]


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
