"""The report on one run. It has no control, so it sets each gap against its noise floor."""

from pathlib import Path
from typing import Any

from fairray.evaluation import read_predictions
from fairray.folder import RunFolder
from fairray.report.drawing import AFTER, BEFORE
from fairray.report.interval_figures import gaps_and_floors, group_intervals
from fairray.report.page import write_page
from fairray.report.score_figures import MOST_GROUPS, Arm, roc_curves, score_distributions
from fairray.report.training_figures import training_curves

# Beyond this, a figure with a row per group is longer than a page.
MOST_ROWS = 28


def write_run_report(folder: RunFolder) -> Path:
    """Write report.html into the run's folder, on the test split if the run opened it."""
    job, summary, metrics = folder.job(), folder.summary(), folder.metrics()
    split = "test" if "test" in metrics else "validation"
    audit, attribute, gap = metrics[split], str(job.comparison.attribute), str(job.comparison.gap)
    labelled = bool(summary.get("classes"))
    gaps = list(dict.fromkeys([gap, *(("eodds", "dpd", "auc_gap") if labelled else ())]))
    attributes = {attribute: audit["attributes"][attribute], **audit["attributes"]}
    arms = [Arm(AFTER, [read_predictions(folder, split)], [audit["threshold"]])]
    if labelled and summary.get("steps"):
        arms.insert(0, Arm(BEFORE, [read_predictions(folder, split, "initial_score")], [None]))
    plotted = (
        ["auc", "sensitivity", "specificity"] if labelled else ["recall_at_1", "recall_at_5", "recall_at_10"]
    )
    return write_page(
        "run.html",
        folder.report_file,
        job=job,
        summary=summary,
        split=split,
        audit=audit,
        attribute=attribute,
        attributes=attributes,
        gap=gap,
        gaps=gaps,
        labelled=labelled,
        standing=standing,
        most_groups=MOST_GROUPS,
        gap_figure=gaps_and_floors([(name, AFTER, of, gap) for name, of in attributes.items()]),
        group_figures={
            name: group_intervals([(AFTER, of["groups"])], plotted)
            for name, of in attributes.items()
            if 0 < len(of["groups"]) <= MOST_ROWS
        },
        roc_figure=roc_curves(arms, attribute) if labelled and attributes[attribute]["groups"] else None,
        score_figure=score_distributions(arms, attribute) if attributes[attribute]["groups"] else None,
        training_figure=training_curves([(AFTER, [folder])], attribute, gap),
    )


def standing(record: dict[str, Any], gap: str) -> str:
    """What the noise floor and the interval say together.

    `above` and `within`: they agree. `borderline`: above the floor, but the interval reaches zero.
    `masked`: a small group lifts the floor above the gap, yet the interval shows that two groups differ.
    """
    if record[gap] is None or not record.get(f"{gap}_floor"):
        return "unknown"
    differ = record[f"{gap}_interval"][0] > 0
    if record[gap] > record[f"{gap}_floor"]["p95"]:
        return "above" if differ else "borderline"
    return "masked" if differ else "within"
