"""The whole answer to an entropic transport problem: plan, potentials and the terms of its value."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from fairray.objective import absolute, pot, squared
from fairray.objective.distances import Settings, evaluate
from fairray.objective.problem import Floats, Samples, Term
from fairray.objective.tensors import Pair, Values

CHUNK_ENTRIES = 1 << 20


@dataclass(frozen=True)
class TransportResult:
    """What `sinkhorn` found. `potentials` and `plan` are float64 on the host, in the order of the rows given.

    Attributes:
        distance: what `sinkhorn_distance` returns, differentiable; debiased if that was asked for.
        value: the raw `W_eps = transport_cost + epsilon * relative_entropy`.
        transport_cost: the plan's mean cost.
        relative_entropy: `KL(plan || p (x) q)` in nats: the mutual information between x and y.
        converged: whether every solve reached its tolerance.
    """

    distance: torch.Tensor
    value: float
    transport_cost: float
    relative_entropy: float
    converged: bool
    _pair: Pair = field(repr=False)
    _settings: Settings = field(repr=False)
    # The points, weights and potential of each measure, as the solver held it.
    _target: tuple[Floats, Floats, Floats] = field(repr=False)
    _source: tuple[Floats, Floats, Floats] = field(repr=False)

    @cached_property
    def potentials(self) -> tuple[torch.Tensor, torch.Tensor]:
        """f on x and g on y, with `plan = p q exp((f + g - cost) / epsilon)` and `p.f = q.g = value / 2`."""
        (x, y), (p, q) = (
            np.split(part, [self._pair.x_size]) for part in (self._pair.points, self._pair.weights)
        )
        f, g = self._extend(x, *self._target), self._extend(y, *self._source)
        shift = (q @ g - p @ f) / 2
        return torch.from_numpy(f + shift), torch.from_numpy(g - shift)

    @cached_property
    def plan(self) -> torch.Tensor:
        """The mass moved from each row of x to each row of y. It is dense, and built when first read."""
        (x, y), (p, q) = (
            np.split(part, [self._pair.x_size]) for part in (self._pair.points, self._pair.weights)
        )
        f, g = (potential.numpy() for potential in self.potentials)
        exponents = (f[:, None] + g - pot.cost_matrix(x, y, self._settings.cost)) / self._settings.epsilon
        with np.errstate(divide="ignore"):
            return torch.from_numpy(np.exp(exponents + np.log(p)[:, None] + np.log(q)))

    def _extend(self, points: Floats, others: Floats, weights: Floats, potential: Floats) -> Floats:
        """The potential that gives each of `points` its mass, against the other side's potential."""
        epsilon, height = self._settings.epsilon, max(1, CHUNK_ENTRIES // len(others))
        parts = []
        for top in range(0, len(points), height):
            costs = pot.cost_matrix(points[top : top + height], others, self._settings.cost)
            parts.append(-epsilon * pot.log_sum_exp((potential - costs) / epsilon + np.log(weights)))
        return np.concatenate(parts)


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

    It does not warn: read `converged`.
    """
    settings = Settings("sinkhorn", epsilon, cost, debiased, solver)
    pair, epsilon = Pair.read(x, y, x_weights, y_weights), float(epsilon)
    distance, converged = evaluate(pair, settings)
    term: pot.DenseTerm | Term
    if solver == "pot" or pair.points.shape[1] > 1:
        source, target = ((pair.points[rows], pair.weights[rows]) for rows in pair.weighted_rows)
        term = pot.solve_term(*source, *target, epsilon, cost)
    else:
        measures = Samples.of_two(pair.points[:, 0], pair.weights, pair.x_size).measures
        term = (
            squared.solve_term(measures, epsilon)
            if cost == "squared"
            else absolute.solve_term(measures, epsilon)
        )
        source, target = (
            (points[:, None], weights) for points, weights in (term.support[0], term.support[1])
        )
    return TransportResult(
        distance=distance,
        value=term.value,
        transport_cost=term.transport_cost,
        relative_entropy=(term.value - term.transport_cost) / epsilon,
        converged=converged and term.converged,
        _pair=pair,
        _settings=settings,
        _source=(*source, term.potentials[0]),
        _target=(*target, term.potentials[1]),
    )
