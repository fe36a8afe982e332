"""The penalty as a job sets it up: which scores, which attributes, and over which rows."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairray import distributed
from fairray.config import Job
from fairray.objective import FairnessPenalty
from fairray.objective.zero_shot import decision_margins
from fairray.training.batches import Batch
from fairray.training.speed import Stopwatch
from fairray.training.transfer import HostCopy, send


@dataclass(frozen=True)
class BatchPenalty:
    """`gradient` is in the scores. `distances` are by attribute and group, before the attributes' weights."""

    value: float
    gradient: np.ndarray
    distances: dict[str, dict[int, float]]
    converged: bool


class PendingPenalty:
    """Solved on the host when first needed, by which time a GPU has been given all it can do without it."""

    def __init__(self, scores: Tensor, solve: Callable[[np.ndarray], BatchPenalty], watch: Stopwatch) -> None:
        self._scores, self._on_host = scores, HostCopy(scores)
        self._solve, self._stopwatch = solve, watch
        self._result: BatchPenalty | None = None

    def result(self) -> BatchPenalty:
        if self._result is None:
            self._stopwatch.lap("loss")
            self._result = self._solve(self._on_host.wait())
            self._stopwatch.lap("penalty")
        return self._result

    def gradient_only(self) -> Tensor:
        """A zero that has the penalty's gradient."""
        return _LateGradient.apply(self._scores, self)


class _LateGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scores: Tensor, penalty: PendingPenalty) -> Tensor:
        context.penalty = penalty
        return scores.new_zeros(())

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        gradient = torch.from_numpy(context.penalty.result().gradient).to(upstream.dtype)
        return upstream * send(gradient, upstream.device), None


class FairnessTerm:
    def __init__(self, job: Job, stopwatch: Stopwatch) -> None:
        self._settings, self._stopwatch = job.fairness, stopwatch
        self._shards = job.cluster.workers if job.fairness.scope == "shard" else 1
        solver_keys = {"epsilon", "standardize", "distance", "cost", "debiased", "solver", "bandwidth"}
        self._penalty = FairnessPenalty(**job.fairness.model_dump(include=solver_keys))

    def __call__(self, images: Tensor, texts: Tensor, classes: Tensor, batch: Batch) -> PendingPenalty:
        if self._settings.score == "pair":
            scores, labels = (images * texts).sum(dim=1, keepdim=True), [batch.labels]
        else:
            # One class against the rest; of two, either margin is the other's negative.
            first = int(len(classes) == 2)
            scores = decision_margins(images @ classes.T)[:, first:]
            labels = [
                np.where(batch.labels < 0, -1, batch.labels == code) for code in range(first, len(classes))
            ]
        return PendingPenalty(scores, partial(self._solve, labels, batch), self._stopwatch)

    def _solve(self, labels: list[np.ndarray], batch: Batch, scores: np.ndarray) -> BatchPenalty:
        """Summed over groups and weighted attributes; averaged over classes, and over shards if any."""
        if not np.isfinite(scores).all():
            raise FloatingPointError("the embeddings are not finite")
        cuts = np.cumsum([0, *distributed.shard_sizes(len(scores), self._shards)])
        parts = list(product(range(len(labels)), map(slice, cuts, cuts[1:])))
        value, gradient, converged = 0.0, np.zeros_like(scores), True
        distances: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for (column, rows), (attribute, weight) in product(parts, self._settings.attributes.items()):
            given = labels[column][rows] if self._settings.given_label else None
            solved = self._penalty.solve(
                scores[rows, column], batch.groups[attribute][rows], given, batch.weights[rows]
            )
            value += weight * solved.value / len(parts)
            gradient[rows, column] += weight * solved.gradient / len(parts)
            converged &= solved.converged
            for group, distance in solved.by_group.items():
                distances[attribute][int(group)] += distance / len(parts)
        by_attribute = {name: dict(groups) for name, groups in distances.items()}
        return BatchPenalty(value, gradient, by_attribute, converged)
