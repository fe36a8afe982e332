from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fairray.data.groups import Groups
from fairray.errors import UserError
from fairray.evaluation.predictions import Predictions, read_predictions
from fairray.evaluation.tasks import Binary, task_for
from tests.evaluation.folders import write_run
from tests.evaluation.simulation import Cohort, Method
from tests.evaluation.tables import audit_at, table


@pytest.mark.parametrize(("classes", "labelled"), [(2, True), (3, True), (2, False)])
def test_predictions_survive_the_run_folder(tmp_path, classes, labelled):
    cohort = Cohort(0, subjects=100, classes=classes)
    cohort.codes[:5] = -1
    predictions = cohort.train(Method(), labelled)
    read = read_predictions(write_run(tmp_path, predictions), "test")
    assert audit_at(read, 0.5, resamples=20) == audit_at(predictions, 0.5, resamples=20)


def test_a_frame_keeps_missing_values_and_takes_the_chosen_scores():
    frame = pd.DataFrame(
        {"label": ["yes", None, "no"], "initial_score": [0.1, 0.2, 0.3], "sex": ["M", "F", None], "rank": 1}
    )
    predictions = Predictions.from_frame(
        frame, task_for(["no", "yes"]), {"sex": ["F", "M"]}, prefix="initial_score"
    )
    assert predictions.labels.tolist() == [1, -1, 0]
    assert predictions.attributes["sex"].codes.tolist() == [1, 0, -1]
    assert predictions.scores.tolist() == [0.1, 0.2, 0.3]
    assert (predictions.subject_count, predictions.rank) == (3, None)


def test_a_value_outside_the_named_groups_is_refused():
    with pytest.raises(UserError, match="'sex' holds 'X'"):
        Predictions.from_frame(pd.DataFrame({"sex": ["F", "X"]}), task_for([]), {"sex": ["F", "M"]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": [0.1, np.nan]}, "finite"),
        ({"scores": [0.1]}, "shape"),
        ({"scores": None}, "together"),
        ({"labels": [0, 2]}, "codes"),
        ({"labels": [0, 0.5]}, "codes"),
        ({"task": Binary(["no", "no"])}, "name of its own"),
        ({"rank": [0, 1]}, "start at 1"),
        ({"attributes": {"a": Groups([0], ["x"])}}, "shape"),
        ({"subjects": []}, "no rows"),
    ],
)
def test_malformed_predictions_are_refused(change, message):
    with pytest.raises(UserError, match=message):
        replace(table([0, 1], [0.1, 0.9], [0, 0]), **change)
