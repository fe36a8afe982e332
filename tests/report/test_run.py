from dataclasses import replace

import numpy as np
import pytest

from fairray.data.groups import Groups
from fairray.storage.folder import RunFolder
from tests.evaluation.simulation import Cohort, Method
from tests.report.pages import AWKWARD_NAMES, Page, run_report


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    path = tmp_path_factory.mktemp("run")
    cohort = Cohort(0, names=AWKWARD_NAMES)
    cohort.codes[:7] = -1
    overrides = {"name": "<b>eyes", "data.manifest": "s3://me:secret@bucket/manifest.csv"}
    report = run_report(
        path, cohort.train(Method(bias=1.5)), overrides, simulated=True, warnings=["<i>Mind."]
    )
    return Page(report), RunFolder(path).metrics()["test"]


def test_the_page_opens_with_the_gap_against_its_floor(written):
    page, audit = written
    age, opening = audit.attributes["age"], page.text[:600]
    assert "Simulated data" in opening and "larger than chance would explain" in opening
    assert f"gap is {100 * age.eodds:.1f} points" in opening
    assert f"seldom more than {100 * age.eodds_floor.p95:.1f}" in opening


def test_each_group_has_its_row_and_the_missing_are_counted(written):
    page, audit = written
    for name, group in audit.attributes["age"].groups.items():
        assert f"{name} {group.count} {100 * group.auc:.1f}" in page.text
        assert (
            f"{name} {group.labels['yes']} {group.labels['no']} {100 * group.selection_rate:.1f}" in page.text
        )
    assert "(missing) 7 " in page.text and "counts in the overall figures and in no gap" in page.text


def test_names_stay_text_in_tables_and_figures(written):
    page, _ = written
    assert not {"script", "b", "i"} & set(page.tags)
    assert all(page.drawn.count(name) == 4 for name in AWKWARD_NAMES)


def test_the_page_holds_no_image_subject_or_password(written):
    page, _ = written
    assert "private-" not in page.source and "secret" not in page.source
    assert "s3://bucket/manifest.csv" in page.text


def test_a_collapsed_model_opens_as_a_failure(tmp_path):
    predictions = Cohort(1, subjects=100).train(Method())
    page = Page(run_report(tmp_path, replace(predictions, scores=np.full(len(predictions), 0.5))))
    assert "The model has failed" in page.text[:200] and "Could be chance" not in page.text


def test_a_group_of_one_class_is_shown_as_not_estimable(tmp_path):
    cohort = Cohort(2, subjects=100, classes=3)
    cohort.labels[cohort.codes == 3] = 0
    page = Page(run_report(tmp_path, cohort.train(Method()), {"evaluation.test": False}))
    assert "cannot be estimated in full for group 3" in page.text and "not estimable" in page.drawn
    assert "Validation split, not the final test" in page.text[:200]


def test_an_untrained_model_without_a_label_is_judged_by_recall(tmp_path):
    predictions = Cohort(3, subjects=100).train(Method(), labelled=False)
    page = Page(run_report(tmp_path, predictions, {"train.epochs": 0}))
    assert "recall gap is" in page.text and "without training" in page.text and "AUC" not in page.text


def test_an_attribute_without_groups_cannot_be_judged(tmp_path):
    predictions = Cohort(4, subjects=50).train(Method())
    nobody = {"age": Groups(np.full(len(predictions), -1), [])}
    assert "cannot be judged" in Page(run_report(tmp_path, replace(predictions, attributes=nobody))).text


def test_a_tiny_group_does_not_hide_a_clear_difference_between_large_ones(tmp_path):
    cohort = Cohort(5, subjects=1500, shares=(0.5, 0.5, 0))
    cohort.codes[:4], cohort.labels[:4] = 2, [0, 0, 1, 1]
    predictions = cohort.train(Method(bias=1.4, positions=(0, 1, 0.5)))
    predictions.scores[:4] = [0.2, 0.8, 0.2, 0.8]
    page = Page(run_report(tmp_path, predictions))
    age = RunFolder(tmp_path).metrics()["test"].attributes["age"]
    assert age.eodds < age.eodds_floor.p95
    assert "some groups do differ" in page.text[:200]
