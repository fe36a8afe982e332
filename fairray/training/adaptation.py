"""A head is adapted by a logistic regression that starts from its own logits, and is pulled back to them:

    new logits = logits + A @ centred logits + W @ standardised embedding and layers + b

`A` and `b` recalibrate. `W` learns what is particular to the site, as far as that lowers the log loss of rows
that it did not see; with under 10 subjects in a class it is 0. The threshold is set as a refit's is.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fairray.config import Job
from fairray.data.dataset import Dataset
from fairray.evaluation.head import Head, Probe
from fairray.evaluation.predictions import Predictions
from fairray.model.notes import FLAT
from fairray.training.refit import decided_at_prevalence
from fairray.training.regression import Fit, Regression

# The standard deviations of Gaussian priors: of `A`, of `b`, and of `W` on features of total variance 1.
SLOPE_SPREAD, BIAS_SPREAD = 0.5, 2.0
SITE_SPREADS = (0, 0.25, 0.5, 1, 2, 4)
FEWEST_TO_LEARN = 10


@dataclass(frozen=True)
class AdaptationTask:
    """`head` is the model's for this one finding, and `read` is what it reads of the `rows`."""

    job: Job
    finding: str
    rows: Dataset
    head: Head
    read: Tensor


def fewest_in_a_class(rows: Dataset) -> int:
    assert rows.labels
    return min(len(set(rows.clusters[rows.labels.codes == code])) for code in range(len(rows.labels.names)))


def adapted_head(task: AdaptationTask) -> tuple[Head, Predictions]:
    """Also each row's score from a fit that never saw its subject, with the rule."""
    assert task.rows.labels
    head, read, labels = task.head, task.read, torch.tensor(task.rows.labels.codes)
    logits = head.logits(read, head.shifted_groups(task.rows.attributes))
    centring = torch.eye(count := logits.shape[1]).double() - 1 / count
    centre, spread = read.mean(dim=0), read.std(dim=0).clamp(min=FLAT) * read.shape[1] ** 0.5
    # A few rows span few directions, and the weights lie in those.
    basis = torch.linalg.svd((read - centre) / spread, full_matrices=False).Vh.T / spread[:, None]
    calibration = torch.cat([SLOPE_SPREAD * logits @ centring, torch.full_like(read[:, :1], BIAS_SPREAD)], 1)

    tried: list[tuple[float, float, Fit]] = []
    for size in SITE_SPREADS if fewest_in_a_class(task.rows) >= FEWEST_TO_LEARN else SITE_SPREADS[:1]:
        features = torch.cat([calibration, size * (read - centre) @ basis], dim=1)
        fit = Regression(task.job, task.rows, features, logits).fit(ridge=1)
        loss = cross_entropy(fit.held_out, labels, ignore_index=-1).item()
        if tried and loss >= tried[-1][0]:
            break
        tried.append((loss, size, fit))
    _, size, fit = tried[-1]

    slopes, bias, along = fit.weights.split([count, 1, basis.shape[1]])
    mixing = torch.eye(count) + SLOPE_SPREAD * (centring @ slopes).T
    site = size * (basis @ along).T
    head = replace(
        head,
        weights=mixing @ head.weights,
        bias=mixing @ head.bias + BIAS_SPREAD * bias[0] - site @ centre,
        shifts={name: mixing @ shift for name, shift in head.shifts.items()},
    )
    held_out = decided_at_prevalence(task.job, task.rows, fit.held_out, task.finding)
    return _adding(head, site) if size else head, held_out


def _adding(head: Head, weights: Tensor) -> Head:
    """With `weights` times what it reads added to its logits, but for a constant that changes no score."""
    if not head.probes:
        return replace(head, weights=head.weights + weights)
    probe = Probe(weights, weights.new_zeros(len(weights)), torch.arange(len(weights)))
    joined = torch.cat([head.weights, torch.eye(len(weights))], dim=1)
    return replace(head, weights=joined, probes=[*head.probes, probe])
