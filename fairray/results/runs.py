"""What a run's folder records of how it went."""

from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import model_serializer

from fairray.results.comparison import (
    ArmMetrics,
    Verdict,
)
from fairray.results.metrics import (
    Audit,
    Metrics,
    Result,
    Threshold,
)

Status = Literal["running", "finished", "stopped", "failed", "interrupted"]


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
    # Whether a trained tower's scores of the training rows were imputed. The path is then of the other rows.
    has_stand_ins: bool = False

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
    own_loss: str | None = None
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
    def heads_converged(self) -> bool:
        return all(refit.kept.converged for refit in self.each_refit.values())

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
