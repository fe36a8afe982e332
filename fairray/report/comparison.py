"""The report on a candidate against its control, which opens with the verdict."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fairray.evaluation import read_predictions
from fairray.evaluation.runs import job_differences
from fairray.evaluation.verdict import above, below, guards
from fairray.evaluation.wording import name_of
from fairray.folder import RunFolder
from fairray.report.drawing import CANDIDATE, CONTROL
from fairray.report.interval_figures import changes, gaps_and_floors, group_intervals
from fairray.report.page import sentence, write_page
from fairray.report.run import MOST_ROWS
from fairray.report.score_figures import MOST_GROUPS, Arm, roc_curves, score_distributions
from fairray.report.training_figures import training_curves


def write_comparison_report(
    comparison: dict[str, Any], control: Sequence[RunFolder], candidate: Sequence[RunFolder], path: Path
) -> Path:
    """Write the page for what `compare_runs` said about these runs."""
    folders = {
        name: sorted(runs, key=lambda run: run.job().train.seed)
        for name, runs in (("control", control), ("candidate", candidate))
    }
    looks = {"control": CONTROL, "candidate": CANDIDATE}
    split, attribute, gap, change = (comparison[key] for key in ("split", "attribute", "gap", "change"))
    labelled = bool(comparison["classes"])
    overall, per_group = guards(gap, labelled)
    arms = [
        Arm(looks[name], [read_predictions(run, split) for run in runs], comparison[name]["thresholds"])
        for name, runs in folders.items()
    ]
    jobs = {name: runs[0].job() for name, runs in folders.items()}
    differences = job_differences(jobs["control"], jobs["candidate"])
    by_group = list(dict.fromkeys([*per_group, *(("sensitivity", "specificity") if labelled else ())]))
    fits = 0 < len(change["groups"]) <= MOST_ROWS
    change_rows = [(f"Overall {name_of(name)}", change, name) for name in overall] + [
        (f"{sentence(name_of(name))}: {group}", record, name)
        for name in per_group
        for group, record in change["groups"].items()
        if fits
    ]
    group_arms = [(look, comparison[name]["groups"]) for name, look in looks.items()]
    return write_page(
        "comparison.html",
        path,
        comparison=comparison,
        jobs=jobs,
        summaries={name: [run.summary() for run in runs] for name, runs in folders.items()},
        differences={
            key: [json.dumps(value, ensure_ascii=False) for value in of] for key, of in differences.items()
        },
        distances_differ=any(key.startswith("fairness.") for key in differences.keys() - {"fairness.lambda"}),
        labelled=labelled,
        overall=overall,
        per_group=per_group,
        unjudged=[
            group
            for group, record in change["groups"].items()
            if not all(record.get(f"{name}_interval") for name in per_group)
        ],
        by_group=by_group,
        above=above,
        below=below,
        most_groups=MOST_GROUPS,
        gap_figure=gaps_and_floors(
            [(look.name, look, comparison[name], "gap") for name, look in looks.items()]
        ),
        change_figure=changes(change_rows, comparison["margin"]),
        group_figure=group_intervals(group_arms, by_group) if fits else None,
        roc_figure=roc_curves(arms, attribute) if labelled and change["groups"] else None,
        score_figure=score_distributions(arms, attribute) if change["groups"] else None,
        training_figure=training_curves(
            [(looks[name], runs) for name, runs in folders.items()], attribute, gap
        ),
    )
