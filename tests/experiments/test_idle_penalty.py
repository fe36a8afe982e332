import numpy as np
import pytest
import torch

from fairray.data.groups import Groups
from fairray.evaluation.auditing import audit
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.rules import Threshold
from fairray.evaluation.tasks import task_for
from fairray.experiments.idle_penalty import idle_penalty_warnings
from fairray.results import HistoryEntry
from fairray.training.embedding import Embeddings
from fairray.training.gradient_share import GradientShare
from tests.support import FROZEN, train_briefly
from tests.training.preparation import prepared


def scored(shift, seed):
    random = np.random.default_rng(seed)
    labels, clinics = random.integers(2, size=(2, 2000))
    return Predictions(
        subjects=np.arange(2000),
        attributes={"clinic": Groups(clinics, ["rural", "urban"])},
        labels=labels,
        scores=random.normal(2 * labels - 1 + shift * clinics),
        task=task_for(["no", "yes"]),
        rule=Threshold(0),
    )


def warned_of(job, seen, unseen, seed):
    training, validation = scored(seen, 2 * seed), scored(unseen, 2 * seed + 1)
    entry = HistoryEntry(
        kind="epoch",
        step=9,
        time=0,
        epoch=3,
        training=audit(training, resamples=0),
        validation=audit(validation, resamples=0),
    )
    return any(
        "no longer sees the gap" in text for text in idle_penalty_warnings(job, [entry], 3, validation)
    )


def test_a_gap_that_only_unseen_rows_have_is_warned_of(make_job):
    job = make_job()
    assert warned_of(job, 0, 1, 0)
    assert not warned_of(job, 1, 1, 0) and not warned_of(make_job("fairness.lambda=0"), 0, 1, 0)
    # Without any gap, validation passes the noise floor's 95th percentile now and then.
    assert np.mean([warned_of(job, 0, 0, seed) for seed in range(40)]) <= 0.05


@pytest.mark.parametrize(("strength", "warned"), [(1e-5, True), (10, False), (0, False)])
def test_a_negligible_share_of_the_gradient_is_warned_of(make_job, tmp_path, strength, warned):
    folder = train_briefly(make_job(*FROZEN, "train.epochs=1", f"fairness.lambda={strength}"), tmp_path)
    assert any("of the gradient" in warning for warning in folder.summary().warnings) == warned
    *steps, epoch = folder.history()
    assert all(("penalty_gradient_share" in step.metrics) == bool(strength) for step in steps)
    assert epoch.training.count == epoch.validation.count and epoch.training.auc != epoch.validation.auc


def test_the_share_is_of_the_gradients_that_reach_a_tower_which_trains(make_job):
    *_, encoder = prepared(make_job("model.train_image=none"))
    share = GradientShare(encoder)
    embeddings = Embeddings(*torch.ones(3, 4, requires_grad=True))
    rest, penalty = (share.watch(term, embeddings) for term in ("rest", "penalty"))
    (3 * rest.texts + 4 * rest.classes + 15 * penalty.texts + 100 * penalty.images).sum().backward()
    assert share.measured()["penalty_gradient_share"] == pytest.approx(15 / (15 + 5))
