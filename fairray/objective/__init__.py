"""Distances between score distributions, and the fairness penalty built from them."""

from fairray.objective.distances import kl_distance, mmd_distance, sinkhorn_distance, wasserstein_distance
from fairray.objective.penalty import FairnessPenalty, PenaltyResult
from fairray.objective.settings import ConvergenceWarning

__all__ = [
    "ConvergenceWarning",
    "FairnessPenalty",
    "PenaltyResult",
    "kl_distance",
    "mmd_distance",
    "sinkhorn_distance",
    "wasserstein_distance",
]
