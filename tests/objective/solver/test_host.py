import numpy as np
import pytest

from fairray.objective import ConvergenceWarning, FairnessPenalty, sinkhorn_distance
from fairray.objective.penalty import Cases
from fairray.objective.solver import gibbs, host, iteration
from tests.objective import reference
from tests.objective.scores import assert_close, differentiate, draw, findings

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("epsilon", [1e-5, 1e-4, 1e-3])
def test_ordinary_scores_need_two_rounds_at_most(epsilon, monkeypatch):
    monkeypatch.setattr(host, "MAX_ROUNDS", 2)
    scores, groups = draw("two-humped", 200)
    found = differentiate(FairnessPenalty(epsilon, False), scores, groups=groups)
    assert_close(found, reference.penalty(scores, groups, epsilon))


@pytest.mark.parametrize("cost", ["squared", "absolute"])
@pytest.mark.parametrize(("name", "value"), [("CROSS_STEPS", 2), ("MAX_CORRECTION", 1e-3)])
def test_a_round_that_stops_short_is_made_up_for_by_more(name, value, cost, monkeypatch):
    monkeypatch.setattr(iteration, name, value)
    x, y = np.random.default_rng(0).normal(size=(2, 30))
    found = differentiate(sinkhorn_distance, x, y[:20], epsilon=0.1, cost=cost)
    assert_close(found, reference.distance(x, y[:20], 0.1, cost), 1e-6)


@pytest.mark.parametrize("depth", [0.5, 3.0])
def test_a_band_that_proves_too_narrow_gives_way_to_the_whole_kernel(depth, monkeypatch):
    monkeypatch.setitem(gibbs.COSTS, "squared", gibbs.SquaredCost(depth=depth))
    x, y = np.random.default_rng(0).normal(size=(2, 30))
    found = differentiate(sinkhorn_distance, x, y, epsilon=0.05, debiased=False)
    assert_close(found, reference.distance(x, y, 0.05, debiased=False), 1e-6)


def test_cases_of_another_shape_than_the_scores_are_refused():
    scores, cases = findings(2, 40)
    with pytest.raises(ValueError, match="one shape"):
        FairnessPenalty().solve_cases(scores, Cases(cases.groups[:1], cases.labels, cases.masses))


def test_a_kernel_too_large_for_memory_gives_way_to_its_limit_with_a_warning(monkeypatch):
    monkeypatch.setattr(host, "MAX_NODES", 20)
    x, y = np.random.default_rng(0).normal(size=(2, 30))
    with pytest.warns(ConvergenceWarning):
        found = differentiate(sinkhorn_distance, x, y, epsilon=1e-7)
    assert_close(found, reference.distance(x, y, 1e-7))


@pytest.mark.parametrize("epsilon", [1e-3, 0.1, 10])
def test_large_gaussian_samples_match_the_closed_form(epsilon):
    def closed_form(a, b):
        """The best plan is Gaussian; its covariance c solves `a b - c^2 = epsilon c`."""
        c = np.sqrt(a * b + epsilon**2 / 4) - epsilon / 2
        return (a + b) / 2 - c - epsilon / 2 * np.log(1 - c * c / (a * b))

    grid = np.linspace(-6, 6, 65_536)
    weights = np.exp(-(grid**2) / 2)
    found = sinkhorn_distance(grid, 0.5 + 2 * grid, epsilon=epsilon, x_weights=weights, y_weights=weights)
    expected = 0.5**2 / 2 + closed_form(1, 4) - closed_form(1, 1) / 2 - closed_form(4, 4) / 2
    assert found.item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"epsilon": 1}, {"standardize": False}, {"cost": "absolute"}, {"distance": "kl"}], ids=str
)
def test_cases_solved_at_once_are_each_as_alone(options):
    (scores, cases), penalty = findings(5, 400), FairnessPenalty(**options)
    scores *= np.array([[1], [0.3], [3], [1], [1]])
    cases.labels[1], cases.labels[3], cases.labels[4, :200] = 0, -1, -1
    cases.groups[2, cases.groups[2] == 3] = -1
    together = penalty.solve_cases(scores, cases)
    assert np.isnan(together.shares[3]).all() and np.isnan(together.shares[2, 3])
    for case, points in enumerate(scores):
        alone = penalty.solve_cases(points[None], Cases(*(of[[case]] for of in vars(cases).values())))
        np.testing.assert_allclose(together.shares[case], alone.shares[0], rtol=1e-3)
        assert reference.relative_error(together.gradients[case], alone.gradients[0]) < 1e-3
