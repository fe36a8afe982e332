"""Linear probes of an image's embedding and layers, whose few scores are what a stacked head is fitted on.

A probe is a ridge regression on standardised features, and then a logistic one on its outputs. One tells the
kinds of note apart, which says more than the label alone. One for each attribute gives the groups'
probabilities, by which a head can shift a group's scores without being told anyone's group.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fairray.config import Job
from fairray.data.dataset import Dataset
from fairray.data.hold_outs import inner_folds
from fairray.evaluation.head import Probe
from fairray.model.notes import FLAT, NoteScorer
from fairray.training.regression import FOLDS, softmax_regression

# From the strongest. The features of a row have a total variance of 1.
RIDGES: tuple[float, ...] = (10, 3, 1, 0.3, 0.1, 0.03)
FEWEST_OF_A_KIND, MOST_KINDS = 20, 32
# A probe at full strength is far too sure of images that have lost most of their tokens.
FIRST_CONFIDENCE = 0.3


@dataclass(frozen=True)
class ProbeTask:
    """`features` has a row for each of `rows`."""

    job: Job
    rows: Dataset
    features: np.ndarray


@dataclass(frozen=True)
class FittedProbe:
    """`held_out` has each row's logits from a fit that never saw its subject."""

    probe: Probe
    held_out: Tensor


@dataclass(frozen=True)
class Probes:
    """Of each finding, by its name, and of each attribute to be fair to."""

    findings: dict[str, FittedProbe]
    groups: list[FittedProbe]


def kinds_of(rows: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Each row's kind, -1 without a label, and each kind's class.

    A kind is a label with a common note. The rest of a class's rows are one more.
    """
    assert rows.labels
    labels, count = rows.labels.codes, len(rows.labels.names)
    notes = np.unique(rows.texts, return_inverse=True)[1] + 1
    if rows.captioned is not None:
        # Captions are drawn from the prompts at random, and say nothing beyond the label.
        notes[rows.captioned] = 0
    keys = np.where(labels < 0, -1, notes * count + labels)
    sizes = pd.Series(rows.clusters[labels >= 0]).groupby(keys[labels >= 0]).nunique().nlargest(MOST_KINDS)
    keys = np.where(np.isin(keys, sizes.index[sizes >= FEWEST_OF_A_KIND]), keys, labels)
    # A class that these rows lack still has its kind.
    kinds = np.union1d(keys[keys >= 0], np.setdiff1d(np.arange(count), labels))
    return np.where(keys < 0, -1, np.searchsorted(kinds, keys)), kinds % count


def fit_probes(task: ProbeTask, device: str) -> Probes:
    rows, findings = task.rows, task.rows.findings
    targets = [(of.codes, np.arange(2)) for of in findings.values()] or [kinds_of(rows)]
    groups = (rows.attributes[name] for name, weight in task.job.fairness.attributes.items() if weight)
    # A probe for a few patients would recognise them.
    fewest = max(FEWEST_OF_A_KIND, task.job.tracking.smallest_group)
    guessed = [of.without_small(rows.clusters, fewest).codes for of in groups]
    fitted = _fit(task, targets, [codes for codes in guessed if codes.max() > 0])
    return Probes(dict(zip(findings or [""], fitted, strict=False)), fitted[len(targets) :])


def fit_note_scorer(task: ProbeTask, device: str) -> NoteScorer:
    """Where training starts: random vectors would first distort the tower (Kumar et al., 2022)."""
    kinds, classes = kinds_of(task.rows)
    probe = _fit(task, [(kinds, classes)], [])[0].probe
    priors = torch.from_numpy(np.log1p(np.bincount(kinds[kinds >= 0], minlength=len(classes))))
    weights, bias = FIRST_CONFIDENCE * probe.weights, priors.lerp(probe.bias, FIRST_CONFIDENCE)
    return NoteScorer(weights, bias, torch.from_numpy(classes), torch.from_numpy(task.features))


def _fit(
    task: ProbeTask, labels: Sequence[tuple[np.ndarray, np.ndarray]], groups: Sequence[np.ndarray]
) -> list[FittedProbe]:
    """`labels` are each rows' kinds and the kinds' classes. All share one factorisation for each fold."""
    features = torch.tensor(task.features, dtype=torch.float32)
    centre, spread = features.mean(dim=0), features.std(dim=0).clamp(min=FLAT) * features.shape[1] ** 0.5
    features.sub_(centre).div_(spread)
    folds = torch.from_numpy(inner_folds(task.rows, task.job, FOLDS))
    targets = [(torch.from_numpy(codes), torch.from_numpy(classes)) for codes, classes in labels]
    columns = [_indicators(codes, len(classes)) for codes, classes in targets]
    columns += [_indicators(torch.from_numpy(codes), codes.max() + 1) for codes in groups]
    widths = [of.shape[1] for of in columns]
    weights, held_out = _ridge(features, torch.cat(columns, dim=1), folds, sum(widths[: len(labels)]))
    weights = (weights / spread[:, None]).double()
    fitted = []
    every = [*targets, *((torch.from_numpy(codes), None) for codes in groups)]
    for (codes, classes), own, outputs in zip(
        every, weights.split(widths, 1), held_out.split(widths, 1), strict=True
    ):
        mixing, bias, logits = softmax_regression(outputs.double(), codes, folds)
        joined = (own @ mixing).T
        fitted.append(FittedProbe(Probe(joined, bias - joined @ centre.double(), classes), logits))
    return fitted


def _indicators(codes: Tensor, count: int) -> Tensor:
    """Centred, and zero in a row that has no value, which then pulls towards the mean."""
    known = (codes >= 0)[:, None]
    ones = one_hot(codes + 1, count + 1)[:, 1:].float()
    return (ones - ones.sum(dim=0) / known.sum().clamp(min=1)) * known


def _ridge(features: Tensor, targets: Tensor, folds: Tensor, judged: int) -> tuple[Tensor, Tensor]:
    """The weights, and each row's outputs without its fold. The first `judged` targets choose the ridge."""
    grams = {int(fold): (own := features[folds == fold]).T @ own for fold in folds.unique()}
    gram, products = torch.stack([*grams.values()]).sum(dim=0), features.T @ targets

    def solve(matrix: Tensor, right: Tensor, ridge: float) -> Tensor:
        shifted = matrix.clone()
        shifted.diagonal().add_(ridge)
        return torch.cholesky_solve(right, torch.linalg.cholesky(shifted))

    held_out, ridge, ridges = torch.zeros_like(targets), RIDGES[0], list(RIDGES)
    for fold, own_gram in grams.items():
        own, wanted, least = features[folds == fold], targets[folds == fold], torch.inf
        others = gram - own_gram, products - own.T @ wanted
        for each in ridges:
            outputs = own @ solve(*others, each)
            if (error := (outputs - wanted)[:, :judged].square().sum().item()) >= least:
                break
            least, ridge, held_out[folds == fold] = error, each, outputs
        # The error is flat around its best ridge, so the first fold is enough to choose it.
        ridges = [ridge]
    return solve(gram, products, ridge), held_out
