"""Sinkhorn on the line under the absolute cost. Inside, lengths are in units of epsilon."""

from fairray.objective.absolute.solver import solve, solve_term

__all__ = ["solve", "solve_term"]
