"""Warnings that the penalty in training did nothing for rows that the model has not seen."""

from collections.abc import Iterator

import numpy as np

from fairray.config import Job
from fairray.evaluation.floors import noise_floors
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.wording import name_of, points
from fairray.results import HistoryEntry

NEGLIGIBLE_SHARE = 0.01
FLOOR_DRAWS = 200
REMEDY = "fairness.method: refit puts it on scores that the model has not memorised"


def idle_penalty_warnings(
    job: Job, history: list[HistoryEntry], epoch: int | None, validation: Predictions
) -> Iterator[str]:
    """About the `epoch` that was kept, whose predictions are `validation`."""
    entries = [entry for entry in history if entry.epoch == epoch]
    if not (job.fairness.strength_in_training and entries):
        return
    shares = [part for of in entries if (part := of.metrics.get("penalty_gradient_share")) is not None]
    if shares and (share := np.mean(shares)) < NEGLIGIBLE_SHARE:
        key = "training_lambda" if job.refits else "lambda"
        yield (
            f"The penalty gave only {share:.2%} of the gradient in epoch {epoch}, so it did next to nothing "
            f"there. Raise fairness.{key}, or see whether the training rows have a gap at all."
        )
    attribute, gap, last = job.comparison.first_attribute, str(job.comparison.gap), entries[-1]
    if not (last.training and last.validation):
        return
    seen, unseen = (audit.metric(gap, attribute) for audit in (last.training, last.validation))
    if seen is None or unseen is None or seen > unseen / 2:
        return
    floor = noise_floors(validation, validation.attributes[attribute], [gap], FLOOR_DRAWS, seed=0)[gap]
    if floor and unseen > floor.p95:
        yield (
            f"The {name_of(gap)} by {attribute} is {points(seen)} points on training rows but "
            f"{points(unseen)} on validation, so the penalty no longer sees the gap that is left"
            + f"; {REMEDY}" * job.data.labelled
            + "."
        )
