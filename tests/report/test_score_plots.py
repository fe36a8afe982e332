import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fairray.data.groups import Groups
from fairray.report.plots.scores import FALSE_POSITIVE_RATES, MOST_GROUPS, drawn_groups, mean_roc
from tests.evaluation.tables import random_table


@pytest.mark.parametrize(("classes", "digits"), [(2, 12), (2, 1), (3, 12)])
def test_the_area_under_a_drawn_curve_is_the_groups_auc(classes, digits):
    run = random_table(0, rows=900, classes=classes, digits=digits)
    rows = run.attributes["a"].codes == 1
    area = np.trapezoid(mean_roc([run], rows), FALSE_POSITIVE_RATES)
    assert area == pytest.approx(
        roc_auc_score(run.labels[rows], run.scores[rows], multi_class="ovr"), abs=0.003
    )


def test_of_many_groups_the_largest_are_drawn():
    groups = Groups(np.repeat(np.arange(30), np.arange(30)), list(map(str, range(30))))
    assert drawn_groups(groups) == list(range(30 - MOST_GROUPS, 30))
