import numpy as np
import pytest
import scipy.stats
import torch

from fairray.objective import kl_distance, mmd_distance
from tests.objective.scores import assert_close, differentiate


@pytest.fixture
def samples():
    random = np.random.default_rng(0)
    x, y = random.normal(size=40).round(1), random.normal(0.5, 0.7, size=25).round(1)
    return x, y, random.dirichlet(np.ones(40)), random.dirichlet(np.ones(25))


@pytest.mark.parametrize("kernel", ["gaussian", "laplacian"])
@pytest.mark.parametrize("bandwidth", [0.01, 0.5, 30])
def test_mmd_equals_the_double_sum(samples, bandwidth, kernel):
    x, y, p, q = samples
    x[0] = 1e6

    def double_sum(x, y):
        points, charges = torch.cat([x, y]), torch.tensor(np.concatenate([p, -q]))
        distances = (points[:, None] - points).abs() / bandwidth
        return charges @ torch.exp(-(distances**2) / 2 if kernel == "gaussian" else -distances) @ charges

    found = differentiate(mmd_distance, x, y, bandwidth=bandwidth, kernel=kernel, x_weights=p, y_weights=q)
    assert_close(found, differentiate(double_sum, x, y), 1e-6)


@pytest.mark.parametrize("bandwidth", [0.1, 0.5])
def test_kl_equals_the_integral_over_the_density_estimates(samples, bandwidth):
    x, y, p, q = samples
    grid = np.linspace(-8, 8, 8001)
    first, second = (
        scipy.stats.norm.pdf(grid[:, None], z, bandwidth) @ weights for z, weights in ((x, p), (y, q))
    )
    expected = scipy.stats.entropy(first, (1 - 1e-6) * second + 1e-6 * first + 1e-300)
    assert kl_distance(x, y, bandwidth=bandwidth, x_weights=p, y_weights=q).item() == pytest.approx(
        expected, rel=1e-4
    )


def test_kl_between_near_points_is_that_of_two_gaussians():
    assert_close(differentiate(kl_distance, [0], [0.3], bandwidth=0.5), (0.3**2 / 0.5, [-1.2, 1.2]), 1e-5)


@pytest.mark.parametrize("far", [100, 1e9])
def test_kl_ignores_how_far_apart_the_masses_lie(far):
    assert_close(differentiate(kl_distance, [0], [far], bandwidth=0.5), (np.log(1e6), [0, 0]), 1e-9)


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="bandwidth must be a finite number above zero"):
        kl_distance([0], [1], bandwidth=0)
    with pytest.raises(ValueError, match="choose one of gaussian, laplacian"):
        mmd_distance([0], [1], bandwidth=1, kernel="cosine")
    with pytest.raises(ValueError, match="takes points on the line"):
        mmd_distance([[0, 1]], [[1, 2]], bandwidth=1)
