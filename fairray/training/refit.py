"""Refits the last layer, plainly and at each strength of the penalty, and keeps the one that does best.

loss = mean cross-entropy + ridge * |weights|² / (2 * rows) + strength * sum over labels and groups of d

A `stacked` head's features are the few scores of the prompts and of probes.py. A `linear` one's are the
standardised embedding and the prompts' scores, so a strong ridge falls back on the prompts; its ridge is that
of the plain head's lowest log loss, so both arms of a study have the same one.
Scores are calibrated by Platt's scaling. The threshold is their mean, where calibrated scores have their best
balanced accuracy.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from fairray.config import Job
from fairray.data.dataset import Dataset
from fairray.evaluation.head import Head, Probe
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.requirements import holding_requirements
from fairray.evaluation.rules import DecisionRule, EachFinding, threshold_of
from fairray.evaluation.tasks import task_for, task_of
from fairray.evaluation.trade_off import chosen, is_settled, measure, strengths_of
from fairray.model.layers import Layer
from fairray.results import RefitSummary, Strength
from fairray.training.regression import FOLDS, Fit, Regression, minimum

# From the strongest. The features of a row have a total variance of 1.
RIDGES = (100, 30, 10, 3, 1, 0.3, 0.1, 0.03, 0.01)
# Next to none: it only keeps a few weights finite.
SMALL_RIDGE = 0.1
FLAT = 1e-9


@dataclass(frozen=True)
class FittedHead:
    """`held_out` has each row's score from a head that never saw its subject, and the rule."""

    head: Head
    held_out: Predictions
    summary: RefitSummary
    # What a fair head goes on from: the plain head before calibration, and the regression's last weights.
    plain_fit: Fit
    last_weights: Tensor


@dataclass(frozen=True)
class HeadTask:
    """For one finding; a job's one label has no name.

    `features` are the rows' embeddings, or the scores of the `probes`, which read these `layers`.
    `classes` are the prompts' embeddings.
    """

    job: Job
    finding: str
    rows: Dataset
    features: np.ndarray
    classes: Tensor
    probes: Sequence[Probe] = ()
    layers: Sequence[Layer] = ()
    # The rows whose features are all real, if others have stand-ins. Only these give figures and the rule.
    judged: np.ndarray | None = None
    plain: FittedHead | None = None
    # The one to keep, if it is not to be chosen on these rows.
    strength: float | None = None


@dataclass(frozen=True)
class Refit:
    """The findings' heads as one, with their rule. `held_out` has the cross-fitted scores of `rows`."""

    head: Head
    rule: DecisionRule
    rows: np.ndarray
    held_out: np.ndarray
    summaries: dict[str, RefitSummary]

    def stored(self) -> dict[str, Any]:
        """Its key in run.json."""
        return {"refit": self.summaries[""]} if "" in self.summaries else {"refits": self.summaries}


def fit_plain_head(task: HeadTask, device: str) -> FittedHead:
    """It chooses the ridge, so that all arms of a study have the same one."""
    fitter = _Fitter(task)
    ridge, fit = _best_ridge(fitter.regression, fitter.labels, [SMALL_RIDGE] if task.probes else RIDGES)
    head, held_out = fitter.calibrated(fitter.as_head(fit), fit)
    path = [measure(task.job, 0.0, held_out, held_out, converged=fit.converged)]
    imputed = task.judged is not None
    summary = RefitSummary(rows=len(task.rows), ridge=ridge, strength=0.0, path=path, has_stand_ins=imputed)
    return FittedHead(head, held_out, summary, fit, fitter.regression.last_weights)


def fit_fair_head(task: HeadTask, device: str) -> FittedHead:
    assert task.plain
    job, plain, fitter = task.job, task.plain, _Fitter(task)
    fits = {0.0: (plain.head, plain.held_out)}
    path: list[Strength] = [*plain.summary.path]
    # The report draws the whole path of the finding that is judged; the others' only has to reach a choice.
    is_drawn = not task.finding or job.comparison.findings == [task.finding]
    for strength in sorted({*strengths_of(job.fairness), task.strength or 0} - {0}):
        if not is_drawn and is_settled(job.fairness, path) and strength > (task.strength or 0):
            break
        head, fit = fitter.fair(plain, strength)
        fits[strength] = fitter.calibrated(head, fit)
        path.append(measure(job, strength, plain.held_out, fits[strength][1], converged=fit.converged))
    kept = chosen(job.fairness, path).strength if task.strength is None else task.strength
    summary = plain.summary.replace(strength=kept, path=path)
    return replace(plain, head=fits[kept][0], held_out=fits[kept][1], summary=summary)


def joined_refit(job: Job, rows: np.ndarray, heads: dict[str, FittedHead]) -> Refit:
    rules = {name: fitted.held_out.rule for name, fitted in heads.items()}
    scores = [np.asarray(fitted.held_out.scores) for fitted in heads.values()]
    return Refit(
        Head.joined([fitted.head for fitted in heads.values()]),
        EachFinding(rules) if job.data.findings else rules[""],
        rows,
        np.asarray(task_of(job).from_columns(scores)),
        {name: fitted.summary for name, fitted in heads.items()},
    )


class _Fitter:
    def __init__(self, task: HeadTask) -> None:
        assert task.rows.labels is not None
        job, rows, images = task.job, task.rows, torch.tensor(task.features, dtype=torch.float64)
        self._task, self._label, self.labels = task, task.rows.labels, torch.tensor(task.rows.labels.codes)
        self._groups = rows.attributes[job.comparison.first_attribute]
        if job.fairness.method == "group_thresholds":
            # A group's name and threshold go into the model's folder.
            self._groups = self._groups.without_small(rows.subjects, job.tracking.smallest_group)
        self._centre = images.mean(dim=0)
        self._basis = torch.eye(images.shape[1]).double() if task.probes else _basis(images, task.classes)
        if task.plain and job.fairness.method == "group_thresholds":
            indicators = one_hot(torch.tensor(self._groups.codes + 1), len(self._groups.names) + 1)
            self.regression = Regression(job, rows, indicators[:, 1:].double(), task.plain.plain_fit.held_out)
        else:
            features = torch.cat([(images - self._centre) @ self._basis, torch.ones(len(rows), 1)], dim=1)
            self.regression = Regression(
                job, rows, features, start=task.plain.last_weights if task.plain else None
            )

    def as_head(self, fit: Fit) -> Head:
        weights = (self._basis @ fit.weights[:-1]).T
        bias = fit.weights[-1] - weights @ self._centre
        return Head(weights, bias, probes=self._task.probes, layers=self._task.layers)

    def fair(self, plain: FittedHead, strength: float) -> tuple[Head, Fit]:
        job, ridge = self._task.job, plain.summary.ridge
        if job.fairness.method == "group_thresholds":
            fit = self.regression.fit(SMALL_RIDGE, strength)
            shifts = dict(zip(self._groups.names, fit.weights, strict=True))
            return replace(
                self.as_head(plain.plain_fit), attribute=job.comparison.first_attribute, shifts=shifts
            ), fit
        if job.fairness.method == "balanced_rows":
            weights = _balancing_weights(self._groups.codes, self._label.codes)
            fit = self.regression.fit(ridge, row_weights=weights)
        else:
            fit = self.regression.fit(ridge, strength)
        return self.as_head(fit), fit

    def calibrated(self, head: Head, fit: Fit) -> tuple[Head, Predictions]:
        head, logits = _calibrated(head, fit.held_out, self.labels)
        task = self._task
        judged = np.arange(len(task.rows)) if task.judged is None else task.judged
        scored = decided_at_prevalence(task.job, task.rows.take(judged), logits[judged], task.finding)
        return head, replace(scored, folds=self.regression.folds[judged], fold_rules=[scored.rule] * FOLDS)


def decided_at_prevalence(job: Job, rows: Dataset, logits: Tensor, finding: str) -> Predictions:
    """The threshold is the mean score, since the best cut would jump from strength to strength."""
    assert rows.labels
    task, labels = task_for(rows.labels.names), rows.labels.codes
    probabilities = task.probabilities(logits)
    threshold = threshold_of(job.evaluation.threshold, finding)
    if threshold is None:
        threshold = probabilities[labels >= 0, -1].mean()
    scores = task.from_probabilities(probabilities)
    scored = Predictions(
        task=task, labels=labels, scores=scores, attributes=rows.attributes, subjects=rows.subjects
    )
    return scored.decided_by(holding_requirements(job, task.fit_rule(scored, threshold), scored, finding))


def _basis(images: Tensor, classes: Tensor) -> Tensor:
    """From a centred embedding to its standardised features, and then to what the prompts say.

    Each of the latter weighs as much as all of the former, so a strong ridge falls back on the prompts.
    """
    width, prompts = images.shape[1], (classes - classes.mean(dim=0)).T
    features = torch.diag(1 / (images.std(dim=0).clamp(min=FLAT) * width**0.5))
    return torch.cat([features, prompts / (images @ prompts).std(dim=0).clamp(min=FLAT)], dim=1)


def _best_ridge(regression: Regression, labels: Tensor, ridges: Sequence[float]) -> tuple[float, Fit]:
    tried: list[tuple[float, float, Fit]] = []
    for ridge in ridges:
        fit = regression.fit(ridge)
        loss = cross_entropy(fit.held_out, labels, ignore_index=-1).item()
        if tried and loss >= tried[-1][0]:
            break
        tried.append((loss, ridge, fit))
    return tried[-1][1:]


def _balancing_weights(groups: np.ndarray, labels: np.ndarray) -> Tensor:
    """Each group and label weighs the same in all. A row without a group keeps the mean weight, 1."""
    known, weights = (groups >= 0) & (labels >= 0), np.ones(len(labels))
    _, cells, counts = np.unique(
        (groups * (labels.max() + 1) + labels)[known], return_inverse=True, return_counts=True
    )
    weights[known] = known.sum() / len(counts) / counts[cells]
    return torch.from_numpy(weights)


def _calibrated(head: Head, held_out: Tensor, labels: Tensor) -> tuple[Head, Tensor]:
    """Platt's scaling on the held-out logits. His smoothing keeps the slope finite if no row is wrong."""
    count = held_out.shape[1]
    smoothing = count / (count + int((labels >= 0).sum()))

    def loss(point: Tensor) -> Tensor:
        logits = point[0].exp() * held_out + point[1:]
        return cross_entropy(logits, labels, ignore_index=-1, label_smoothing=smoothing)

    point = minimum(loss, held_out.new_zeros(1 + count))
    slope, offsets = point[0].exp(), point[1:]
    shifts = {name: slope * shift for name, shift in head.shifts.items()}
    scaled = replace(head, weights=slope * head.weights, bias=slope * head.bias + offsets, shifts=shifts)
    return scaled, slope * held_out + offsets
