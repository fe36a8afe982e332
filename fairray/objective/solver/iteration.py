"""Sinkhorn's iteration between measures on the line, started from the matching of quantiles.

Sinkhorn's step moves mass between near neighbours, and is slow to move it far. So each step also tilts the
potential, at every gap, by the surplus on one side over the mass that a unit of tilt would send across.
Together they stand in for Newton's step, with no system to solve.

Arrays are as in `gibbs`, and any weight may be zero. Only a `tolerance` makes a function read their values.
"""

from typing import NamedTuple

from fairray.objective.arrays import Array, library_of, row_sums
from fairray.objective.solver.gibbs import Kernel

CROSS_STEPS = 16
# The steps at which the flow across each gap is measured anew, and the first that is likely to be the last.
MEASURED_STEPS, FIRST_CHECK = (0, 1, 3, 6, 10), 6
# Across a gap with less flow than this, the surplus is rounding.
LEAST_FLOW = 1e-9
# Flows are measured as if no gap were longer, so that an outlier does not drown those of the others.
LONGEST_GAP = 1e3
# Cumulative masses that differ by less than this are equal.
ROUNDING = 1e-11
# A larger change of a potential could give weight to entries that `gibbs.LOG_LIMIT` has cut off.
MAX_CORRECTION = 120.0
# The Jacobian of the symmetric iteration has its eigenvalues between 1 and 2. These are Polyak's step and
# momentum for that range, with which the error falls sixfold a step.
SELF_STEP, SELF_MOMENTUM = 4 / (1 + 2**0.5) ** 2, ((2**0.5 - 1) / (2**0.5 + 1)) ** 2


class Side(NamedTuple):
    """For each point of one measure in a plan: its potential, and what `Kernel.slopes` gives."""

    potential: Array
    slope: Array
    variance: Array


def start(kind: type[Kernel], x: Array, p: Array, y: Array, q: Array) -> tuple[Array, Array, Array]:
    """The potentials f and g of the matching of quantiles, and the gap after each y that has mass.

    Two neighbours in y share the mass of one x, which fixes the difference of their potentials. It is shifted
    so that they share it in the right ratio, which makes the start exact when points are far apart.
    """
    xp = library_of(x)
    x, y = xp.broadcast_to(x, p.shape).reshape(-1), xp.broadcast_to(y, q.shape).reshape(-1)
    p_levels, q_levels = p.cumsum(2), q.cumsum(2)
    # Each pair's levels are lifted above those of the pair before, so that one search serves them all.
    lifts = 2 * xp.arange(p.shape[0] * p.shape[1], device=p.device).reshape(*p.shape[:2], 1)
    x_levels, y_levels = (p_levels + lifts).reshape(-1), (q_levels + lifts).reshape(-1)

    def place(levels: Array, wanted: Array) -> Array:
        return xp.searchsorted(levels[:-1], wanted.clip(ROUNDING, 1 - ROUNDING) + lifts)

    following, shared = place(y_levels, q_levels + ROUNDING), place(x_levels, q_levels)
    gaps = (y[following] - y.reshape(q.shape)).clip(0, None) * (q > 0)
    centres, top = x[shared], p_levels.take(shared)
    bottom = top - p.take(shared)
    left = ((q_levels - bottom - ROUNDING) / q).clip(0, 1)
    right = ((top - q_levels - ROUNDING) / q.take(following)).clip(0, 1)
    above, below = x[place(x_levels, xp.stack([top + ROUNDING, bottom - ROUNDING]))]
    moves = y.reshape(q.shape) - (centres + xp.stack([centres, above, below])) / 2
    rises, least, most = kind.cost(moves + gaps) - kind.cost(moves)
    rises = xp.fmax(xp.fmin(rises - xp.log(left / right), most), least)
    # Summed outwards from the median, so that an outlier's huge potential costs the others no digits.
    upper = rises * (q_levels > 0.5)
    g = upper.cumsum(2) - upper - xp.flip(xp.flip(rises - upper, (2,)).cumsum(2), (2,))
    partners = place(y_levels, p_levels - p / 2)
    return kind.cost(x.reshape(p.shape) - y[partners]) - g.take(partners), g, gaps


def solve_cross(
    kernel: Kernel, p: Array, q: Array, gaps: Array, pace: tuple[float, float], tolerance: float | None = None
) -> tuple[Side, Side, Array]:
    """The sides of x and y, less the potentials in the kernel; and the mass that each pair misplaces.

    `pace` is the length of a step and its momentum.
    """
    length, momentum = pace
    xp, back, absent = library_of(q), kernel.transposed(), q == 0
    # A measure without rows gets some to sum over, which no mass is sent to.
    filled = q + (row_sums(q) == 0)
    ruler = (gaps := gaps.clip(None, LONGEST_GAP)).cumsum(2) - gaps
    correction = velocity = xp.zeros_like(q)
    for step in range(CROSS_STEPS + 1):
        scales = filled * (factors := xp.exp(correction))
        row_scales = p / (sums := kernel.sums(scales))
        ratios = xp.where(absent, 1.0, back.sums(row_scales) * factors)
        surplus = (marginal := q * ratios) - q
        if step == CROSS_STEPS or (
            tolerance and step >= FIRST_CHECK and abs(surplus).sum(2).max() < tolerance
        ):
            break
        if step in MEASURED_STEPS:
            targets = kernel.sums(scales * ruler) / sums
            flows = (back.sums(row_scales * targets) * scales - marginal * ruler).cumsum(2)
            resistances = gaps / (abs(flows) + LEAST_FLOW)
        # The flow grows exponentially with the tilt, so a long step is shortened to its logarithm.
        tilts = xp.asinh(surplus.cumsum(2) * resistances)
        velocity = momentum * velocity + length * (tilts.cumsum(2) - tilts - xp.log(ratios))
        correction = correction + velocity
    return (
        Side(-xp.log(sums), *kernel.slopes(scales, sums)),
        Side(correction, *back.slopes(row_scales, xp.where(absent, 1.0, ratios / factors))),
        xp.where(xp.amax(abs(correction), 2) < MAX_CORRECTION, abs(surplus).sum(2), xp.inf),
    )


def solve_self(
    kind: type[Kernel], x: Array, p: Array, steps: int, tolerance: float | None = None
) -> tuple[Side, Array]:
    """Either side of the plan from a measure to itself, and the mass that it misplaces."""
    xp, absent = library_of(x), p == 0
    kernel = kind(x, x, *[xp.zeros_like(x)] * 2)
    potential, velocity = -0.5 * xp.log(kernel.sums(p) + absent), 0.0
    for _ in range(steps):
        potential = potential + velocity
        sums = kernel.sums(scales := p * xp.exp(potential)) + absent
        residual = potential + xp.log(sums)
        if tolerance and abs(residual[~absent]).max() < tolerance:
            break
        velocity = SELF_MOMENTUM * velocity - SELF_STEP * residual
    # Half the residual makes the value's error second order.
    return Side(potential - residual / 2, *kernel.slopes(scales, sums)), abs(p * residual).sum(2)
