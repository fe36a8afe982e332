"""What each strength of a refit gains and costs on held-out rows, and which of them is kept."""

from collections.abc import Iterator, Mapping

import numpy as np

from fairray.config import Job
from fairray.config.schema import Fairness
from fairray.evaluation.bootstrap import NORMAL_QUANTILE, resample
from fairray.evaluation.floors import noise_floors
from fairray.evaluation.metrics import Tally, across_groups
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.wording import groups_named, name_of, points
from fairray.results import Strength

STRENGTHS, STRENGTHS_A_DECADE = 10, 5
DRAWS = 200


def strengths_of(fairness: Fairness) -> list[float]:
    """Those to try beside the plain head, from the gentlest."""
    if fairness.max_loss is None or fairness.method == "balanced_rows":
        return [fairness.lambda_] * bool(fairness.lambda_)
    gentler = (10 ** (step / STRENGTHS_A_DECADE) for step in range(1 - STRENGTHS, 0))
    return [*(float(f"{fairness.lambda_ * share:.2g}") for share in gentler), fairness.lambda_] * bool(
        fairness.lambda_
    )


def trade_off(
    job: Job, held_out: Mapping[float, Predictions], converged: Mapping[float, bool]
) -> list[Strength]:
    """By strength, from the plain head's, which is 0."""
    plain, gap = held_out[0], str(job.comparison.gap)
    groups = plain.attributes[str(job.comparison.attribute)]
    tallies = [Tally(of, groups) for of in held_out.values()]
    plain_areas, *_ = areas = [tally.observed()["auc"][:, 0] for tally in tallies]
    plain_draws, *_ = draws = [of["auc"] for of in resample(tallies, DRAWS, seed=0)]
    path: list[Strength] = []
    for (strength, of), tally, area, drawn in zip(held_out.items(), tallies, areas, draws, strict=True):
        overall = Tally(of, of.everyone).observed()
        across, floor = (
            across_groups(overall, tally.observed()),
            noise_floors(of, groups, [gap], DRAWS, 0)[gap],
        )
        measured = {name: overall[name][0, 0] for name in of.task.guarded}
        measured |= {"worst_auc": across["worst_auc"][0], "gap": np.nan if of.collapse else across[gap][0]}
        point = Strength(
            strength=strength,
            **{name: float(value) if np.isfinite(value) else None for name, value in measured.items()},
            gap_floor=floor,
            converged=converged[strength],
        )
        # The verdict excuses a fall whose interval lies within the group margin, as one of half its size does.
        noise = NORMAL_QUANTILE * np.ma.masked_invalid(drawn - plain_draws).std(axis=1).filled(np.inf)
        falls = plain_areas - area > np.maximum(noise, job.comparison.group_margin / 2)
        harmed = [name for name, fell in zip(groups.names, falls, strict=True) if fell]
        point.objection = next(_objections(job, of, point, path[0], harmed), None) if path else None
        path.append(point)
    return path


def _objections(
    job: Job, of: Predictions, point: Strength, plain: Strength, harmed: list[str]
) -> Iterator[str]:
    if not point.converged:
        yield "the distance did not converge"
    if point.gap is None:
        yield of.collapse or "the gap cannot be estimated"
    for name in of.task.guarded:
        loss, allowed = (plain[name] or 0) - (point[name] or 0), job.fairness.max_loss
        if allowed is not None and loss > allowed:
            yield f"{name_of(name)} fell by {points(loss)}"
    if harmed:
        yield f"AUC fell for {groups_named(harmed)}"


def chosen(fairness: Fairness, path: list[Strength]) -> Strength:
    """The smallest gap before the first objection: a stronger one that passes has only been lucky.

    A gap cannot be told from its floor's mean, so of those that reach it, the gentlest is kept.
    """
    if fairness.max_loss is None:
        return path[-1]
    allowed = path[: next((place for place, point in enumerate(path) if point.objection), len(path))]
    at_floor = (of for of in allowed if of.gap is not None and of.gap_floor and of.gap <= of.gap_floor.mean)
    return next(at_floor, None) or min(allowed, key=lambda of: np.inf if of.gap is None else of.gap)
