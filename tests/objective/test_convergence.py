"""A solve that stops early says so."""

import pytest

from fairray.objective import ConvergenceWarning, FairnessPenalty, pot, sinkhorn, sinkhorn_distance
from fairray.objective.solver import host, iteration
from tests.objective.scores import draw


@pytest.fixture(
    params=[
        (iteration, "CROSS_STEPS", 0, {}),
        (iteration, "CROSS_STEPS", 0, {"cost": "absolute"}),
        (host, "MAX_SELF_STEPS", 1, {}),
        (host, "MAX_SELF_STEPS", 1, {"cost": "absolute"}),
        (host, "MAX_NODES", 100, {}),
        (pot, "MAX_ROUNDS", 0, {"solver": "pot"}),
    ],
    ids=lambda case: f"{case[0].__name__}.{case[1]}",
)
def starved(request, monkeypatch):
    """The options of a solver whose budget has been cut."""
    module, name, value, options = request.param
    monkeypatch.setattr(module, name, value)
    return options


def test_the_distance_warns_and_is_not_zero(starved):
    scores, groups = draw("normal", 256)
    x, y = scores, scores[groups == 2]
    with pytest.warns(ConvergenceWarning):
        assert sinkhorn_distance(x, y, epsilon=1e-5, **starved) != 0
    assert not sinkhorn(x, y, epsilon=1e-5, **starved).converged


@pytest.mark.filterwarnings("error")
def test_the_penalty_warns_when_called_and_only_reports_when_measured(starved):
    penalty, batch = FairnessPenalty(1e-3, **starved), draw("normal", 256)
    with pytest.warns(ConvergenceWarning):
        penalty(*batch)
    result = penalty.measure(*batch)
    assert not result.converged
    assert result.total > 0


def test_a_plan_that_stops_short_warns_when_it_is_read(monkeypatch):
    monkeypatch.setattr(pot, "MAX_ROUNDS", 0)
    result = sinkhorn([0, 1, 2], [0.5, 3], epsilon=1, x_weights=[1, 2, 4])
    with pytest.warns(ConvergenceWarning):
        assert result.plan.shape == (3, 2)
