"""Sinkhorn on the line under the squared cost. Inside, lengths are in units of `sqrt(epsilon)`."""

from fairray.objective.squared.solver import solve, solve_term

__all__ = ["solve", "solve_term"]
