"""Stands two nodes in for all the points of a short cell, and carries results back to the points."""

import math
from typing import NamedTuple

import numpy as np

from fairray.objective.compiler import compilable, compiled
from fairray.objective.problem import Flags, Floats, Integers
from fairray.objective.solver.vectors import total

# Where the other measure has a gap D, the plan switches sides over a length of 1 / D.
# A cell may be this many such lengths wide.
MAX_SHARPNESS = 1.0
# A measure of at most so many points is not compressed.
EXACT_SIZE = 32
# Nodes for each point, above which compressing saves less than cutting and solving again would cost.
MOST_NODES = 0.7


class Nodes(NamedTuple):
    """The compressed measures, laid out as `Measures`."""

    points: Floats
    weights: Floats
    offsets: Integers


class Cells(NamedTuple):
    """Each cell's first point and first node; and last, the number of points and of nodes."""

    starts: Integers
    first_nodes: Integers


@compiled
def in_units(points: Floats, weights: Floats, offsets: Integers, unit: float) -> tuple[Floats, float]:
    """The points in this unit, from the middle of the first measure; and a scale for their cells.

    The scale is 1, or the spread if that is less, as the distance lies in differences a cell would blur.
    """
    size, scaled, low, high = offsets[1], np.empty(len(points)), 0.0, 0.0
    middle = points[size // 2]
    for i in range(len(points)):
        scaled[i] = (points[i] - middle) / unit
    for k in range(len(offsets) - 1):
        low, high = min(low, scaled[offsets[k]]), max(high, scaled[offsets[k + 1] - 1])
    if high - low >= 16:
        return scaled, 1.0
    spread = max(math.sqrt(_moments(scaled[:size], weights[:size])[2]), (high - low) / 16)
    return scaled, spread if 0 < spread < 1 else 1.0


@compiled
def even_cuts(points: Floats, offsets: Integers, width: float) -> Flags:
    """The first point of each cell of this width. A width of 0 keeps every point, as does a small measure."""
    cuts, node_count = np.empty(len(points), np.bool_), 0
    for k in range(len(offsets) - 1):
        is_exact = width == 0 or offsets[k + 1] - offsets[k] <= EXACT_SIZE
        previous = math.nan
        for i in range(offsets[k], offsets[k + 1]):
            cell = np.floor(points[i] / width)
            cuts[i], previous = is_exact or cell != previous, cell
            # A cell of one point has one node, and any other two.
            node_count += cuts[i] or cuts[i - 1]
    if node_count > MOST_NODES * len(cuts):
        cuts[:] = True
    return cuts


@compiled
def compress(points: Floats, weights: Floats, offsets: Integers, cuts: Flags) -> tuple[Cells, Nodes]:
    """Replaces each cell by the Gauss rule that keeps its mass, mean, variance and skew."""
    starts, cell_count = np.empty(len(points) + 1, np.intp), 0
    for i in range(len(points)):
        starts[cell_count] = i
        cell_count += cuts[i]
    starts[cell_count] = len(points)
    first_nodes, node_offsets = np.empty(cell_count + 1, np.intp), np.empty(len(offsets), np.intp)
    nodes, masses, count, k = np.empty(2 * cell_count), np.empty(2 * cell_count), 0, 0
    for cell in range(cell_count):
        first, end, first_nodes[cell] = starts[cell], starts[cell + 1], count
        if first == offsets[k]:
            node_offsets[k], k = count, k + 1
        mass, mean, variance, third = weights[first], 0.0, 0.0, 0.0
        if end > first + 1:
            mass, mean, variance, third = _moments(points[first:end], weights[first:end])
        if variance > 1e-24:
            # The nodes are the roots of t^2 - 2 lean t - variance; their product gives the smaller stably.
            lean = third / (2 * variance)
            far = abs(lean) + math.sqrt(lean * lean + variance)
            above = far if lean > 0 else variance / far
            below = variance / above
            nodes[count], masses[count] = points[first] + (mean - below), mass * above / (above + below)
            count += 1
            nodes[count], masses[count] = points[first] + (mean + above), mass * below / (above + below)
        else:
            nodes[count], masses[count] = points[first] + mean, mass
        count += 1
    first_nodes[cell_count] = node_offsets[k] = count
    cells = Cells(starts[: cell_count + 1], first_nodes)
    return cells, Nodes(nodes[:count], masses[:count], node_offsets)


@compilable
def _moments(points: Floats, weights: Floats) -> tuple[float, float, float, float]:
    """The mass, the mean less the first point, and the second and third central moments."""
    mass, mean, second, third = total(weights), 0.0, 0.0, 0.0
    for i in range(len(points)):
        mean += weights[i] * (points[i] - points[0])
    mean /= mass
    for i in range(len(points)):
        offset = points[i] - points[0] - mean
        second += weights[i] * offset * offset
        third += weights[i] * offset * offset * offset
    return mass, mean, second / mass, third / mass


@compiled
def interpolate(points: Floats, cells: Cells, nodes: Floats, values: Floats, derivatives: Floats) -> Floats:
    """At every point, the cubic with these values and derivatives at its cell's nodes."""
    result = np.empty(len(points))
    for cell in range(len(cells.starts) - 1):
        first, last = cells.first_nodes[cell], cells.first_nodes[cell + 1] - 1
        node, value, derivative = nodes[first], values[first], derivatives[first]
        # Between closer nodes than this, differences are mostly rounding and a straight line will do.
        inverse = 1 / (nodes[last] - node) if nodes[last] - node > 1e-6 else 0.0
        secant = (values[last] - value) * inverse
        quadratic = (3 * secant - 2 * derivative - derivatives[last]) * inverse
        cubic = (derivative + derivatives[last] - 2 * secant) * inverse * inverse
        for i in range(np.uintp(cells.starts[cell]), np.uintp(cells.starts[cell + 1])):
            offset = points[i] - node
            result[i] = ((cubic * offset + quadratic) * offset + derivative) * offset + value
    return result


@compiled
def cut_further(points: Floats, cells: Cells, nodes: Floats, sharpness: Floats, cuts: Flags) -> bool:
    """Adds to `cuts` if any cell proved too wide for the `sharpness` of `NodeSums`, and says whether."""
    starts, is_coarse = cells.starts, False
    excess = np.zeros(len(starts) - 1)
    for cell in range(len(excess)):
        if starts[cell + 1] - starts[cell] > 2:
            first, last = cells.first_nodes[cell], cells.first_nodes[cell + 1] - 1
            low, high = points[starts[cell]], points[starts[cell + 1] - 1]
            # A switch midway to the next cell's node fades with distance, yet may reach this cell's edge.
            before = _faded(sharpness[first], low - (nodes[max(first - 1, 0)] + nodes[first]) / 2)
            after = _faded(
                sharpness[last + 1], (nodes[last] + nodes[min(last + 1, len(nodes) - 1)]) / 2 - high
            )
            excess[cell] = max(before, sharpness[last], after) * (high - low) / MAX_SHARPNESS
            is_coarse |= excess[cell] > 1
    for cell in range(len(excess)):
        # Cells near the limit are cut too, or the next solve would tip some of them over it.
        if is_coarse and excess[cell] > 0.8:
            low, high = points[starts[cell]], points[starts[cell + 1] - 1]
            scale = min(np.ceil(1.5 * excess[cell]), 8.0) * (1 - 1e-9) / (high - low)
            for i in range(starts[cell] + 1, starts[cell + 1]):
                cuts[i] = np.floor((points[i] - low) * scale) != np.floor((points[i - 1] - low) * scale)
    return is_coarse


@compilable
def _faded(sharpness: float, distance: float) -> float:
    return sharpness * math.exp(-max(distance, 0.0) * sharpness / 2)
