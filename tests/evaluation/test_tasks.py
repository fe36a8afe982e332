import numpy as np
import pytest
import torch
from scipy.special import softmax

from fairray.evaluation.tasks import task_for
from tests.evaluation.tables import random_table


@pytest.mark.parametrize("classes", [2, 4])
def test_scores_and_decisions_outlast_being_stored(classes):
    held_out = random_table(0, classes=classes)
    task, rule = held_out.task, held_out.task.fit_rule(held_out)
    columns = task.to_columns(held_out.scores)
    assert list(columns) == (["score"] if classes == 2 else [f"score_c{code}" for code in range(4)])
    read = task.read_rule(rule.stored()).decide(task.from_columns(list(columns.values())))
    assert np.array_equal(read, held_out.decided_by(rule).decisions) and len(set(read)) == classes


def test_of_two_classes_the_score_and_the_margin_are_the_seconds():
    task, logits = task_for(["no", "yes"]), torch.tensor([[1.0, 3.0], [2.0, 0.5]])
    expected = softmax(logits.numpy(), axis=1)[:, 1]
    np.testing.assert_allclose(task.from_probabilities(task.probabilities(logits)), expected, rtol=1e-6)
    assert task.margins(logits).tolist() == [[2], [-1.5]]
    assert task.outcomes(np.array([0, 1, -1]))[0].tolist() == [0, 1, -1]


def test_a_fixed_threshold_is_kept_whatever_the_held_out_rows_say():
    held_out = random_table(0)
    assert (
        held_out.task.fit_rule(held_out, 0.9).threshold == 0.9 != held_out.task.fit_rule(held_out).threshold
    )
