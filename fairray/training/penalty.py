"""The penalty as a job sets it up: on which attributes, given what, and over which rows."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np

from fairray.config import Job
from fairray.objective import FairnessPenalty, distributed


@dataclass(frozen=True)
class BatchPenalty:
    """`gradient` is in the scores. `distances` are by attribute and group, before the attributes' weights."""

    value: float
    gradient: np.ndarray
    distances: dict[str, dict[int, float]]
    converged: bool


class JobPenalty:
    def __init__(self, job: Job) -> None:
        self._settings = job.fairness
        self._shards = job.cluster.workers if job.fairness.scope == "shard" else 1
        solver_keys = {"epsilon", "standardize", "distance", "cost", "debiased", "solver", "bandwidth"}
        self._penalty = FairnessPenalty(**job.fairness.model_dump(include=solver_keys))

    def solve(
        self,
        labels: list[np.ndarray],
        groups: Mapping[str, np.ndarray],
        weights: np.ndarray,
        scores: np.ndarray,
    ) -> BatchPenalty:
        """Summed over groups and weighted attributes; averaged over the columns of scores, and any shards."""
        if not np.isfinite(scores).all():
            raise FloatingPointError("the embeddings are not finite")
        cuts = np.cumsum([0, *distributed.shard_sizes(len(scores), self._shards)])
        parts = list(product(range(len(labels)), map(slice, cuts, cuts[1:])))
        value, gradient, converged = 0.0, np.zeros_like(scores), True
        distances: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for (column, rows), (attribute, weight) in product(parts, self._settings.attributes.items()):
            given = labels[column][rows] if self._settings.given_label else None
            solved = self._penalty.solve(scores[rows, column], groups[attribute][rows], given, weights[rows])
            value += weight * solved.value / len(parts)
            gradient[rows, column] += weight * solved.gradient / len(parts)
            converged &= solved.converged
            for group, distance in solved.by_group.items():
                distances[attribute][int(group)] += distance / len(parts)
        by_attribute = {name: dict(of) for name, of in distances.items()}
        return BatchPenalty(value, gradient, by_attribute, converged)
