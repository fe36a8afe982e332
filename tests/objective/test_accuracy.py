"""Value and gradient lie within 1e-3 of a converged dense solution."""

import numpy as np
import pytest

from fairray.objective import FairnessPenalty, sinkhorn_distance
from tests.objective import reference
from tests.objective.scores import BLURS, SHAPES, assert_close, differentiate, draw

pytestmark = pytest.mark.filterwarnings("error")
each_cost = pytest.mark.parametrize("cost", ["squared", "absolute"])


def check_penalty(shape, size, blur, cost, seed=0, debiased=True, solver="fast"):
    (scores, groups), epsilon = draw(shape, size, seed), (0.03 * blur) ** 2
    penalty = FairnessPenalty(epsilon, False, cost=cost, debiased=debiased, solver=solver)
    assert_close(
        differentiate(penalty, scores, groups=groups),
        reference.penalty(scores, groups, epsilon, cost, debiased),
    )


def check_awkward_pair(seed, cost):
    random = np.random.default_rng(seed)

    def sample():
        size = random.choice([1, 2, 3, 10, 40, 150])
        kinds = [
            random.normal(size=size),
            random.standard_cauchy(size),
            random.integers(5, size=size),
            random.normal(3 * random.integers(2, size=size), 0.05),
        ]
        weights = [np.ones(size), random.random(size), random.lognormal(0, 3, size)]
        return kinds[random.integers(4)] * random.choice([1.0, 0.1]), weights[random.integers(3)]

    (x, p), (y, q), epsilon = sample(), sample(), 10 ** random.uniform(-4, 2)
    found = differentiate(sinkhorn_distance, x, y, epsilon=epsilon, x_weights=p, y_weights=q, cost=cost)
    assert_close(found, reference.distance(x, y, epsilon, cost, True, p, q))


@each_cost
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("blur", [0.01, 0.3, 10])
def test_each_shape_of_scores(shape, blur, cost):
    check_penalty(shape, 160, blur, cost)


@each_cost
@pytest.mark.parametrize("blur", [0.03, 1])
def test_the_raw_value(blur, cost):
    check_penalty("skewed", 160, blur, cost, debiased=False)


@each_cost
@pytest.mark.parametrize("epsilon", [1e-3, 1e-2, 1.0])
def test_pot_as_the_solver(epsilon, cost):
    scores, groups = draw("normal", 128)
    scores = (scores - 0.3) / 0.03
    found = differentiate(FairnessPenalty(epsilon, False, cost=cost, solver="pot"), scores, groups=groups)
    assert_close(found, reference.penalty(scores, groups, epsilon, cost))


@each_cost
@pytest.mark.parametrize("seed", range(40))
def test_awkward_weighted_pairs(seed, cost):
    check_awkward_pair(seed, cost)


@each_cost
@pytest.mark.parametrize("noise", [1e-2, 1e-4])
def test_nearly_equal_samples(noise, cost):
    random = np.random.default_rng(0)
    x = random.normal(size=600)
    y = x + noise * random.normal(size=600)
    found = differentiate(sinkhorn_distance, x, y, epsilon=0.1, cost=cost)
    assert_close(found, reference.distance(x, y, 0.1, cost))


@pytest.mark.slow
@each_cost
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("blur", BLURS)
def test_each_shape_at_every_epsilon(shape, blur, cost):
    check_penalty(shape, 32, blur, cost, seed=1)
    check_penalty(shape, 512, blur, cost, seed=1)


@pytest.mark.slow
@each_cost
def test_a_thousand_awkward_pairs(cost):
    for seed in range(40, 1040):
        check_awkward_pair(seed, cost)
