import numpy as np
import ot
import pytest
import scipy.special

from fairray.objective import sinkhorn, sinkhorn_distance
from tests.objective import reference

each_cost = pytest.mark.parametrize("cost", ["squared", "absolute"])


@each_cost
@pytest.mark.parametrize("solver", ["fast", "pot"])
@pytest.mark.parametrize("epsilon", [0.002, 0.3])
def test_plan_terms_and_potentials_match_the_dense_solution(epsilon, solver, cost):
    random = np.random.default_rng(0)
    x, y = random.normal(size=50).round(1), random.normal(0.3, 1, size=30).round(1)
    p, q = random.dirichlet(np.ones(50)), random.dirichlet(np.ones(30))
    costs = (x[:, None] - y) ** 2 / 2 if cost == "squared" else np.abs(x[:, None] - y)
    value, _, _, plan = reference.transport(x, p, y, q, epsilon, cost)
    options = {"epsilon": epsilon, "x_weights": 7 * p, "y_weights": q, "cost": cost, "solver": solver}

    result = sinkhorn(x, y, **options)

    assert result.converged
    assert np.abs(result.plan.numpy() - plan).sum() < 1e-5
    assert result.value == pytest.approx(value, rel=1e-6)
    assert result.transport_cost == pytest.approx((plan * costs).sum(), rel=1e-4)
    assert result.relative_entropy == pytest.approx(
        scipy.special.rel_entr(plan, np.outer(p, q)).sum(), rel=1e-4
    )
    f, g = (potential.numpy() for potential in result.potentials)
    assert [p @ f, q @ g] == pytest.approx([value / 2] * 2, rel=1e-6)
    assert result.distance == sinkhorn_distance(x, y, **options)


@each_cost
@pytest.mark.parametrize(
    ("x", "y", "epsilon"),
    [
        (*np.random.default_rng(0).normal(size=(2, 300)), 0.01),
        ([0, 1], [20, 30], 1e-4),
        ([0, 1, 50, 51], [0.5, 0.6, 50.5, 50.6], 1e-3),
        ([3], [1, 2, 5], 0.1),
    ],
    ids=["many points", "far apart", "nothing crosses the middle", "one point"],
)
def test_the_plan_has_the_marginals(x, y, epsilon, cost):
    plan = sinkhorn(x, y, epsilon=epsilon, cost=cost).plan
    np.testing.assert_allclose(plan.sum(1), 1 / len(x), rtol=1e-5)
    np.testing.assert_allclose(plan.sum(0), 1 / len(y), rtol=1e-5)


@each_cost
def test_a_row_of_zero_weight_has_a_potential_and_no_mass(cost):
    result = sinkhorn([0, 9, 1], [0, 2], epsilon=1e-3, x_weights=[1, 0, 1], cost=cost)
    assert result.potentials[0].isfinite().all()
    np.testing.assert_allclose(result.plan, [[0.5, 0], [0, 0], [0, 0.5]], atol=1e-8)


def test_points_in_space_get_the_plan_of_pot():
    x, y = np.random.default_rng(0).normal(size=(2, 20, 3))
    expected = ot.sinkhorn(ot.unif(20), ot.unif(20), ot.dist(x, y) / 2, 0.5, stopThr=1e-12)
    np.testing.assert_allclose(sinkhorn(x, y, epsilon=0.5).plan, expected, atol=1e-7)
