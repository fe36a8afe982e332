"""Exact transport on the line, where the best plan matches equal quantiles."""

import numpy as np

from fairray.objective.problem import Problem, Solution


def solve(problem: Problem, power: int = 1) -> Solution:
    """The integral over t of `|quantile_x(t) - quantile_y(t)|^power / power`; by default W1."""
    measures = problem.measures
    values, gradient = [], np.zeros_like(measures.points)
    for first, second in problem.pairs:
        (x, p), (y, q) = measures[first], measures[second]
        x_levels, y_levels = p.cumsum()[:-1], q.cumsum()[:-1]
        levels = np.sort(np.concatenate([[0.0], x_levels, y_levels, [1.0]]), kind="stable")
        masses = np.diff(levels)
        rows, columns = (of.searchsorted(levels[:-1], "right") for of in (x_levels, y_levels))
        moves = x[rows] - y[columns]
        values.append(masses @ np.abs(moves) ** power / power)
        pulls = masses * np.sign(moves) * np.abs(moves) ** (power - 1)
        gradient[measures.span(first)] += np.bincount(rows, pulls, len(x))
        gradient[measures.span(second)] -= np.bincount(columns, pulls, len(y))
    return Solution(np.array(values), gradient / measures.weights)
