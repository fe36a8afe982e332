"""Sinkhorn's iteration between measures on the line, started from the matching of quantiles.

Sinkhorn's step moves mass between near neighbours, and is slow to move it far. So each step also tilts the
potential, at every gap, by the surplus on one side over the mass that a unit of tilt would send across.
Together they stand in for Newton's step, with no system to solve.

The host compiles these functions, and a GPU runs them in torch: see `vectors`. Only a tolerance above zero
makes one branch on the values of an array.
"""

import math
from typing import NamedTuple

from fairray.objective.arrays import Array
from fairray.objective.compiler import compilable
from fairray.objective.solver import vectors
from fairray.objective.solver.gibbs import Cost, Kernel, cost_of, kernel_of, slopes_of, sums_of, transposed
from fairray.objective.solver.vectors import clip, cumsum, exp, log, one_where, take, total_size

CROSS_STEPS = 16
# The steps at which the flow across each gap is measured anew, and the first that is likely to be the last.
MEASURED_STEPS, FIRST_CHECK = (0, 1, 3, 6, 10), 6
# Across a gap with less flow than this, the surplus is rounding.
LEAST_FLOW = 1e-9
# Flows are measured as if no gap were longer, so that an outlier does not drown those of the others.
LONGEST_GAP = 1e3
# Cumulative masses that differ by less than this are equal.
ROUNDING = 1e-11
# A larger change of a potential could give weight to entries that `band.LOG_LIMIT` has cut off.
MAX_CORRECTION = 120.0
# The Jacobian of the symmetric iteration has its eigenvalues between 1 and 2. These are Polyak's step and
# momentum for that range, with which the error falls sixfold a step.
SELF_STEP, SELF_MOMENTUM = 4 / (1 + 2**0.5) ** 2, ((2**0.5 - 1) / (2**0.5 + 1)) ** 2


class Side(NamedTuple):
    """For each point of one measure in a plan: its potential, and what `Kernel.slopes` gives."""

    potential: Array
    slope: Array
    variance: Array


class Limits(NamedTuple):
    """When a round of `solve_cross` ends, and the largest correction that it is trusted with."""

    tolerance: float
    steps: int
    correction: float


def limits(tolerance: float = 0.0) -> Limits:
    return Limits(tolerance, CROSS_STEPS, MAX_CORRECTION)


@compilable
def start(cost: Cost, x: Array, p: Array, y: Array, q: Array) -> tuple[Array, Array, Array]:
    """The potentials f and g of the matching of quantiles, and the gap after each y that has mass.

    Two neighbours in y share the mass of one x, which fixes the difference of their potentials. It is shifted
    so that they share it in the right ratio, which makes the start exact when points are far apart.
    """
    p_levels, q_levels = cumsum(p), cumsum(q)
    following, shared = _place(q_levels, q_levels + ROUNDING), _place(p_levels, q_levels)
    gaps = clip((take(y, following) - y) * (q > 0), 0.0, math.inf)
    centres, top = take(x, shared), take(p_levels, shared)
    bottom = top - take(p, shared)
    left = clip((q_levels - bottom - ROUNDING) / q, 0.0, 1.0)
    right = clip((top - q_levels - ROUNDING) / take(q, following), 0.0, 1.0)
    above, below = take(x, _place(p_levels, top + ROUNDING)), take(x, _place(p_levels, bottom - ROUNDING))
    rises = vectors.between(
        _rises(cost, y, gaps, centres, centres) - log(left / right),
        _rises(cost, y, gaps, centres, above),
        _rises(cost, y, gaps, centres, below),
    )
    # Summed outwards from the median, so that an outlier's huge potential costs the others no digits.
    upper = rises * (q_levels > 0.5)
    g = cumsum(upper) - upper - vectors.cumsum_from_end(rises - upper)
    partners = _place(q_levels, p_levels - p / 2)
    return cost_of(cost, x - take(y, partners)) - take(g, partners), g, gaps


@compilable
def _place(levels: Array, wanted: Array) -> Array:
    """The point with mass at each wanted quantile."""
    return vectors.search(levels, clip(wanted, ROUNDING, 1 - ROUNDING))


@compilable
def _rises(cost: Cost, y: Array, gaps: Array, first: Array, second: Array) -> Array:
    """How much more it costs to reach the far side of each gap, from midway between two x."""
    moves = y - (first + second) / 2
    return cost_of(cost, moves + gaps) - cost_of(cost, moves)


@compilable
def solve_cross(
    kernel: Kernel, p: Array, q: Array, gaps: Array, pace: tuple[float, float], limits: Limits
) -> tuple[Side, Side, Array]:
    """The sides of x and y, less the potentials in the kernel; and the mass that each pair misplaces.

    `pace` is the length of a step and its momentum.
    """
    length, momentum = pace
    back, absent = transposed(kernel), q == 0
    # A measure without rows gets some to sum over, which no mass is sent to.
    filled = q + (vectors.total(q) == 0)
    gaps = clip(gaps, 0.0, LONGEST_GAP)
    ruler = cumsum(gaps) - gaps
    correction = velocity = resistances = vectors.zeros_like(q)
    for step in range(limits.steps + 1):
        factors = exp(correction)
        scales = filled * factors
        sums = sums_of(kernel, scales)
        row_scales = p / sums
        back_sums = sums_of(back, row_scales)
        ratios = one_where(back_sums * factors, absent)
        surplus = q * ratios - q
        if step == limits.steps or (
            limits.tolerance > 0 and step >= FIRST_CHECK and total_size(surplus) < limits.tolerance
        ):
            break
        if step in MEASURED_STEPS:
            targets = row_scales * (sums_of(kernel, scales * ruler) / sums)
            flows = cumsum(sums_of(back, targets) * scales - q * ratios * ruler)
            resistances = gaps / (vectors.absolute(flows) + LEAST_FLOW)
        # The flow grows exponentially with the tilt, so a long step is shortened to its logarithm.
        tilts = vectors.asinh(cumsum(surplus) * resistances)
        velocity = momentum * velocity + length * (cumsum(tilts) - tilts - log(ratios))
        correction = correction + velocity
    x_slopes, x_variances = slopes_of(kernel, scales, sums)
    y_slopes, y_variances = slopes_of(back, row_scales, one_where(back_sums, absent))
    return (
        Side(-log(sums), x_slopes, x_variances),
        Side(correction, y_slopes, y_variances),
        vectors.infinite_unless(total_size(surplus), vectors.all_within(correction, limits.correction)),
    )


@compilable
def solve_self(cost: Cost, x: Array, p: Array, steps: int, tolerance: float) -> tuple[Side, Array]:
    """Either side of the plan from a measure to itself, and the mass that it misplaces."""
    absent, velocity = p == 0, vectors.zeros_like(x)
    # No potential exceeds half the log of 1 / weight, so what this depth leaves out never counts.
    kernel = kernel_of(cost, x, x, velocity, velocity, cost.depth)
    potential = -0.5 * log(one_where(sums_of(kernel, p), absent))
    for _ in range(steps):
        potential = potential + velocity
        scales = p * exp(potential)
        sums = one_where(sums_of(kernel, scales), absent)
        residual = potential + log(sums)
        if tolerance > 0 and vectors.all_within(residual, tolerance):
            break
        velocity = SELF_MOMENTUM * velocity - SELF_STEP * residual
    slopes, variances = slopes_of(kernel, scales, sums)
    # Half the residual makes the value's error second order.
    return Side(potential - residual / 2, slopes, variances), total_size(p * residual)
