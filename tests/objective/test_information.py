import numpy as np
import pytest
import scipy.stats
import torch

from fairray.objective import entropy, kl_divergence, self_information


def test_self_information_counts_halvings_in_bits():
    assert self_information([1, 0.5, 0.125, 0], base=2).tolist() == pytest.approx([0, 1, 3, np.inf])


@pytest.mark.parametrize("base", [np.e, 2])
def test_entropy_and_kl_match_scipy_along_the_last_dimension(base):
    p, q = np.random.default_rng(0).dirichlet(np.ones(5), size=(2, 3))
    np.testing.assert_allclose(entropy(p, base=base), scipy.stats.entropy(p, base=base, axis=1))
    np.testing.assert_allclose(kl_divergence(p, q, base=base), scipy.stats.entropy(p, q, base=base, axis=1))


def test_an_impossible_outcome_adds_nothing_and_keeps_gradients_finite():
    p = torch.tensor([0.5, 0.5, 0], requires_grad=True)
    values = torch.stack([entropy(p), kl_divergence(p, torch.tensor([0.25, 0.75, 0]))])
    assert values.tolist() == pytest.approx([np.log(2), np.log(4 / 3) / 2])
    assert torch.autograd.grad(values.sum(), p)[0].isfinite().all()


def test_kl_is_infinite_when_q_rules_out_what_p_allows():
    assert kl_divergence([0.5, 0.5], [1, 0]) == np.inf


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: entropy([]), "is empty"),
        (lambda: entropy([0.5, 0.6]), "must add up to 1"),
        (lambda: self_information([-0.1]), "between 0 and 1"),
        (lambda: self_information([np.nan]), "no NaN"),
        (lambda: kl_divergence([1], [0.5, 0.5]), "must agree"),
        (lambda: entropy([1], base=1), "base must be above 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
