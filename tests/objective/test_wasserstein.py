import numpy as np
import ot
import pytest
import scipy.stats
import torch

from fairray.objective import wasserstein_distance
from tests.objective.scores import assert_close, differentiate


def test_value_and_gradient_match_pot():
    random = np.random.default_rng(0)
    x, y, p, q = (
        random.normal(size=40),
        random.normal(size=25),
        random.dirichlet([1] * 40),
        random.dirichlet([1] * 25),
    )
    expected = differentiate(ot.wasserstein_1d, x, y, u_weights=torch.tensor(p), v_weights=torch.tensor(q))
    assert_close(differentiate(wasserstein_distance, x, y, x_weights=p, y_weights=q), expected, 1e-10)


def test_tied_points_match_scipy_and_share_their_gradient():
    x, y = [0, 1, 1, 1, 4], [0.5, 2, 2]
    value, gradient = differentiate(wasserstein_distance, x, y)
    assert value == pytest.approx(scipy.stats.wasserstein_distance(x, y))
    assert gradient[1] == gradient[2] == gradient[3] != 0
