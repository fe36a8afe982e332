"""The fairness penalty: how far each group's scores lie from the batch's."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from fairray.objective.distances import NOT_CONVERGED, ConvergenceWarning, Settings
from fairray.objective.problem import Floats, Integers, Problem, Samples, changes
from fairray.objective.tensors import Values, as_codes, as_tensor, as_weights, to_host, with_gradient


@dataclass(frozen=True)
class PenaltyResult:
    """`total` is differentiable, and is the sum of `by_group`, which lists the groups that are present."""

    total: torch.Tensor
    by_group: dict[int | str, float]
    converged: bool


@dataclass(frozen=True)
class SolvedPenalty:
    """The penalty and its gradient in the scores, on the host and outside any graph."""

    value: float
    gradient: Floats
    by_group: dict[int | str, float]
    converged: bool


class FairnessPenalty(nn.Module):
    """The sum over groups `a` of `d(batch, group a)`, as in FairCLIP (Luo et al., arXiv 2403.19949).

    Args:
        epsilon: Sinkhorn's regularisation, in units of the cost.
        standardize: centre and scale the scores by the batch's weighted mean and standard deviation,
            differentiably, so that shrinking all scores does not lower the penalty.
        distance: `sinkhorn`, `wasserstein` (exact W1), `kl`, `mmd_gaussian` or `mmd_laplacian` (squared MMD).
        cost: Sinkhorn's ground cost: `squared` is `(x - y)^2 / 2`, `absolute` is `|x - y|`.
        debiased: subtract Sinkhorn's self terms, so that equal distributions score zero.
        solver: `fast`, or `pot` for the dense reference solver.
        bandwidth: the kernel's width for `kl` and MMD.
    """

    def __init__(
        self,
        epsilon: float = 0.01,
        standardize: bool = True,
        *,
        distance: str = "sinkhorn",
        cost: str = "squared",
        debiased: bool = True,
        solver: str = "fast",
        bandwidth: float = 0.5,
    ) -> None:
        super().__init__()
        self.standardize = standardize
        self.settings = Settings(distance, epsilon, cost, debiased, solver, bandwidth)

    def extra_repr(self) -> str:
        return f"{self.settings}, standardize={self.standardize}"

    def forward(
        self, scores: Values, groups: Values, labels: Values | None = None, weights: Values | None = None
    ) -> torch.Tensor:
        """The penalty, as a 0-d tensor of at least float32. Warns if a solve did not converge.

        Args:
            scores: a number for each row.
            groups: integers or strings. A row whose group is unknown (negative, or None) counts in the
                batch but in no group.
            labels: if given, groups are compared within each label and the labels present are averaged.
                A row whose label is unknown counts only in the standardisation.
            weights: non-negative, on any scale; uniform by default.
        """
        result = self.measure(scores, groups, labels, weights)
        if not result.converged:
            warnings.warn(NOT_CONVERGED, ConvergenceWarning, stacklevel=2)
        return result.total

    def measure(
        self, scores: Values, groups: Values, labels: Values | None = None, weights: Values | None = None
    ) -> PenaltyResult:
        """Like calling the module, but gives each group's share and reports convergence without a warning."""
        tensor = as_tensor(scores, "scores")
        if tensor.ndim == 0 or tensor.shape[1:] not in ((), (1,)):
            raise ValueError(f"scores must have shape (rows,), not {tuple(tensor.shape)}")
        solved = self.solve(to_host(tensor, "scores").ravel(), groups, labels, weights)
        total = with_gradient(tensor, solved.value, solved.gradient)
        return PenaltyResult(total, solved.by_group, solved.converged)

    def solve(
        self, points: Floats, groups: Values, labels: Values | None = None, weights: Values | None = None
    ) -> SolvedPenalty:
        """The host's part of `measure`, for finite float64 scores."""
        count = len(points)
        group_codes, names = as_codes(groups, count, "groups")
        label_codes = np.zeros(count, np.intp) if labels is None else as_codes(labels, count, "labels")[0]
        masses = as_weights(weights, count, "weights")
        masses = masses / masses.sum()
        if not ((group_codes >= 0) & (label_codes >= 0) & (masses > 0)).any():
            return SolvedPenalty(0.0, np.zeros(count), {}, converged=True)

        if self.standardize:
            points, spread = _standardized(points, masses)
        samples, pairs, group_of_pair = _split(points, masses, group_codes, label_codes)
        solution = self.settings.solve(Problem(samples.measures, pairs))
        label_count = len(samples.measures) - len(pairs)
        gradient = samples.gradient(solution.slopes, count) / label_count
        if self.standardize:  # The chain rule through the mean and the spread.
            gradient = (gradient - masses * (gradient.sum() + points * (gradient * points).sum())) / spread

        shares = np.bincount(group_of_pair, solution.values) / label_count
        by_group = {names[code]: float(shares[code]) for code in sorted(set(group_of_pair.tolist()))}
        return SolvedPenalty(float(shares.sum()), gradient, by_group, solution.converged)


def _standardized(scores: Floats, masses: Floats) -> tuple[Floats, float]:
    # Measuring from one of the scores makes equal scores exactly zero, where a rounded mean would not.
    centred = scores - scores[masses.argmax()]
    centred -= (masses * centred).sum()
    spread = float(np.sqrt((masses * centred * centred).sum())) or 1.0
    return centred / spread, spread


def _split(
    scores: Floats, masses: Floats, groups: Integers, labels: Integers
) -> tuple[Samples, list[tuple[int, int]], Integers]:
    """A measure for each label, then one for each group within a label, paired with that label's."""
    order = scores.argsort()
    rows = order[((labels >= 0) & (masses > 0))[order]]
    grouped = rows[groups[rows] >= 0]
    label_count, group_count = labels.max() + 1, groups.max() + 1
    keys = np.concatenate([labels[rows], label_count + labels[grouped] * group_count + groups[grouped]])
    # Narrow keys get NumPy's radix sort.
    by_key = keys.astype(np.min_scalar_type(keys.max())).argsort(kind="stable")
    keys = keys[by_key]
    is_new = changes(keys)
    samples = Samples.collect(scores, masses, np.concatenate([rows, grouped])[by_key], is_new.cumsum() - 1)

    present = keys[is_new]
    first_group = int(present.searchsorted(label_count))
    label_of_pair, group_of_pair = np.divmod(present[first_group:] - label_count, group_count)
    batches = present.searchsorted(np.asarray(label_of_pair))
    return samples, [(int(batch), first_group + index) for index, batch in enumerate(batches)], group_of_pair
