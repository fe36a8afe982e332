import numpy as np
import pytest
import scipy.stats

from fairray.objective import FairnessPenalty, sinkhorn_distance
from tests.objective import reference
from tests.objective.scores import assert_close, differentiate, findings

pytestmark = pytest.mark.filterwarnings("error")


def test_large_samples_approach_exact_wasserstein_as_epsilon_vanishes():
    x, y = np.random.default_rng(0).normal(size=(2, 10_000))
    found = sinkhorn_distance(x, 1.2 * y, epsilon=1e-7, cost="absolute")
    assert found.item() == pytest.approx(scipy.stats.wasserstein_distance(x, 1.2 * y), rel=1e-4)


@pytest.mark.slow
def test_a_table_on_which_full_steps_overflow_converges():
    table = findings(1, 50_000)
    found = FairnessPenalty(0.01, cost="absolute").solve_cases(*table)
    assert found.converged
    expected = FairnessPenalty(distance="wasserstein").solve_cases(*table)
    # No plan's relative entropy exceeds the log of the number of rows.
    np.testing.assert_allclose(found.shares, expected.shares, atol=0.01 * np.log(50_000))


def test_mass_that_stays_at_a_tie_pulls_neither_way():
    x, y = [0, 1, 1, 2, 4], [1, 2, 2, 3]
    found = differentiate(sinkhorn_distance, x, y, epsilon=0.5, cost="absolute")
    assert_close(found, reference.distance(x, y, 0.5, "absolute"), 1e-7)


@pytest.mark.parametrize("seed", range(3))
def test_weights_spread_over_eight_decades_converge(seed):
    random = np.random.default_rng(seed)
    (x, y), (p, q) = random.normal(size=(2, 200)), random.lognormal(0, 3, (2, 200))
    found = differentiate(sinkhorn_distance, x, y, epsilon=1e-5, x_weights=p, y_weights=q, cost="absolute")
    assert_close(found, reference.distance(x, y, 1e-5, "absolute", True, p, q))
