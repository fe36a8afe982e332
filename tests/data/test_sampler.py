import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairray import UserError
from fairray.data.sampler import StratifiedSampler

SIZES = st.lists(st.integers(1, 200), min_size=1, max_size=8)


def strata_of(sizes):
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))


@given(SIZES, st.integers(8, 64), st.booleans(), st.integers(0, 30))
def test_every_batch_is_full_holds_every_group_and_weights_them_back(sizes, batch_size, balanced, step):
    strata = strata_of(sizes)
    draw = StratifiedSampler(strata, batch_size, seed=1, balanced=balanced).draw(step)
    assert len(draw.rows) == min(batch_size, len(strata))
    assert set(strata[draw.rows]) == set(strata)
    shares = np.bincount(strata[draw.rows], draw.weights) / len(draw.rows)
    np.testing.assert_allclose(shares, np.array(sizes) / sum(sizes))


def test_an_epoch_deals_each_row_once():
    sampler = StratifiedSampler(strata_of([37, 63, 300]), 50, seed=0)
    for epoch in range(3):
        rows = [sampler.draw(8 * epoch + step).rows for step in range(8)]
        assert sorted(np.concatenate(rows)) == list(range(400))


def test_a_batch_depends_on_the_seed_and_the_step_and_not_on_what_was_drawn_before():
    strata = strata_of([3, 90, 200])
    running = StratifiedSampler(strata, 32, seed=4)
    batches = [running.draw(step).rows.tolist() for step in range(25)]
    assert StratifiedSampler(strata, 32, seed=4).draw(14).rows.tolist() == batches[14]
    assert StratifiedSampler(strata, 32, seed=5).draw(14).rows.tolist() != batches[14] != batches[4]


def test_balanced_batches_hold_equal_groups():
    strata = strata_of([5, 50, 500])
    assert (
        np.bincount(strata[StratifiedSampler(strata, 30, 0, balanced=True).draw(3).rows]).tolist() == [10] * 3
    )


def test_a_batch_too_small_for_the_groups_is_refused():
    with pytest.raises(UserError, match="batch_size"):
        StratifiedSampler(np.arange(10), 4, 0)
