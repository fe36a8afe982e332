"""What a reader of a verdict should also know."""

from typing import Any

from fairray.evaluation.verdict import below
from fairray.evaluation.wording import groups_named, listing, points


def caveats_of(comparison: dict[str, Any]) -> list[str]:
    control, candidate, caveats = comparison["control"], comparison["candidate"], []
    if candidate["runs"] == 1:
        caveats.append(
            "Each arm has one seed, so the verdict is about these two models only: training again with "
            "another seed can give another answer. Compare several seeds to judge the method."
        )
    elif control["runs"] == 1:
        caveats.append(
            "The control is a single model, so only the candidate's variation over seeds is counted."
        )
    if comparison["left_out"] and comparison["change"]["gap"] is not None:
        caveats.append(
            f"The gap cannot be estimated in full for {groups_named(comparison['left_out'])} (too few "
            "rows, or a class is missing), so the true gap may be larger."
        )
    if control.get("gap_floor") and control["gap"] <= control["gap_floor"]["p95"]:
        caveats.append(
            "The control's gap is within its noise floor, so these rows leave little room to show a fall."
        )
    if candidate.get("gap_floor") and candidate["gap"] > candidate["gap_floor"]["p95"]:
        caveats.append(
            "The candidate's gap is above its noise floor: the groups are still not served equally."
        )
    # The verdict guards AUC, but a patient meets the decision: equal rates can mean more missed cases.
    for name in ("sensitivity", "specificity"):
        falls = [
            f'by {points(-change[name])} points for group "{group}"'
            for group, change in comparison["change"]["groups"].items()
            if below(change, name, 0)
        ]
        if falls:
            caveats.append(f"In the candidate's decisions, {name} fell {listing(falls)}.")
    if missing := comparison["missing"]:
        caveats.append(f"Rows with no {comparison['attribute']} count overall but in no group: {missing:,}.")
    if missing := comparison["missing_labels"]:
        caveats.append(f"Rows with no label are left out of the figures that need one: {missing:,}.")
    return caveats
