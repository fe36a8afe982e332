import numpy as np
import pytest

from fairray.objective import sinkhorn_distance
from fairray.objective.solver import cells
from tests.objective import reference
from tests.objective.scores import assert_close, differentiate


@pytest.fixture
def compressed():
    random = np.random.default_rng(0)
    points = np.sort(random.uniform(0, 5, 500))
    weights, offsets = random.dirichlet(np.ones(500)), np.array([0, 500])
    return points, weights, *cells.compress(points, weights, offsets, cells.even_cuts(points, offsets, 1.0))


@pytest.mark.parametrize("power", range(4))
def test_nodes_keep_four_moments_with_positive_weights(compressed, power):
    points, weights, _, (nodes, masses, _) = compressed
    assert len(nodes) == 10
    assert (masses > 0).all()
    assert masses @ nodes**power == pytest.approx(weights @ points**power, rel=1e-12)


def test_interpolation_is_exact_for_a_cubic(compressed):
    cubic, (points, _, runs, (nodes, _, _)) = np.polynomial.Polynomial([1, -2, 0.5, 3]), compressed
    found = cells.interpolate(points, runs, nodes, cubic(nodes), cubic.deriv()(nodes))
    np.testing.assert_allclose(found, cubic(points), atol=1e-10)


def test_cells_are_refined_where_mass_parts_across_a_gap():
    x, y = np.random.default_rng(0).normal(size=800), [-40.0, 1.0, 35.0]
    assert_close(differentiate(sinkhorn_distance, x, y, epsilon=1), reference.distance(x, y, 1))
