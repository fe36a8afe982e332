"""How far each group's scores lie from the whole split's."""

from typing import Any

import numpy as np

from fairray.evaluation.decisions import is_flat
from fairray.evaluation.predictions import Groups, Predictions
from fairray.evaluation.tally import usable_codes

# Fixed, whatever the job trained with, so that runs can be compared.
EPSILON = 0.01


def group_distances(predictions: Predictions, groups: Groups) -> list[dict[str, Any]]:
    """For each group, `score_distance` and `similarity_distance`, or null and the reason."""
    records: list[dict[str, Any]] = [{} for _ in groups.names]
    for key, values in (
        ("score_distance", predictions.scores),
        ("similarity_distance", predictions.similarity),
    ):
        if values is None:
            continue
        distances, reason = _measure(values, usable_codes(groups))
        for code, record in enumerate(records):
            record[key] = distances.get(code)
            if record[key] is None:
                record[f"{key}_reason"] = reason
    return records


def _measure(values: np.ndarray, codes: np.ndarray) -> tuple[dict[int, float], str]:
    """The distances by group code (the largest over classes), and why any other group has none."""
    import torch

    from fairray.objective import FairnessPenalty

    if is_flat(values):
        return {}, "the model has collapsed: every row has the same value"
    penalty = FairnessPenalty(epsilon=EPSILON, standardize=True)
    distances: dict[int, float] = {}
    for column in values.reshape(len(values), -1).T:
        if is_flat(column):
            continue
        result = penalty.measure(torch.tensor(column), torch.tensor(codes))
        if not (result.converged and np.isfinite(list(result.by_group.values())).all()):
            return {}, "the Sinkhorn solver did not converge"
        for code, distance in result.by_group.items():
            distances[int(code)] = max(distances.get(int(code), 0.0), distance)
    return distances, "not estimable: fewer than two rows"
