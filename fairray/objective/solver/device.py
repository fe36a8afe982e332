"""The penalty in torch, with shapes and step counts that no score changes, so that a GPU never waits for it.

All of a case's measures lie on its sorted scores, with no mass at the rows of other groups and labels. A row
is in one group, so one matrix holds the kernels of all the case's pairs.
"""

import math

import torch
from torch import Tensor

from fairray.objective.arrays import row_sums, standardized
from fairray.objective.problem import SolvedPenalties
from fairray.objective.solver.gibbs import SquaredCost
from fairray.objective.solver.iteration import limits, solve_cross, solve_self, start

SELF_STEPS = 8
# With a fixed number of steps the slowest pair counts, which asks for more momentum than on the host.
PACE = (0.9, 0.15)
# Of misplaced mass, which is about the relative error of the gradient. Most pairs end far below it.
TOLERANCE = 1e-3


def solve(
    scores: Tensor,
    groups: Tensor,
    labels: Tensor,
    masses: Tensor,
    *,
    group_count: int,
    label_count: int,
    epsilon: float,
    standardize: bool,
    debiased: bool,
) -> SolvedPenalties:
    """The arguments are by case and row, as in `Cases`; scores and masses are float64."""
    scores, to_given_scores = standardized(scores, masses, scale=standardize)
    x, order = (scores[:, None] / math.sqrt(epsilon)).sort(dim=2, stable=True)
    groups, labels, masses = (column[:, None].gather(2, order) for column in (groups, labels, masses))
    pair_of_row = labels * group_count + groups.clamp(min=0)
    pairs = torch.arange(label_count * group_count, device=x.device)[:, None]
    wholes = _normalized(masses * (labels == pairs[:label_count]))
    q = _normalized(masses * ((pair_of_row == pairs) & (groups >= 0)))

    def for_each_group(of_labels: Tensor) -> Tensor:
        return of_labels[:, :, None].expand(-1, -1, group_count, -1).flatten(1, 2)

    present = row_sums(q) > 0
    p, pair_of_row = for_each_group(wholes) * present, pair_of_row.clamp(min=0)
    f, g, gaps = start(cost := SquaredCost(), x, p, x, q)
    f_by_row = f.gather(1, pair_of_row.mT.expand(-1, -1, x.shape[2]))
    kernel = cost.kernel(x, x, f_by_row, g.gather(1, pair_of_row), math.inf)
    whole, group, errors = solve_cross(kernel, p, q, gaps, PACE, limits())
    values = p * (f + whole.potential) + q * (g + group.potential)
    slopes, error = p * whole.slope + q * group.slope, errors.amax()
    if debiased:
        own, errors = solve_self(cost, x, torch.cat([wholes, q], dim=1), SELF_STEPS, 0.0)
        for total, part in (values, own.potential), (slopes, own.slope):
            total -= p * for_each_group(part[:, :label_count]) + q * part[:, label_count:]
        error = error.maximum(errors.amax())

    labels_present = (wholes.sum(dim=2) > 0).sum(dim=1, keepdim=True).clamp(min=1)
    gradients = torch.empty_like(scores).scatter_(1, order[:, 0], math.sqrt(epsilon) * slopes.sum(dim=1))
    shares = epsilon * values.unflatten(1, (label_count, group_count)).sum(dim=(1, 3)) / labels_present
    shares = shares.where(present.view(-1, label_count, group_count).any(dim=1), torch.nan)
    return SolvedPenalties(shares, to_given_scores(gradients / labels_present), error < TOLERANCE)


def _normalized(weights: Tensor) -> Tensor:
    """A measure without rows keeps its zeros."""
    return weights / row_sums(weights).clamp(min=1e-300)
