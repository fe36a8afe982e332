"""The penalty as a job sets it up: which scores, which attributes, and over which rows."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from torch import Tensor

from fairray import distributed
from fairray.config import Job
from fairray.objective import FairnessPenalty
from fairray.objective.zero_shot import decision_margins
from fairray.training.batches import Batch


@dataclass(frozen=True)
class BatchPenalty:
    """`distances` are by attribute and group code, before the attributes' weights."""

    total: Tensor
    distances: dict[str, dict[int, float]]
    converged: bool


class FairnessTerm:
    def __init__(self, job: Job) -> None:
        self._settings = job.fairness
        self._shards = job.cluster.workers if job.fairness.scope == "shard" else 1
        solver_keys = {"epsilon", "standardize", "distance", "cost", "debiased", "solver", "bandwidth"}
        self._penalty = FairnessPenalty(**job.fairness.model_dump(include=solver_keys))

    def __call__(self, images: Tensor, texts: Tensor, classes: Tensor, batch: Batch) -> BatchPenalty:
        """Summed over groups and weighted attributes; averaged over classes, and over shards if any."""
        cuts = np.cumsum([0, *distributed.shard_sizes(len(images), self._shards)])
        shards = list(map(slice, cuts, cuts[1:]))
        parts = list(product(self._scores(images, texts, classes, batch.labels), shards))
        total, converged = images.new_zeros(()), True
        distances: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for ((scores, labels), rows), (attribute, weight) in product(
            parts, self._settings.attributes.items()
        ):
            given = labels[rows] if self._settings.given_label else None
            result = self._penalty.measure(
                scores[rows], batch.groups[attribute][rows], given, batch.weights[rows]
            )
            total = total + weight * result.total / len(parts)
            converged &= result.converged
            for group, distance in result.by_group.items():
                distances[attribute][int(group)] += distance / len(parts)
        return BatchPenalty(total, {name: dict(groups) for name, groups in distances.items()}, converged)

    def _scores(
        self, images: Tensor, texts: Tensor, classes: Tensor, labels: np.ndarray
    ) -> Iterator[tuple[Tensor, np.ndarray]]:
        if self._settings.score == "pair":
            yield (images * texts).sum(dim=1), labels
            return
        margins = decision_margins(images @ classes.T)
        # One class against the rest; of two, either margin is the other's negative.
        for code in [1] if len(classes) == 2 else range(len(classes)):
            yield margins[:, code], np.where(labels < 0, -1, labels == code)
