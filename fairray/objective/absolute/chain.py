"""Pairs of measures merged into one chain of sources and sinks."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fairray.objective.problem import Floats, Integers, Measures


@dataclass(frozen=True)
class Chain:
    """Node k is followed by gap k. No mass crosses the gap after a pair's last node.

    Points of a pair's first measure are sources (sign 1), the others sinks (sign -1); at a tie the source
    comes first. `rightward` and `leftward` are the flows of the independent plan `p (x) q` over each gap,
    and `to_right` and `to_left` the parts of each node's mass that travel in each direction under it.
    """

    origins: Integers
    sizes: Integers
    signs: Floats
    masses: Floats
    gaps: Floats
    rightward: Floats
    leftward: Floats
    to_right: Floats
    to_left: Floats

    @classmethod
    def link(cls, measures: Measures, pairs: list[tuple[int, int]], epsilon: float) -> Self:
        origins, rows = zip(*(_merge(measures, *pair) for pair in pairs), strict=True)
        signs, masses, gaps, *flows = np.concatenate(rows, axis=1)
        sizes = np.array([len(part) for part in origins])
        return cls(np.concatenate(origins), sizes, signs, masses, gaps / epsilon, *flows)

    def totals(self, values: Floats) -> Floats:
        """The sum over each pair's nodes."""
        return np.add.reduceat(values, self.sizes.cumsum() - self.sizes)


def _merge(measures: Measures, first: int, second: int) -> tuple[Integers, Floats]:
    origins = np.r_[measures.span(first), measures.span(second)]
    order = measures.points[origins].argsort(kind="stable")
    origins, is_source = origins[order], order < measures.sizes[first]
    points, masses = measures.points[origins], measures.weights[origins]
    parts = np.stack([masses * is_source, masses * ~is_source])
    # Summed from each end, so that a small mass near either keeps its digits and an empty side is exactly 0.
    p_before, q_before = parts.cumsum(axis=1)
    p_after, q_after = after = np.zeros_like(parts)
    after[:, :-1] = parts[:, :0:-1].cumsum(axis=1)[:, ::-1]
    rows = [
        2.0 * is_source - 1,
        masses,
        np.append(points[1:] - points[:-1], 0.0),
        p_before * q_after,
        q_before * p_after,
        masses * np.where(is_source, q_after, p_before),
        masses * np.where(is_source, q_before, p_after),
    ]
    return origins, np.stack(rows)
