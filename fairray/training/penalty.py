"""The penalty as a job sets it up: on which attributes, given what, over which rows, and solved where."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
from torch import Tensor

from fairray.config import Job
from fairray.objective import FairnessPenalty, distributed
from fairray.objective.penalty import Cases
from fairray.objective.solver import device as device_solver
from fairray.objective.tensors import send
from fairray.training.device import HostCopy, Replayed, Stopwatch

# On a CPU nothing waits for the host, whose solver is then the faster.
SOLVING_DEVICES = ("cuda",)
# Cases times the square of the batch. The device's solver then holds a few matrices of 134 MB.
MAX_DEVICE_ENTRIES = 2**24


@dataclass(frozen=True)
class BatchPenalty:
    """`distances` are by attribute and group, before the attributes' weights."""

    value: float
    distances: dict[str, dict[int, float]]
    converged: bool


@dataclass(frozen=True)
class PendingPenalty:
    """A batch's penalty, whose gradient is needed sooner than its value."""

    scores: Tensor
    gradient: Tensor
    # It may wait for the device. Unlike this object, it holds no graph.
    read: Callable[[], BatchPenalty]

    def gradient_only(self) -> Tensor:
        """A zero that has the penalty's gradient."""
        return ((self.scores - self.scores.detach()) * self.gradient.to(self.scores.dtype)).sum()


class JobPenalty:
    """Summed over weighted attributes; averaged over the columns of scores, and any shards.

    It has a case for each column, shard and attribute, in that order.
    """

    def __init__(self, job: Job) -> None:
        self._settings = settings = job.fairness
        self._shards = job.cluster.workers if settings.scope == "shard" else 1
        keys = {"epsilon", "standardize", "distance", "cost", "debiased", "bandwidth"}
        solver = "pot" if settings.solver == "pot" else "fast"
        self._on_host = FairnessPenalty(**settings.model_dump(include=keys), solver=solver)
        self._on_device = Replayed(
            partial(
                device_solver.solve, **settings.model_dump(include={"epsilon", "standardize", "debiased"})
            )
        )

    def cases(self, labels: list[np.ndarray], groups: Mapping[str, np.ndarray], weights: np.ndarray) -> Cases:
        """`labels` are those of each column."""
        settings, shards = self._settings, np.arange(self._shards)
        masses = weights * (
            shards.repeat(distributed.shard_sizes(len(weights), self._shards)) == shards[:, None]
        )
        given = labels if settings.given_label else np.zeros((len(labels), len(weights)))
        each = product(
            given, masses / masses.sum(axis=1, keepdims=True), map(groups.get, settings.attributes)
        )
        of_labels, of_masses, of_groups = zip(*each, strict=True)
        return Cases(np.array(of_groups, np.intp), np.array(of_labels, np.intp), np.array(of_masses))

    def solve(self, cases: Cases, scores: np.ndarray) -> tuple[BatchPenalty, np.ndarray]:
        """On the host, with its gradient in the scores."""
        if not np.isfinite(scores).all():
            raise FloatingPointError("the embeddings are not finite")
        weights = self._weights(cases)
        solved = self._on_host.solve_cases(scores.T.repeat(len(weights), axis=0), cases)
        gradient = weights @ solved.gradients.reshape(scores.shape[1], -1, len(scores))
        return self._summary(solved.shares, weights, solved.converged), gradient.T / scores.shape[1]

    def start(self, cases: Cases, scores: Tensor, stopwatch: Stopwatch) -> PendingPenalty:
        """On the scores' device if its solver applies, and else on the host."""
        kind = (self._settings.distance, self._settings.cost, self._settings.solver)
        stopwatch.lap("loss")
        if (
            scores.device.type in SOLVING_DEVICES
            and kind == ("sinkhorn", "squared", "fast")
            and cases.masses.size * len(scores) <= MAX_DEVICE_ENTRIES
        ):
            pending = self._start_on_device(cases, scores)
        else:
            penalty, gradient = self.solve(cases, HostCopy(scores).wait())
            pending = PendingPenalty(scores, send(gradient, scores.device), lambda: penalty)
        stopwatch.lap("penalty")
        return pending

    def _start_on_device(self, cases: Cases, scores: Tensor) -> PendingPenalty:
        (rows, columns), weights = scores.shape, self._weights(cases)
        solved = self._on_device(
            scores.detach().double().T[:, None].expand(-1, len(weights), -1).reshape(-1, rows),
            *(send(of, scores.device) for of in (cases.groups, cases.labels, cases.masses)),
            # Every batch holds every group, but perhaps no case of a finding.
            group_count=max(int(cases.groups.max()) + 1, 1),
            label_count=max(int(cases.labels.max()) + 1, 1 + self._settings.given_label),
        )
        gradient = send(weights / columns, scores.device) @ solved.gradients.view(columns, -1, rows)
        shares, converged = HostCopy(solved.shares), HostCopy(solved.converged)
        return PendingPenalty(
            scores, gradient.T, lambda: self._summary(shares.wait(), weights, bool(converged.wait()))
        )

    def _weights(self, cases: Cases) -> np.ndarray:
        """Those of one column's cases."""
        weights = np.array(list(self._settings.attributes.values()))
        if self._settings.over_groups == "mean":
            counts = [np.count_nonzero(np.bincount(of + 1)[1:]) for of in cases.groups[: len(weights)]]
            weights = weights / np.maximum(counts, 1)
        return np.tile(weights, self._shards) / self._shards

    def _summary(self, shares: np.ndarray, weights: np.ndarray, converged: bool) -> BatchPenalty:
        attributes = self._settings.attributes
        shares = shares.reshape(len(shares) // len(attributes), len(attributes), -1)
        means, present = np.nansum(shares, axis=0) / len(shares), ~np.isnan(shares).all(axis=0)
        distances = {
            name: {group: float(of[group]) for group in np.flatnonzero(has).tolist()}
            for name, of, has in zip(attributes, means, present, strict=True)
            if has.any()
        }
        value = np.tile(means.sum(axis=1), self._shards) @ weights
        return BatchPenalty(float(value), distances, converged)
