import geomloss
import numpy as np
import pytest
import torch

from fairray.objective import sinkhorn_distance
from tests.objective import reference
from tests.objective.scores import assert_close, differentiate

pytestmark = pytest.mark.filterwarnings("error")
each_cost = pytest.mark.parametrize("cost", ["squared", "absolute"])
each_solver = pytest.mark.parametrize("solver", ["fast", "pot"])


@pytest.fixture
def samples():
    random = np.random.default_rng(0)
    return random.normal(size=60), random.normal(0.5, 1.5, size=45)


@each_solver
@pytest.mark.parametrize("debiased", [True, False])
@pytest.mark.parametrize(("cost", "expected"), [("squared", (4.5, [-3, 3])), ("absolute", (3, [-1, 1]))])
def test_one_point_against_one_costs_their_ground_cost(cost, expected, debiased, solver):
    found = differentiate(
        sinkhorn_distance, [1], [4], epsilon=0.01, cost=cost, debiased=debiased, solver=solver
    )
    assert_close(found, expected, 1e-12)


@each_cost
def test_identical_samples_in_any_order_are_at_exactly_zero(samples, cost):
    value, gradient = differentiate(
        sinkhorn_distance, samples[0], samples[0][::-1].copy(), epsilon=0.01, cost=cost
    )
    assert value == 0
    assert not gradient.any()


@each_solver
@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        ("squared", (310.25, [-10, -14.5, 10, 14.5])),
        ("absolute", (24.5 - 1e-4 * np.log(2), [-0.5, -0.5, 0.5, 0.5])),
    ],
)
def test_far_apart_supports_with_a_small_epsilon(cost, expected, solver):
    found = differentiate(sinkhorn_distance, [0, 1], [20, 30], epsilon=1e-4, cost=cost, solver=solver)
    assert_close(found, expected, 1e-8)


@each_cost
def test_one_far_outlier_leaves_the_other_points_their_gradient(samples, cost):
    x, y = np.append(samples[0], 1e4), samples[1]
    found, expected = (
        differentiate(sinkhorn_distance, x, y, epsilon=0.05, cost=cost),
        reference.distance(x, y, 0.05, cost),
    )
    assert_close(found, expected)
    assert reference.relative_error(found[1][:60], expected[1][:60]) < 1e-3


@each_cost
@pytest.mark.parametrize("outlier", [1e3, 1e9])
def test_an_outlier_that_both_samples_share_costs_no_digits(samples, outlier, cost):
    x, y = samples[0][:45], samples[1]
    value, gradient = differentiate(
        sinkhorn_distance, np.append(x, outlier), np.append(y, outlier), epsilon=0.05, cost=cost
    )
    expected = reference.distance(np.append(x, 100), np.append(y, 100), 0.05, cost)
    assert_close((value, gradient), expected)


@each_cost
@each_solver
def test_a_point_of_zero_weight_is_ignored(samples, cost, solver):
    x, y = samples
    weights = np.append(np.ones(60), 0)
    value, gradient = differentiate(
        sinkhorn_distance, np.append(x, 1e6), y, epsilon=0.1, x_weights=weights, cost=cost, solver=solver
    )
    assert gradient[60] == 0
    assert_close((value, np.delete(gradient, 60)), reference.distance(x, y, 0.1, cost))


@pytest.mark.parametrize(("cost", "power"), [("squared", 2), ("absolute", 1)])
def test_geomloss_run_to_convergence_has_the_same_conventions(samples, cost, power):
    peer = geomloss.SamplesLoss(p=power, blur=0.5 ** (1 / power), scaling=0.99, backend="tensorized")
    expected = peer(*(torch.tensor(points)[:, None] for points in samples))
    assert sinkhorn_distance(*samples, epsilon=0.5, cost=cost).item() == pytest.approx(
        expected.item(), rel=1e-3
    )


@each_cost
@pytest.mark.parametrize("debiased", [True, False])
def test_points_along_a_line_in_space_are_as_far_apart_as_on_the_line(samples, cost, debiased):
    direction = np.array([2, -1, 2]) / 3
    x, y = (points[:, None] * direction + 5 for points in samples)
    value, gradient = reference.distance(*samples, 0.1, cost, debiased)
    found = differentiate(sinkhorn_distance, x, y, epsilon=0.1, cost=cost, debiased=debiased)
    assert_close(found, (value, gradient[:, None] * direction))


@each_cost
@pytest.mark.parametrize("shape", [(6,), (6, 1), (4, 2)])
def test_the_gradient_matches_finite_differences(shape, cost):
    x, y = (
        torch.tensor(points, requires_grad=True)
        for points in np.random.default_rng(0).normal(size=(2, *shape))
    )
    assert torch.autograd.gradcheck(
        lambda x, y: sinkhorn_distance(x, y, epsilon=0.3, cost=cost), (x, y), eps=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_solved_in_full_precision(samples, dtype, autocast):
    x, y = (torch.tensor(0.3 + 0.03 * points, dtype=dtype, requires_grad=True) for points in samples)
    with torch.autocast("cpu", enabled=autocast):
        value = sinkhorn_distance(x, y, epsilon=1e-4)
    (1024 * value).backward()
    expected = reference.distance(x.tolist(), y.tolist(), 1e-4)
    assert (value.dtype, x.grad.dtype) == (torch.float32, dtype)
    assert value.item() == pytest.approx(expected[0], rel=1e-3)
    assert (
        reference.relative_error(torch.cat([x.grad, y.grad]).double() / 1024, expected[1])
        < torch.finfo(dtype).eps
    )


def test_lists_are_float64_unless_beside_a_tensor():
    assert sinkhorn_distance([0, 1], np.array([2.0, 3.0])[::-1], epsilon=1).dtype == torch.float64
    assert sinkhorn_distance(torch.zeros(2), [2, 3], epsilon=1).dtype == torch.float32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": []}, "x is empty"),
        ({"y": [1, np.nan]}, "y holds NaN or infinity, first in row 1"),
        ({"x": [np.inf, 0]}, "x holds NaN or infinity"),
        ({"x": ["a", "b"]}, "x must be a tensor, an array or a list of numbers"),
        ({"x": [1j]}, "x must be real"),
        ({"x": [[0, 1]]}, "x has 2 dimensions and y has 1"),
        ({"x": [[[0]]]}, "x must have shape"),
        ({"x_weights": [1, -1]}, "x_weights must not be negative"),
        ({"x_weights": [0, 0]}, "x_weights are all zero"),
        ({"y_weights": [1]}, r"y_weights must have shape \(2,\)"),
        ({"y_weights": [1, np.nan]}, "y_weights holds NaN"),
        ({"x_weights": torch.ones(2, requires_grad=True)}, "x_weights requires a gradient"),
        ({"epsilon": torch.tensor(1.0, requires_grad=True)}, "epsilon requires a gradient"),
        *(
            ({"epsilon": bad}, "epsilon must be a finite number above zero")
            for bad in (0, -1, np.nan, np.inf, "1")
        ),
        ({"cost": "cubic"}, "choose one of squared, absolute"),
        ({"solver": "exact"}, "choose one of fast, pot"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        sinkhorn_distance(**{"x": [0, 1], "y": [2, 3], "epsilon": 0.1} | change)
