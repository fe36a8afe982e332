"""Finds the counterflows by a primal-dual interior-point method, with Mehrotra's centring.

Under a small epsilon most counterflows are like `exp(-10000)`. Newton's method would creep towards
them, whereas a barrier leaves them at a harmless size after a few steps.
"""

import numpy as np
from scipy.linalg import lapack

from fairray.objective.absolute.chain import Chain
from fairray.objective.absolute.flows import Flows, turns
from fairray.objective.problem import Floats

MAX_STEPS = 100
# Of the barrier, in units of epsilon; and of the total mass that one more step would move.
BARRIER_TOLERANCE, STEP_TOLERANCE = 1e-11, 1e-8
FIRST_BARRIER, LAST_BARRIER = 0.3, 1e-14
TO_BOUNDARY = 0.999


def solve_flows(chain: Chain) -> Flows:
    # The rows of `amounts` must stay positive: each gap's counterflow, each node's to_right and to_left.
    amounts = np.stack([np.minimum(chain.rightward, chain.leftward), chain.to_right, chain.to_left])
    net = chain.rightward - chain.leftward
    net_right, net_left = np.maximum(net, 0.0), np.maximum(-net, 0.0)
    # With no source or no sink on one side, nothing is left to choose; those entries hold a placeholder.
    is_free = amounts > 0
    is_free[1:] = is_free[1] & is_free[2]
    if not is_free[0].any():
        return Flows(chain, chain.rightward, chain.leftward, chain.to_right, chain.to_left, converged=True)
    amounts = np.where(is_free, _start(chain, amounts, net_right, net_left), 1.0)
    open_gaps, signs = 1.0 * is_free[0], chain.signs * is_free[1]
    bends, lengths = turns(chain) * open_gaps, 2 * chain.gaps * open_gaps
    couplings = -open_gaps[:-1] * open_gaps[1:]
    # Equal for every entry of a pair: scaled by mass instead, light nodes would block each step.
    scales = np.repeat(1 / chain.sizes, chain.sizes) * is_free
    total_scale = scales.sum()
    prices = FIRST_BARRIER * scales / amounts

    converged = False
    for _ in range(MAX_STEPS):
        inverses = 1 / amounts
        right, left = amounts[0] + net_right, amounts[0] + net_left
        slope = lengths + bends * np.log(right / left) + _onto_gaps(signs * np.log(amounts[1] * inverses[2]))
        stiffness = ((1 + prices[1]) * inverses[1] + (1 + prices[2]) * inverses[2]) * is_free[1]
        diagonal = stiffness + prices[0] * inverses[0] + bends * (1 / right - 1 / left)
        diagonal[:-1] += stiffness[1:]
        *factors, failure = lapack.dpttrf(np.where(is_free[0], diagonal, 1.0), stiffness[1:] * couplings)
        if failure:
            break

        # A first step with no barrier shows how far the barrier can be lowered.
        step = _spread(lapack.dpttrs(*factors, -slope * open_gaps)[0], signs)
        ratios = step * inverses
        products = prices * amounts
        barrier = products.sum() / total_scale
        if barrier < BARRIER_TOLERANCE and np.abs(step[1]).sum() < STEP_TOLERANCE:
            converged = True
            break
        primal, dual = 1 / max(1.0, -ratios.min()), 1 / max(1.0, 1 + ratios.max())
        reached = (products * (1 + primal * ratios) * (1 - dual - dual * ratios)).sum() / total_scale
        target = max(barrier * min((reached / barrier) ** 3, 0.5), LAST_BARRIER)
        pushes = (target * scales + primal * dual * products * ratios * (1 + ratios)) * inverses

        force = pushes[0] + _onto_gaps(signs * (pushes[1] - pushes[2])) - slope
        step = _spread(lapack.dpttrs(*factors, force * open_gaps)[0], signs)
        ratios = step * inverses
        price_step = pushes - prices * (1 + ratios)
        amounts += step * _length(ratios)
        prices += price_step * _length(price_step / (prices + 1e-300))

    counterflow = amounts[0] * open_gaps
    to_right, to_left = np.where(is_free[1], amounts[1:], (chain.to_right, chain.to_left))
    return Flows(chain, counterflow + net_right, counterflow + net_left, to_right, to_left, converged)


def _start(chain: Chain, independent: Floats, net_right: Floats, net_left: Floats) -> Floats:
    """The plan with no counterflow, mixed with as much of the independent plan as costs about epsilon."""
    share = 1 / (1 + (chain.gaps * independent[0]).sum())
    parts = np.abs(np.diff(np.stack([net_right, net_left]), prepend=0.0))
    amounts = share * independent
    amounts[1:] += (1 - share) * chain.masses * parts / np.maximum(parts.sum(axis=0), 1e-300)
    return amounts


def _spread(counterflow_step: Floats, signs: Floats) -> Floats:
    """What a change of the counterflows does to all three rows of amounts."""
    step = np.empty((3, len(signs)))
    step[0] = step[1] = counterflow_step
    step[1, 1:] -= counterflow_step[:-1]
    step[1] *= signs
    np.negative(step[1], out=step[2])
    return step


def _onto_gaps(at_nodes: Floats) -> Floats:
    """The transpose of that difference; it overwrites its argument."""
    at_nodes[:-1] -= at_nodes[1:]
    return at_nodes


def _length(ratios: Floats) -> float:
    """The longest step, up to 1, that leaves every entry positive."""
    return TO_BOUNDARY / max(TO_BOUNDARY, -ratios.min())
