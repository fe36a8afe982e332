from dataclasses import replace

import ot
import pytest
from scipy.special import xlogy

from fairray.evaluation.auditing import EPSILON, group_distances
from fairray.objective import FairnessPenalty
from tests.evaluation.tables import random_table


def entropic_cost(x, y):
    cost, product = (x[:, None] - y) ** 2 / 2, 1 / (len(x) * len(y))
    plan = ot.sinkhorn(ot.unif(len(x)), ot.unif(len(y)), cost, EPSILON, numItermax=20_000, stopThr=1e-6)
    return (plan * cost).sum() + EPSILON * xlogy(plan, plan / product).sum()


def test_a_groups_distance_from_the_split_matches_pot():
    predictions = random_table(0, rows=60)
    groups, scores = predictions.attributes["a"], predictions.scores
    whole = (scores - scores.mean()) / scores.std()
    part = whole[groups.codes == 2]
    expected = entropic_cost(whole, part) - entropic_cost(whole, whole) / 2 - entropic_cost(part, part) / 2
    *_, estimates = group_distances(replace(predictions, similarity=0.3 + scores / 100), groups)
    found = {name: estimate.value for name, estimate in estimates.items()}
    assert found == pytest.approx({"score_distance": expected, "similarity_distance": expected}, rel=1e-3)


def test_an_unconverged_distance_is_null_with_the_reason(monkeypatch):
    measure = FairnessPenalty.measure
    monkeypatch.setattr(FairnessPenalty, "measure", lambda *given: replace(measure(*given), converged=False))
    predictions = random_table(1)
    found = next(group_distances(predictions, predictions.attributes["a"]))["score_distance"]
    assert found.value is None and "did not converge" in found.reason
