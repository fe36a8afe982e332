"""What each strength of a refit gains and costs on held-out rows, and which of them is kept."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from fairray.config import Job
from fairray.config.fairness import Fairness
from fairray.evaluation.comparison import compare
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.tasks import task_of
from fairray.evaluation.wording import groups_named, name_of, points
from fairray.results import Comparison, Estimate, Strength

STRENGTHS, STRENGTHS_A_DECADE = 10, 5
RESAMPLES = 200


def strengths_of(fairness: Fairness) -> list[float]:
    """Those to try beside the plain head, from the gentlest."""
    if not fairness.lambda_:
        return []
    searched = fairness.max_loss is not None and fairness.method != "balanced_rows"
    shares = (10 ** (step / STRENGTHS_A_DECADE) for step in range(1 - STRENGTHS, 0) if searched)
    return [*(float(f"{fairness.lambda_ * share:.2g}") for share in shares), fairness.lambda_]


def measure(job: Job, strength: float, plain: Predictions, fair: Predictions, *, converged: bool) -> Strength:
    """Against the plain head on the same rows, on the terms that the job's verdict will have."""
    terms = job.comparison.model_dump(include={"attribute", "gap", "margin", "group_margin", "miss_cost"})
    # A site that is no attribute has no part in this.
    guarded = {
        name: of
        for name, of in plain.attributes.items()
        if name != job.data.site or name in job.comparison.attributes
    }
    plain, fair = replace(plain, attributes=guarded), replace(fair, attributes=guarded)
    comparison = compare([plain], [fair], **terms, resamples=RESAMPLES)
    names, candidate = ("gap", *fair.task.ranked_by), comparison.candidate
    estimates = {
        name: Estimate(candidate.estimate(name).value, floor=candidate.estimate(name).floor) for name in names
    }
    objection = next(_objections(job.fairness, comparison), None) if strength else None
    if not converged:
        objection = "the distance did not converge"
    return Strength(strength=strength, estimates=estimates, converged=converged, objection=objection)


def _objections(fairness: Fairness, comparison: Comparison) -> Iterator[str]:
    if comparison.candidate.gap is None:
        yield comparison.candidate.estimate("gap").reason or "the gap cannot be estimated"
    for name in task_of(comparison).guarded:
        if (
            fairness.max_loss is not None
            and (loss := -(comparison.change.estimate(name).value or 0)) > fairness.max_loss
        ):
            yield f"{name_of(name)} fell by {points(loss)} points"
    if comparison.harmed:
        yield f"it harmed {groups_named(comparison.harmed)}"


def chosen(fairness: Fairness, path: list[Strength]) -> Strength:
    """The smallest gap before the first objection: a stronger one that passes has only been lucky.

    A plain head whose gap is no more than chance gives on average has nothing to gain.
    """
    if fairness.max_loss is None:
        return path[-1]
    if _is_at_chance(path[0]):
        return path[0]
    return min(takewhile(lambda point: not point.objection, path), key=lambda point: point.gap or 0)


def is_settled(fairness: Fairness, path: list[Strength]) -> bool:
    """Whether no further strength could be chosen."""
    return fairness.max_loss is not None and (_is_at_chance(path[0]) or bool(path[-1].objection))


def _is_at_chance(plain: Strength) -> bool:
    return plain.gap is None or bool(plain.gap_floor and plain.gap <= plain.gap_floor.mean)
