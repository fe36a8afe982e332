"""Stands two nodes in for all the points of a short cell, and carries results back to the points."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fairray.objective.problem import Flags, Floats, Integers, Measures, changes

# Where the other measure has a gap D, the plan switches sides over a length of 1 / D.
# A cell may be this many such lengths wide.
MAX_SHARPNESS = 1.0
# A measure of at most so many points is not compressed.
EXACT_SIZE = 32
# Nodes for each point, above which compressing saves less than cutting and solving again would cost.
MOST_NODES = 0.7


@dataclass(frozen=True)
class Cells:
    """Runs of points, each replaced by the Gauss rule that keeps its mass, mean, variance and skew."""

    measures: Measures
    nodes: Measures
    starts: Integers
    sizes: Integers
    first_node: Integers
    last_node: Integers

    @classmethod
    def compress(cls, measures: Measures, cuts: Flags) -> Self:
        """`cuts` marks the first point of each cell."""
        points, weights = measures.points, measures.weights
        starts = np.flatnonzero(cuts)
        if len(starts) == len(points):
            return cls(measures, measures, starts, np.ones_like(starts), starts, starts)
        sizes = np.append(starts[1:], len(points)) - starts
        masses = np.add.reduceat(weights, starts)
        offsets = points - points[starts].repeat(sizes)
        means = np.add.reduceat(weights * offsets, starts) / masses
        offsets -= means.repeat(sizes)
        squares = weights * offsets * offsets
        variances = np.add.reduceat(squares, starts) / masses
        is_double = variances > 1e-24
        variances[~is_double] = 1.0
        # The nodes are the roots of t^2 - 2 lean t - variance; their product gives the smaller one stably.
        lean = np.add.reduceat(squares * offsets, starts) / (2 * masses * variances)
        far = np.abs(lean) + np.sqrt(lean * lean + variances)
        above = np.where(lean > 0, far, variances / far)
        below = variances / above
        last_node = (1 + is_double).cumsum() - 1
        first_node = last_node - is_double

        node_points, node_weights = np.empty((2, last_node[-1] + 1))
        node_points[last_node] = points[starts] + (means + above)
        node_weights[last_node] = masses * below / (above + below)
        node_points[first_node] = points[starts] + (means - below * is_double)
        node_weights[first_node] = masses * np.where(is_double, above / (above + below), 1.0)
        node_offsets = np.append(first_node, len(node_points))[starts.searchsorted(measures.offsets)]
        return cls(
            measures, Measures(node_points, node_weights, node_offsets), starts, sizes, first_node, last_node
        )

    def interpolate(self, values: Floats, derivatives: Floats) -> Floats:
        """At every point, the cubic with these values and derivatives at its cell's nodes."""
        if self.nodes is self.measures:
            return values
        first, last, nodes = self.first_node, self.last_node, self.nodes.points
        spans = nodes[last] - nodes[first]
        # Between closer nodes than this, differences are mostly rounding and a straight line will do.
        inverse = np.divide(1.0, spans, out=np.zeros_like(spans), where=spans > 1e-6)
        secants = (values[last] - values[first]) * inverse
        quadratic = (3 * secants - 2 * derivatives[first] - derivatives[last]) * inverse
        cubic = (derivatives[first] + derivatives[last] - 2 * secants) * inverse * inverse
        offsets = self.measures.points - nodes[first].repeat(self.sizes)
        result = cubic.repeat(self.sizes)
        for coefficient in (quadratic, derivatives[first], values[first]):
            result *= offsets
            result += coefficient.repeat(self.sizes)
        return result

    def further_cuts(self, solved: Integers, slopes: Floats, variances: Floats) -> Integers:
        """Points at which to cut the cells that proved too wide for the plans at these `solved` nodes."""
        if self.nodes is self.measures:
            return np.empty(0, dtype=np.intp)
        nodes, points = self.nodes.points, self.measures.points
        # How sharply the plans switch between each node and the one before: how far apart they send their
        # mass, or how widely either spreads its own.
        rises, images, spreads = np.zeros(len(nodes) + 1), nodes[solved] - slopes, 2 * np.sqrt(abs(variances))
        np.maximum.at(rises, solved[1:], np.maximum.reduce([np.diff(images), spreads[1:], spreads[:-1]]))
        rises[self.nodes.offsets] = 0.0
        first, last = self.first_node, self.last_node
        low, high = points[self.starts], points[self.starts + self.sizes - 1]
        # A switch midway to the next cell's node fades with distance, yet may reach this cell's edge.
        midpoints = np.concatenate([nodes[:1], (nodes[1:] + nodes[:-1]) / 2, nodes[-1:]])
        before, after = rises[first], rises[last + 1]
        before *= np.exp(-np.maximum(low - midpoints[first], 0) * before / 2)
        after *= np.exp(-np.maximum(midpoints[last + 1] - high, 0) * after / 2)
        sharpness = np.maximum.reduce([before, rises[last], after])
        excess = sharpness * (high - low) * (self.sizes > 2) / MAX_SHARPNESS
        if not (excess > 1).any():
            return np.empty(0, dtype=np.intp)
        # Cells near the limit are cut too, or the next solve would tip some of them over it.
        pieces = np.where(excess > 0.8, np.minimum(np.ceil(1.5 * excess), 8), 0.0)
        scales = (pieces * (1 - 1e-9) / np.maximum(high - low, 1e-300)).repeat(self.sizes)
        return np.flatnonzero(changes(np.floor((points - low.repeat(self.sizes)) * scales)))


def even_cuts(measures: Measures, width: float) -> Flags:
    """Cells of this width. A width of 0 keeps every point, as does a small measure."""
    cuts = changes(np.floor(measures.points / width) if width else measures.points)
    cuts |= (measures.sizes <= EXACT_SIZE).repeat(measures.sizes)
    cuts[measures.offsets[:-1]] = True
    # A cell of one point has one node, and any other two.
    node_count = 2 * np.count_nonzero(cuts) - np.count_nonzero(cuts[1:] & cuts[:-1])
    return np.ones_like(cuts) if node_count > MOST_NODES * len(cuts) else cuts
