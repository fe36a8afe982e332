from dataclasses import replace

import numpy as np
import pytest

from fairray.evaluation import predictions
from fairray.evaluation.auditing import audit
from fairray.evaluation.rules import Threshold
from tests.evaluation.simulation import Cohort, Method


@pytest.mark.parametrize("classes", [2, 3])
def test_the_shortcuts_give_the_same_figures_and_nearly_the_same_intervals_and_floors(monkeypatch, classes):
    rows = Cohort(0, 3000, classes=classes).train(Method(bias=0.5))
    rows = replace(rows, scores=rows.scores.round(2), rule=rows.task.read_rule({"threshold": 0.5}))
    if classes == 2:
        rows = replace(rows, folds=rows.subjects % 2, fold_rules=[Threshold(0.5), Threshold(0.55)])
    monkeypatch.setattr("fairray.evaluation.auditing.group_distances", lambda rows, of: [{}] * len(of.names))
    exact = audit(rows, resamples=500)
    monkeypatch.setattr(predictions, "LARGE_ROWS", 1000)
    monkeypatch.setattr(predictions, "BUNDLES", 1024)
    quick = audit(replace(rows), resamples=500)

    assert replace(rows).unit_count == 1024
    ages = [of.attributes["age"] for of in (exact, quick)]
    for first, second in [(exact, quick), [of.groups["group 3"] for of in ages]]:
        for name in ("auc", "average_precision", "sensitivity", "specificity"):
            assert second.estimate(name).value == pytest.approx(first.estimate(name).value, abs=1e-12)
            width = np.ptp(first.estimate(name).interval)
            assert second.estimate(name).interval == pytest.approx(
                first.estimate(name).interval, abs=0.15 * width
            )
    for gap in ("eodds", "dpd", "auc_gap", "recall_gap"):
        assert ages[1].estimate(gap).floor.mean == pytest.approx(ages[0].estimate(gap).floor.mean, rel=0.12)
