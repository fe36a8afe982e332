"""The fairness penalty: how far each group's scores lie from the batch's."""

import math
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from fairray.objective.arrays import standardized
from fairray.objective.distances import NOT_CONVERGED, ConvergenceWarning, Settings
from fairray.objective.problem import Floats, Integers, Problem, SolvedPenalties
from fairray.objective.samples import split
from fairray.objective.tensors import Values, as_codes, as_tensor, as_weights, to_host, with_gradient


@dataclass(frozen=True)
class PenaltyResult:
    """`total` is differentiable, and is the sum of `by_group`, which lists the groups that are present."""

    total: torch.Tensor
    by_group: dict[int | str, float]
    converged: bool


@dataclass(frozen=True)
class Cases:
    """Penalties to solve at once, such as one for each finding and attribute. Each array has a row for each.

    Groups and labels are numbered from 0, and are -1 where unknown. A case's masses add up to 1.
    """

    groups: Integers
    labels: Integers
    masses: Floats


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
        points = to_host(tensor, "scores").ravel()
        count = len(points)
        group_codes, names = as_codes(groups, count, "groups")
        label_codes = np.zeros(count, np.intp) if labels is None else as_codes(labels, count, "labels")[0]
        masses = as_weights(weights, count, "weights")
        case = Cases(group_codes[None], label_codes[None], masses[None] / masses.sum())
        solved = self.solve_cases(points[None], case)
        shares = zip(names, solved.shares[0].tolist(), strict=True)
        by_group = {name: share for name, share in shares if not math.isnan(share)}
        total = with_gradient(tensor, math.fsum(by_group.values()), solved.gradients[0])
        return PenaltyResult(total, by_group, solved.converged)

    def solve_cases(self, points: Floats, cases: Cases) -> SolvedPenalties:
        """On the host and outside any graph, for a row of finite float64 scores for each case."""
        group_count = max(int(cases.groups.max()) + 1, 0)
        shares = np.full((len(points), group_count), np.nan)
        scores, to_given_scores = standardized(points, cases.masses, scale=self.standardize)
        samples, pairs, slots, label_counts = split(
            scores, cases.masses, cases.groups, cases.labels, group_count
        )
        if not len(pairs):
            return SolvedPenalties(shares, np.zeros_like(points), converged=True)

        solution = self.settings.solve(Problem(samples.measures, pairs))
        slopes = samples.gradient(solution.slopes).reshape(points.shape)
        slopes /= label_counts
        shares.put(slots, np.bincount(slots, solution.values)[slots])
        return SolvedPenalties(shares / label_counts, to_given_scores(slopes), solution.converged)
