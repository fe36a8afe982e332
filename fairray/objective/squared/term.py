"""What a solve says about the points of one measure."""

from dataclasses import dataclass

from fairray.objective.problem import Floats


@dataclass(frozen=True)
class Side:
    """For each point: its potential, and the mean and variance of the move that its mass makes.

    The potential's derivative is minus the move, and the move's is the variance less one.
    """

    potential: Floats
    move: Floats
    variance: Floats


@dataclass(frozen=True)
class CrossTerm:
    value: float
    sides: tuple[Side, Side]
    converged: bool
