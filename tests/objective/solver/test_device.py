import numpy as np
import pytest
import torch

from fairray.objective import FairnessPenalty
from fairray.objective.penalty import Cases
from fairray.objective.solver import device, iteration
from tests.objective import reference
from tests.objective.scores import SHAPES, assert_close, draw, findings


def solve(scores, cases, epsilon, standardize=True, debiased=True):
    solved = device.solve(
        *(torch.tensor(of) for of in (scores, cases.groups, cases.labels, cases.masses)),
        group_count=int(cases.groups.max()) + 1,
        label_count=2,
        epsilon=epsilon,
        standardize=standardize,
        debiased=debiased,
    )
    return solved._make(of.numpy() for of in solved)


def one_case(groups):
    return Cases(groups[None], np.zeros_like(groups)[None], np.full((1, len(groups)), 1 / len(groups)))


@pytest.mark.parametrize("debiased", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_it_matches_the_dense_solution(shape, debiased):
    scores, groups = draw(shape, 96)
    for epsilon in (1e-5, 1e-3):
        solved = solve(scores[None], one_case(groups), epsilon, standardize=False, debiased=debiased)
        expected = reference.penalty(scores, groups, epsilon, debiased=debiased)
        assert_close((solved.shares.sum(), solved.gradients[0]), expected, 1e-5)
        assert solved.converged


@pytest.mark.parametrize("epsilon", [1e-3, 0.01, 1])
def test_it_matches_the_host_with_weights_and_unknown_labels_and_groups(epsilon):
    (scores, cases), random = findings(6, 128), np.random.default_rng(1)
    cases.masses[:] = random.dirichlet(np.full(128, 3), size=6)
    cases.labels[1], cases.labels[2], cases.labels[3, :50] = 1, -1, -1
    cases.groups[0, cases.groups[0] == 3] = -1
    cases.masses[4], scores[5, 64:] = np.repeat([0, 1 / 32], [96, 32]), scores[5, :64]
    found, expected = solve(scores, cases, epsilon), FairnessPenalty(epsilon).solve_cases(scores, cases)
    np.testing.assert_allclose(found.shares, expected.shares, rtol=1e-3, atol=1e-7)
    assert max(map(reference.relative_error, found.gradients, expected.gradients)) < 1e-3
    assert found.converged and np.isnan(found.shares[2]).all()


def test_equal_scores_give_zero_and_no_nan():
    solved = solve(np.full((1, 30), 0.3), one_case(np.arange(30) % 3), 0.01)
    assert solved.converged and np.abs(solved.shares).max() < 1e-12 and not solved.gradients.any()


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [(iteration, "CROSS_STEPS", 1), (device, "SELF_STEPS", 1), (iteration, "MAX_CORRECTION", 1e-3)],
)
def test_a_solve_that_stops_short_says_so(module, name, value, monkeypatch):
    monkeypatch.setattr(module, name, value)
    scores, groups = draw("normal", 96)
    assert not solve(scores[None], one_case(groups), 0.01).converged


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_score_that_is_not_finite_never_looks_like_fairness(value):
    scores, groups = draw("normal", 32)
    scores[5] = value
    solved = solve(scores[None], one_case(groups), 0.01)
    assert not solved.converged and np.isnan(solved.gradients).all()
