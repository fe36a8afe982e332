"""Sorts rows of scores into measures, and carries a gradient back from their points to the rows."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fairray.objective.compiler import compilable, compiled
from fairray.objective.problem import NEGLIGIBLE_MASS, Flags, Floats, Integers, Measures
from fairray.objective.solver.vectors import total


@dataclass(frozen=True)
class EmpiricalMeasures:
    """Measures made of the rows of a score vector. A row may be in several.

    `rows` are those with mass, measure by measure, and `ends_point` marks the last row of each point.
    `totals` is each measure's sum of `weights`.
    """

    measures: Measures
    weights: Floats
    rows: Integers
    ends_point: Flags
    totals: Floats

    @classmethod
    def collect(cls, scores: Floats, weights: Floats, rows: Integers, bounds: Integers) -> Self:
        """Measure `k` is of `rows[bounds[k]:bounds[k + 1]]`, which are sorted by score, and are overwritten.

        Tied rows merge into one point, so no result depends on their order.
        """
        weights = _flat(weights, float)
        measures, way_back = _collect(_flat(scores, float), weights, rows, bounds)
        return cls(Measures(*measures), weights, *way_back)

    def gradient(self, slopes: Floats) -> Floats:
        return _gradient(self.weights, self.rows, self.ends_point, self.totals, self.measures.offsets, slopes)


class Split(NamedTuple):
    """Each pair is a label's measure and one of its groups'; its slot is `case * group_count + group`."""

    samples: EmpiricalMeasures
    pairs: Integers
    slots: Integers
    label_counts: Floats


def split(scores: Floats, masses: Floats, groups: Integers, labels: Integers, group_count: int) -> Split:
    """A measure for each case and label, and one for each of its groups. Arrays are by case and row."""
    if not scores.shape == masses.shape == groups.shape == labels.shape:  # Compiled code checks no index.
        raise ValueError("scores, masses, groups and labels must have one shape")
    order, masses = np.ascontiguousarray(scores.argsort(axis=1)), _flat(masses, float)
    rows, bounds, pairs, slots, label_counts = _split(
        order, masses, _flat(groups, np.intp), _flat(labels, np.intp), group_count
    )
    return Split(EmpiricalMeasures.collect(scores, masses, rows, bounds), pairs, slots, label_counts)


def _flat(values: np.ndarray, dtype: type) -> np.ndarray:
    """Any other layout would be compiled for anew."""
    flat: np.ndarray = values.astype(dtype, copy=False).ravel()
    return flat if flat.flags.writeable else flat.copy()


@compiled
def _split(
    order: Integers, masses: Floats, groups: Integers, labels: Integers, group_count: int
) -> tuple[Integers, Integers, Integers, Integers, Floats]:
    (case_count, size), label_count = order.shape, 0
    for label in labels:
        label_count = max(label_count, label + 1)
    most = min(order.size, case_count * label_count * max(group_count, 1))
    rows, bounds = np.empty(2 * order.size, np.intp), np.zeros(2 * most + 1, np.intp)
    pairs, slots, label_counts = (
        np.empty((most, 2), np.intp),
        np.empty(most, np.intp),
        np.empty((case_count, 1)),
    )
    count, pair, by_label = 0, 0, np.empty(size, np.intp)
    for case in range(case_count):
        weighted = labels_present = 0
        for row in order[case]:
            if masses[case * size + row] > 0:
                order[case, weighted], weighted = case * size + row, weighted + 1
        ends = _sort_into(by_label, order[case][:weighted], labels, label_count)
        for label in range(label_count):
            members, whole = by_label[ends[label] : ends[label + 1]], count
            if not len(members):
                continue
            first, count, labels_present = bounds[whole], count + 1, labels_present + 1
            for i in range(len(members)):
                rows[first + i] = members[i]
            bounds[count] = first = first + len(members)
            group_ends = _sort_into(rows[first:], members, groups, group_count)
            for group in range(group_count):
                if group_ends[group + 1] > group_ends[group]:
                    pairs[pair, 0], pairs[pair, 1], slots[pair] = whole, count, case * group_count + group
                    count, pair = count + 1, pair + 1
                    bounds[count] = first + group_ends[group + 1]
        label_counts[case, 0] = max(labels_present, 1)
    return rows[: bounds[count]], bounds[: count + 1], pairs[:pair], slots[:pair], label_counts


@compilable
def _sort_into(result: Integers, rows: Integers, keys: Integers, key_count: int) -> Integers:
    """A stable counting sort of the rows whose key is not negative. It gives the bounds of each key."""
    places, own_keys = np.zeros(key_count + 2, np.intp), np.empty(len(rows), np.int32)
    for i in range(len(rows)):
        own_keys[i] = keys[rows[i]]
    for key in own_keys:
        if key >= 0:
            places[key + 2] += 1
    for i in range(key_count):
        places[i + 2] += places[i + 1]
    for i in range(len(rows)):
        if own_keys[i] >= 0:
            place = places[own_keys[i] + 1]
            result[place], places[own_keys[i] + 1] = rows[i], place + 1
    return places


@compiled
def _collect(
    scores: Floats, weights: Floats, rows: Integers, bounds: Integers
) -> tuple[tuple[Floats, Floats, Integers], tuple[Integers, Flags, Floats]]:
    """It works in place where it can: for a large table, fresh memory costs more than the arithmetic."""
    points, masses, offsets = np.empty(len(rows)), np.empty(len(rows)), np.zeros(len(bounds), np.intp)
    ends_point, totals = np.empty(len(rows), np.bool_), np.empty(len(bounds) - 1)
    end = count = 0
    for k in range(len(totals)):
        members, first = rows[bounds[k] : bounds[k + 1]], end
        for i in range(len(members)):
            masses[first + i] = weights[members[i]]
        least = NEGLIGIBLE_MASS * total(masses[first : first + len(members)])
        for i in range(len(members)):
            row, mass = members[i], masses[first + i]
            if mass > least:
                rows[end], points[end], masses[end], end = row, scores[row], mass, end + 1
        totals[k], run = total(masses[first:end]), first
        for i in range(first, end):
            ends_point[i] = i + 1 == end or points[i + 1] != points[i]
            if ends_point[i]:
                mass = masses[i] if run == i else total(masses[run : i + 1])
                points[count], masses[count], count, run = points[i], mass / totals[k], count + 1, i + 1
        offsets[k + 1] = count
    return (points[:count], masses[:count], offsets), (rows[:end], ends_point[:end], totals)


@compiled
def _gradient(
    weights: Floats, rows: Integers, ends_point: Flags, totals: Floats, offsets: Integers, slopes: Floats
) -> Floats:
    gradient, i = np.zeros(len(weights)), 0
    for k in range(len(totals)):
        point, end, mass = offsets[k], offsets[k + 1], totals[k]
        while point < end:
            row = np.uintp(rows[i])
            gradient[row] += weights[row] / mass * slopes[point]
            point, i = point + ends_point[i], i + 1
    return gradient
