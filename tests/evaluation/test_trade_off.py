from dataclasses import replace

import numpy as np
import pytest

from fairray.config.fairness import Fairness
from fairray.data.groups import Groups
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.rules import Threshold
from fairray.evaluation.tasks import task_for
from fairray.evaluation.trade_off import chosen, measure
from fairray.results import Strength


@pytest.mark.parametrize(
    ("gaps", "refused", "max_loss", "kept"),
    [
        ([0.2, 0.15, 0.1, 0.12], [], 0.01, 2),
        ([0.2, 0.15, 0.1, 0.08], [2], 0.01, 1),
        ([0.2, 0.15], [1], 0.01, 0),
        ([0.2, 0.25], [], 0.01, 0),
        ([0.04, 0.01], [], 0.01, 0),
        ([None, None], [1], 0.01, 0),
        ([0.2, 0.25], [1], None, 1),
    ],
)
def test_the_smallest_gap_before_any_objection_is_kept(gaps, refused, max_loss, kept):
    path = [
        Strength(
            strength=place,
            gap=gap,
            gap_floor={"mean": 0.05, "p95": 0.1},
            objection="no" * (place in refused) or None,
        )
        for place, gap in enumerate(gaps)
    ]
    assert chosen(Fairness(method="refit", max_loss=max_loss), path).strength == kept


def test_what_could_pass_for_fairness_is_objected_to(make_job):
    random = np.random.default_rng(0)
    labels, rural = random.integers(2, size=4000), random.random(4000) < 0.1
    plain = Predictions(
        subjects=np.arange(4000),
        attributes={"clinic": Groups(1 - rural, ["rural", "urban"])},
        labels=labels,
        scores=random.normal(2 * labels - 1),
        task=task_for(["no", "yes"]),
        rule=Threshold(0),
    )
    job, noise = make_job("fairness.method=refit", "fairness.max_loss=0.03"), random.normal(size=4000)

    def objection(scores, converged=True):
        return measure(job, 1, plain, replace(plain, scores=scores), converged=converged).objection

    assert objection(plain.scores) is None
    assert objection(plain.scores, converged=False) == "the distance did not converge"
    assert "collapsed" in objection(0 * plain.scores)
    assert objection(plain.scores + noise).startswith("AUC fell by")
    assert objection(plain.scores + noise * rural) == 'it harmed group "rural"'
