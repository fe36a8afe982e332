import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from fairray.evaluation.familiarity import FamiliarityTask, fit_familiarity, read_familiarity


def embeddings(random, subjects, rows_each=1, width=64):
    own = random.standard_normal((subjects, 1, width)) * np.geomspace(3, 0.3, width)
    return (own + 0.05 * random.standard_normal((subjects, rows_each, width))).reshape(-1, width)


def fitted(rows, rows_each=1):
    subjects = len(rows) // rows_each
    return fit_familiarity(FamiliarityTask(rows, np.repeat(np.arange(subjects) / subjects, rows_each)), "cpu")


def test_the_distance_is_that_of_scikit_learns_probabilistic_pca():
    rows, new = np.split(embeddings(np.random.default_rng(0), 210), [200])
    familiarity = read_familiarity(fitted(rows)[0].stored())
    assert len(familiarity.axes) == 20
    pca = PCA(20, svd_solver="full").fit(rows)
    expected = np.einsum("ij,jk,ik->i", new - pca.mean_, pca.get_precision(), new - pca.mean_)
    np.testing.assert_allclose(familiarity.distances(torch.from_numpy(new)), expected)


def test_one_new_subject_in_a_hundred_is_flagged_though_subjects_repeat():
    random, shares = np.random.default_rng(0), []
    for _ in range(10):
        familiarity, _ = fitted(embeddings(random, 300, rows_each=4), rows_each=4)
        shares.append(familiarity.flags(torch.from_numpy(embeddings(random, 2000))).double().mean())
    assert 0.002 < np.mean(shares) < 0.015


def test_a_few_subjects_give_no_statistics_and_a_collapsed_model_flags_nothing():
    assert fitted(embeddings(np.random.default_rng(0), 19, rows_each=5), rows_each=5) is None
    familiarity, held_out = fitted(np.full((50, 8), 0.25))
    assert not held_out.any()
    assert familiarity.distances(torch.full((1, 8), 0.25 + 1e-7).double()).item() == pytest.approx(
        0, abs=0.01
    )
