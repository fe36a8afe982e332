"""Distances between score distributions, and the fairness penalty built from them."""

from fairray.objective.distances import (
    ConvergenceWarning,
    kl_distance,
    mmd_distance,
    sinkhorn_distance,
    wasserstein_distance,
)
from fairray.objective.information import entropy, kl_divergence, self_information
from fairray.objective.penalty import FairnessPenalty, PenaltyResult
from fairray.objective.transport import TransportResult, sinkhorn

__all__ = [
    "ConvergenceWarning",
    "FairnessPenalty",
    "PenaltyResult",
    "TransportResult",
    "entropy",
    "kl_distance",
    "kl_divergence",
    "mmd_distance",
    "self_information",
    "sinkhorn",
    "sinkhorn_distance",
    "wasserstein_distance",
]
