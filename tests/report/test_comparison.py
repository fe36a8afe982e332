from fairray.experiments.comparison import compare_runs
from fairray.report.pages import write_comparison_report
from tests.evaluation.folders import write_arm
from tests.evaluation.simulation import Cohort, Method
from tests.report.pages import AWKWARD_NAMES, Page, comparison_report


def test_the_page_opens_with_the_verdict_and_shows_the_comparisons_own_figures(tmp_path):
    comparison, path = comparison_report(tmp_path, Cohort(0, names=AWKWARD_NAMES), seeds=(0, 1, 2))
    page, change = Page(path), comparison.change
    assert (
        f"{comparison.verdict.capitalize()} {comparison.headline} Missed cases and false" in page.text[:400]
    )
    assert comparison.reason in page.text
    assert all(caveat in page.text for caveat in comparison.caveats)
    low, high = change.gap_interval
    assert (
        f"{100 * change.gap:+.1f} {100 * low:+.1f} to {100 * high:+.1f} Met: must clearly fall" in page.text
    )
    assert "fairness.lambda 0.0 1.0" in page.text
    assert "script" not in page.tags and set(AWKWARD_NAMES) <= set(page.drawn)
    assert "private-" not in page.source


def test_a_validation_comparison_without_a_label_says_so_first(tmp_path):
    options = {"overrides": {"evaluation.test": False}, "labelled": False, "split": "validation"}
    page = Page(comparison_report(tmp_path, Cohort(1, subjects=150), **options)[1])
    assert "Validation split, not the final test" in page.text[:150]
    assert "Recall gap by age" in page.text and "AUC" not in page.text


def test_a_collapsed_candidate_has_no_gap_on_the_page(tmp_path):
    cohort = Cohort(2, subjects=150)
    control = write_arm(tmp_path / "a", cohort, Method(), overrides={"train.epochs": 0})
    candidate = write_arm(tmp_path / "b", cohort, Method(), seeds=(0, 1), threshold=1.0)
    path = write_comparison_report(
        compare_runs(control, candidate), control, candidate, tmp_path / "page.html"
    )
    page = Page(path)
    assert (
        "Worse The candidate collapsed" in page.text and "not estimable not estimable Not proven" in page.text
    )
