"""The whole answer to an entropic transport problem: plan, potentials and the terms of its value."""

import warnings
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from fairray.objective import pot
from fairray.objective.distances import NOT_CONVERGED, ConvergenceWarning, Settings, evaluate
from fairray.objective.problem import Floats, Integers
from fairray.objective.tensors import Pair, Values


@dataclass(frozen=True)
class TransportResult:
    """`distance` is what `sinkhorn_distance` returns, and `converged` is of that.

    The rest is of the dense plan, which POT solves when any of it is first read. Tensors are float64 on the
    host, in the order of the rows given.
    """

    distance: torch.Tensor
    converged: bool
    _pair: Pair = field(repr=False)
    _settings: Settings = field(repr=False)

    @property
    def value(self) -> float:
        """The raw `W_eps = transport_cost + epsilon * relative_entropy`."""
        return self._term.value

    @property
    def transport_cost(self) -> float:
        return self._term.transport_cost

    @property
    def relative_entropy(self) -> float:
        """`KL(plan || p (x) q)` in nats: the mutual information between x and y."""
        return (self.value - self.transport_cost) / float(self._settings.epsilon)

    @cached_property
    def potentials(self) -> tuple[torch.Tensor, torch.Tensor]:
        """f on x and g on y, with `plan = p q exp((f + g - cost) / epsilon)` and `p.f = q.g = value / 2`."""
        pair, epsilon = self._pair, float(self._settings.epsilon)
        # Each side's follows from the other's, which gives one to rows without mass too.
        f, g = (
            -epsilon
            * pot.log_sum_exp((other - self._costs(own, rows)) / epsilon + np.log(pair.weights[rows]))
            for own, rows, other in zip(
                pair.spans, pair.weighted_rows[::-1], self._term.potentials[::-1], strict=True
            )
        )
        p, q = (pair.weights[span] for span in pair.spans)
        shift = (q @ g - p @ f) / 2
        return torch.from_numpy(f + shift), torch.from_numpy(g - shift)

    @cached_property
    def plan(self) -> torch.Tensor:
        """The mass moved from each row of x to each row of y."""
        (f, g), spans = self.potentials, self._pair.spans
        p, q = (torch.from_numpy(self._pair.weights[span]).log() for span in spans)
        costs = torch.from_numpy(self._costs(*spans))
        return ((f[:, None] + g - costs) / float(self._settings.epsilon) + p[:, None] + q).exp()

    def _costs(self, rows: slice, columns: slice | Integers) -> Floats:
        return pot.cost_matrix(self._pair.points[rows], self._pair.points[columns], self._settings.cost)

    @cached_property
    def _term(self) -> pot.DenseTerm:
        (x, p), (y, q) = (
            (self._pair.points[rows], self._pair.weights[rows]) for rows in self._pair.weighted_rows
        )
        term = pot.solve_term(x, p, y, q, float(self._settings.epsilon), self._settings.cost)
        if not term.converged:
            warnings.warn(NOT_CONVERGED, ConvergenceWarning, stacklevel=4)
        return term


def sinkhorn(
    x: Values,
    y: Values,
    *,
    epsilon: float,
    x_weights: Values | None = None,
    y_weights: Values | None = None,
    cost: str = "squared",
    debiased: bool = True,
    solver: str = "fast",
) -> TransportResult:
    """Solve the problem of `sinkhorn_distance`, with the same arguments, and keep everything about it.

    It does not warn of the distance: read `converged`.
    """
    settings = Settings("sinkhorn", epsilon, cost, debiased, solver)
    pair = Pair.read(x, y, x_weights, y_weights)
    return TransportResult(*evaluate(pair, settings), pair, settings)
