"""Cross-fitted logistic regression with a ridge and the penalty: a model too small to memorise its rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fairray.config import Job
from fairray.data.dataset import Dataset
from fairray.data.hold_outs import inner_folds
from fairray.evaluation.tasks import task_for
from fairray.objective.tensors import with_gradient
from fairray.training.penalty import JobPenalty

FOLDS = 5
MOST_ITERATIONS = 200
# A typical p(1 - p), which stands for the cross-entropy's curvature.
CURVATURE = 0.15


@dataclass(frozen=True)
class Fit:
    """`weights` are of all rows. Each row's `held_out` logits come from a fit that never saw its subject."""

    weights: Tensor
    held_out: Tensor
    converged: bool


class Regression:
    """The logits are `base + features @ weights`. Each fit starts from the one before, or `start`."""

    def __init__(
        self,
        job: Job,
        rows: Dataset,
        features: Tensor,
        base: Tensor | None = None,
        start: Tensor | None = None,
    ) -> None:
        assert rows.labels is not None
        self._task, self._penalty, self._features = task_for(rows.labels.names), JobPenalty(job), features
        self._base = features.new_zeros(len(rows), len(self._task.classes)) if base is None else base
        self._gram = features.T @ features / len(rows)
        self._labels = torch.tensor(rows.labels.codes)
        self.folds = inner_folds(rows, job, FOLDS)
        # A model without each fold, and last one with all of them.
        self._members = torch.from_numpy(self.folds[:, None] != np.arange(FOLDS + 1))
        self._cases = [
            self._penalty.cases(
                self._task.outcomes(rows.labels.codes[own]),
                {name: rows.attributes[name].codes[own] for name in job.fairness.attributes},
                np.ones(own.sum()),
            )
            for own in self._members.T.numpy()
        ]
        shape = features.shape[1], len(self._task.classes), FOLDS + 1
        self.last_weights = features.new_zeros(shape) if start is None else start

    def fit(self, ridge: float, strength: float = 0, row_weights: Tensor | None = None) -> Fit:
        """Minimises mean cross-entropy + ridge * |weights|^2 / (2 * rows) + strength * penalty."""
        shares = (self._members & (self._labels >= 0)[:, None]).double()
        shares = shares if row_weights is None else shares * row_weights[:, None]
        counts, labels = shares.sum(dim=0).clamp(min=1), self._labels[:, None].expand_as(shares)
        # In these coordinates the loss is nearly round, and L-BFGS takes tens of steps instead of hundreds.
        hessian = CURVATURE * self._gram + ridge / len(shares) * torch.eye(len(self._gram))
        root, converged = torch.linalg.cholesky(hessian, upper=True), True

        def weights_at(point: Tensor) -> Tensor:
            return torch.linalg.solve_triangular(root, point, upper=True).view_as(self.last_weights)

        def loss(point: Tensor) -> Tensor:
            nonlocal converged
            logits = self._logits(weights := weights_at(point))
            errors = (cross_entropy(logits, labels, ignore_index=-1, reduction="none") * shares).sum(dim=0)
            total = ((errors + ridge * weights.square().sum(dim=(0, 1)) / 2) / counts).sum()
            converged = True
            for model, cases in enumerate(self._cases if strength else ()):
                margins = self._task.margins(logits[self._members[:, model], :, model])
                solved, gradient = self._penalty.solve(cases, margins.detach().numpy())
                total = total + strength * with_gradient(margins, solved.value, gradient)
                converged &= solved.converged
            return total

        self.last_weights = weights_at(minimum(loss, root @ self.last_weights.flatten(1)))
        held_out = self._logits(self.last_weights)[torch.arange(len(shares)), :, torch.from_numpy(self.folds)]
        return Fit(self.last_weights[:, :, -1], held_out, converged)

    def _logits(self, weights: Tensor) -> Tensor:
        """By row, class and model."""
        return (self._features @ weights.flatten(1)).unflatten(1, weights.shape[1:]) + self._base[:, :, None]


def softmax_regression(features: Tensor, codes: Tensor, folds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of as many classes as features: its weights and bias, and each row's logits without its fold."""
    count, scale = features.shape[1], features.std().clamp(min=1e-9)
    inputs = torch.cat([features / scale, torch.ones_like(features[:, :1])], dim=1)
    members = (folds[:, None] != torch.arange(FOLDS + 1)).double()
    root = torch.linalg.cholesky(CURVATURE * inputs.T @ inputs + torch.eye(count + 1), upper=True)

    def weights_at(point: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(root, point, upper=True)

    def logits_of(weights: Tensor) -> Tensor:
        return (inputs @ weights).unflatten(1, (count, FOLDS + 1))

    def loss(point: Tensor) -> Tensor:
        weights = weights_at(point)
        errors = cross_entropy(
            logits_of(weights), codes[:, None].expand_as(members), ignore_index=-1, reduction="none"
        )
        return (errors * members).sum() + weights.square().sum() / 2

    weights = weights_at(minimum(loss, inputs.new_zeros(count + 1, count * (FOLDS + 1)), tolerance=1e-4))
    last = weights.unflatten(1, (count, FOLDS + 1))[:, :, -1]
    return last[:-1] / scale, last[-1], logits_of(weights)[torch.arange(len(codes)), :, folds]


def minimum(loss: Callable[[Tensor], Tensor], start: Tensor, tolerance: float = 1e-7) -> Tensor:
    point = start.contiguous().clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [point],
        max_iter=MOST_ITERATIONS,
        tolerance_change=tolerance,
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    def evaluate() -> Tensor:
        optimizer.zero_grad()
        (value := loss(point)).backward()
        return value.detach()

    optimizer.step(evaluate)
    return point.detach()
