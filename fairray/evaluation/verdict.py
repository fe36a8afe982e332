"""The rule that turns a comparison's intervals into a verdict, and what its reader should also know."""

from typing import Any

from fairray.evaluation.tasks import Task, task_of
from fairray.evaluation.wording import groups_named, listing, name_of, points, span
from fairray.results import Comparison


def guards(task: Task, gap: str) -> tuple[list[str], list[str]]:
    """The overall metrics that must stay within the margin, and those that may fall for no group."""
    retrieval = ["recall"] if gap not in task.gaps else []
    return [*task.guarded, *retrieval], [task.headline, *retrieval]


def judge(comparison: Comparison) -> dict[str, Any]:
    """`verdict`, `reason`, `harmed` and `harm_not_excluded`, from each arm's metrics and their changes."""
    margin, groups = comparison.margin, comparison.change.groups
    overall, per_group = guards(task_of(comparison), comparison.gap)
    harmed = [
        group for group, of in groups.items() if any(of.estimate(name).is_below(0) for name in per_group)
    ]
    unsure = [
        group
        for group, of in groups.items()
        if not all(of.estimate(name).is_above(-margin) for name in per_group)
    ]
    verdict, reason = _after_collapse(comparison) or _from_intervals(comparison, overall, per_group, harmed)
    if verdict == "improved" and unsure:
        reason += f", though a loss beyond the margin cannot be ruled out for {groups_named(unsure)}"
    reason = f"{reason[0].upper()}{reason[1:]}."
    return {"verdict": verdict, "reason": reason, "harmed": harmed, "harm_not_excluded": unsure}


def _after_collapse(comparison: Comparison) -> tuple[str, str] | None:
    control, candidate = comparison.control, comparison.candidate
    if not (control.collapsed or candidate.collapsed):
        return None
    name, arm = ("candidate", candidate) if candidate.collapsed else ("control", control)
    runs = f" in {arm.collapsed} of {arm.runs} runs" if arm.runs > 1 else ""
    cause = f"the {name} collapsed{runs} ({arm['gap_reason'].partition(': ')[2]})"
    if control.collapsed:
        also = ", as did the control" if candidate.collapsed else ""
        return "inconclusive", f"{cause}{also}, so there is no gap to compare"
    return "worse", f"{cause}, which is a failure and not fairness"


def _from_intervals(
    comparison: Comparison, overall: list[str], per_group: list[str], harmed: list[str]
) -> tuple[str, str]:
    change, margin = comparison.change, comparison.margin
    gap, allowed = _describe_gap(comparison), f"the {margin * 100:g}-point margin"
    measure = " or ".join(map(name_of, per_group))
    losses = [
        f"overall {name_of(name)} fell by {points(-change[name])} points, more than {allowed}"
        for name in overall
        if change.estimate(name).is_below(-margin)
    ]
    # Without a fall in the gap, only a loss beyond the margin is decisive: among many groups, chance
    # alone often puts one interval just below zero.
    grave = any(of.estimate(name).is_below(-margin) for of in change.groups.values() for name in per_group)
    clearly_worse = bool(losses) or grave or change.estimate("gap").is_above(0)
    if harmed:
        losses.append(f"{measure} fell for {groups_named(harmed)}")
    if not change.estimate("gap").is_below(0):
        return "worse" if clearly_worse else "inconclusive", ", and ".join([gap, *losses])
    if losses:
        return "levelled down", f"{gap}, but {', and '.join(losses)}"
    if doubtful := [name_of(name) for name in overall if not change.estimate(name).is_above(-margin)]:
        return (
            "inconclusive",
            f"{gap}, but a loss beyond {allowed} in {listing(doubtful)} cannot be ruled out",
        )
    chance = task_of(comparison).chance
    if not all(comparison.candidate.estimate(name).is_above(level) for name, level in chance.items()):
        return "inconclusive", f"{gap}, but the candidate is not clearly better than guessing"
    kept = f"overall {listing(map(name_of, overall))} held within {allowed}"
    return "improved", f"{gap}; {kept}; and no group's {measure} clearly fell"


def _describe_gap(comparison: Comparison) -> str:
    before, after, change = (
        comparison.control.gap,
        comparison.candidate.gap,
        comparison.change.estimate("gap"),
    )
    gap = f"the {name_of(comparison.gap)} by {comparison.attribute}"
    if change.value is None:
        return f"{gap} cannot be estimated, because no two groups have the rows it needs"
    if comparison.left_out:
        gap += f" (not estimable in full for {groups_named(comparison.left_out)})"
    ends = f"from {points(before)} to {points(after)} points"
    if change.interval is None:
        return f"{gap} went {ends}, on too few subjects to tell that from chance"
    detail = f"(change {points(change.value, True)}, 95% interval {span(change.interval, True)})"
    if change.is_below(0) or change.is_above(0):
        return f"{gap} {'fell' if change.value < 0 else 'rose'} {ends} {detail}"
    return f"{gap} went {ends} {detail}, which chance could explain"


def caveats_of(comparison: Comparison) -> list[str]:
    control, candidate, caveats = comparison.control, comparison.candidate, []
    if candidate.runs == 1:
        caveats.append(
            "Each arm has one seed, so the verdict is about these two models only: training again with "
            "another seed can give another answer. Compare several seeds to judge the method."
        )
    elif control.runs == 1:
        caveats.append(
            "The control is a single model, so only the candidate's variation over seeds is counted."
        )
    if comparison.left_out and comparison.change.gap is not None:
        caveats.append(
            f"The gap cannot be estimated in full for {groups_named(comparison.left_out)} (too few "
            "rows, or a class is missing), so the true gap may be larger."
        )
    if control.gap_floor and not control.estimate("gap").exceeds_floor:
        caveats.append(
            "The control's gap is within its noise floor, so these rows leave little room to show a fall."
        )
    if candidate.estimate("gap").exceeds_floor:
        caveats.append(
            "The candidate's gap is above its noise floor: the groups are still not served equally."
        )
    # The verdict guards AUC, but a patient meets the decision: equal rates can mean more missed cases.
    for name in ("sensitivity", "specificity"):
        falls = [
            f'by {points(-change[name])} points for group "{group}"'
            for group, change in comparison.change.groups.items()
            if change.estimate(name).is_below(0)
        ]
        if falls:
            caveats.append(f"In the candidate's decisions, {name} fell {listing(falls)}.")
    if missing := comparison.missing:
        caveats.append(f"Rows with no {comparison.attribute} count overall but in no group: {missing:,}.")
    if missing := comparison.missing_labels:
        caveats.append(f"Rows with no label are left out of the metrics that need one: {missing:,}.")
    return caveats
