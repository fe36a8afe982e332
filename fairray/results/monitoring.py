"""A model's own images, and how far new ones lie from them."""

from fairray.results.metrics import (
    Audit,
    Metrics,
    Result,
)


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
