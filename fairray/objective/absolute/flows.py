"""A plan described by its flows along a chain, and what follows from them."""

from dataclasses import dataclass

import numpy as np

from fairray.objective.absolute.chain import Chain
from fairray.objective.problem import Floats


@dataclass(frozen=True)
class Flows:
    """The fields mean what they do in `Chain`, for the best plan instead of the independent one."""

    chain: Chain
    rightward: Floats
    leftward: Floats
    to_right: Floats
    to_left: Floats
    converged: bool

    def cost_and_entropy(self) -> tuple[Floats, Floats]:
        """For each pair, the transport cost and `KL(plan || p (x) q)`."""
        chain = self.chain
        at_nodes = sum(part * _log(part / chain.masses) for part in (self.to_right, self.to_left))
        at_gaps = turns(chain) * (self.rightward * _log(self.rightward) - self.leftward * _log(self.leftward))
        return chain.totals(chain.gaps * (self.rightward + self.leftward)), chain.totals(at_nodes + at_gaps)

    def gradient(self) -> Floats:
        """The derivative in each node's position. Mass that stays at a tie pulls neither way."""
        chain = self.chain
        result = chain.signs * (self.to_left - self.to_right)
        ties = np.flatnonzero((chain.gaps[:-1] == 0) & (turns(chain)[:-1] < 0) & (self.rightward[:-1] > 0))
        staying = self.to_right[ties] * self.to_right[ties + 1] / self.rightward[ties]
        result[ties] += staying
        result[ties + 1] -= staying
        return result

    def potentials(self) -> Floats:
        """For a chain of one pair: f at sources and g at sinks, with `plan = p q exp(f + g - cost)`."""
        chain, is_source = self.chain, self.chain.signs > 0
        increments = np.zeros(len(chain.gaps) - 1)
        streams = ((self.rightward, self.to_right, 1), (self.leftward, self.to_left, -1))
        for flow, part, direction in streams:
            shares, crossing = chain.signs * _log(part / chain.masses), _log(flow[:-1])
            estimate = shares[1:] - shares[:-1] + crossing * (1.0 * is_source[:-1] - is_source[1:])
            # Both streams give the same increment, but one that has died away has lost its digits.
            increments += flow[:-1] * (estimate - direction * chain.gaps[:-1])
        increments /= (self.rightward + self.leftward)[:-1]
        return chain.signs * np.append(0.0, increments.cumsum())


def turns(chain: Chain) -> Floats:
    """For each gap: 1 from a sink to a source, -1 from a source to a sink, otherwise 0."""
    return np.append(chain.signs[1:] - chain.signs[:-1], 0.0) / 2


def _log(values: Floats) -> Floats:
    return np.log(np.maximum(values, 1e-300))
