"""The rule that turns a comparison's intervals into a verdict and one sentence."""

from typing import Any

from fairray.evaluation.wording import groups_named, listing, name_of, points, span

Record = dict[str, Any]


def guards(gap: str, labelled: bool) -> tuple[list[str], list[str]]:
    """The overall figures that must stay within the margin, and those that may fall for no group."""
    retrieval = ["recall"] if gap == "recall_gap" else []
    return (
        (["auc", "balanced_accuracy", *retrieval], ["auc", *retrieval])
        if labelled
        else (retrieval, retrieval)
    )


def below(record: Record, name: str, bound: float) -> bool:
    """Whether the figure's whole interval lies below the bound."""
    interval = record.get(f"{name}_interval")
    return interval is not None and interval[1] < bound


def above(record: Record, name: str, bound: float) -> bool:
    interval = record.get(f"{name}_interval")
    return interval is not None and interval[0] > bound


def judge(comparison: Record) -> Record:
    """`verdict`, `reason`, `harmed` and `harm_not_excluded`, from each arm's figures and their changes."""
    margin, groups = comparison["margin"], comparison["change"]["groups"]
    overall, per_group = guards(comparison["gap"], bool(comparison["classes"]))
    harmed = [group for group, of in groups.items() if any(below(of, name, 0) for name in per_group)]
    unsure = [
        group for group, of in groups.items() if not all(above(of, name, -margin) for name in per_group)
    ]
    verdict, reason = _after_collapse(comparison) or _from_intervals(comparison, overall, per_group, harmed)
    if verdict == "improved" and unsure:
        reason += f", though a loss beyond the margin cannot be ruled out for {groups_named(unsure)}"
    reason = f"{reason[0].upper()}{reason[1:]}."
    return {"verdict": verdict, "reason": reason, "harmed": harmed, "harm_not_excluded": unsure}


def _after_collapse(comparison: Record) -> tuple[str, str] | None:
    control, candidate = comparison["control"], comparison["candidate"]
    if not (control["collapsed"] or candidate["collapsed"]):
        return None
    name, arm = ("candidate", candidate) if candidate["collapsed"] else ("control", control)
    runs = f" in {arm['collapsed']} of {arm['runs']} runs" if arm["runs"] > 1 else ""
    cause = f"the {name} collapsed{runs} ({arm['gap_reason'].partition(': ')[2]})"
    if control["collapsed"]:
        also = ", as did the control" if candidate["collapsed"] else ""
        return "inconclusive", f"{cause}{also}, so there is no gap to compare"
    return "worse", f"{cause}, which is a failure and not fairness"


def _from_intervals(
    comparison: Record, overall: list[str], per_group: list[str], harmed: list[str]
) -> tuple[str, str]:
    change, margin = comparison["change"], comparison["margin"]
    gap, allowed = _describe_gap(comparison), f"the {margin * 100:g}-point margin"
    measure = " or ".join(map(name_of, per_group))
    losses = [
        f"overall {name_of(name)} fell by {points(-change[name])} points, more than {allowed}"
        for name in overall
        if below(change, name, -margin)
    ]
    # Without a fall in the gap, only a loss beyond the margin is decisive: among many groups, chance
    # alone often puts one interval just below zero.
    grave = any(below(of, name, -margin) for of in change["groups"].values() for name in per_group)
    clearly_worse = bool(losses) or grave or above(change, "gap", 0)
    if harmed:
        losses.append(f"{measure} fell for {groups_named(harmed)}")
    if not below(change, "gap", 0):
        return "worse" if clearly_worse else "inconclusive", ", and ".join([gap, *losses])
    if losses:
        return "levelled down", f"{gap}, but {', and '.join(losses)}"
    if doubtful := [name_of(name) for name in overall if not above(change, name, -margin)]:
        return (
            "inconclusive",
            f"{gap}, but a loss beyond {allowed} in {listing(doubtful)} cannot be ruled out",
        )
    chance = {"auc": 0.5, "balanced_accuracy": 1 / len(comparison["classes"])} if "auc" in overall else {}
    if not all(above(comparison["candidate"], name, level) for name, level in chance.items()):
        return "inconclusive", f"{gap}, but the candidate is not clearly better than guessing"
    kept = f"overall {listing(map(name_of, overall))} held within {allowed}"
    return "improved", f"{gap}; {kept}; and no group's {measure} clearly fell"


def _describe_gap(comparison: Record) -> str:
    control, candidate, change = (comparison[name] for name in ("control", "candidate", "change"))
    gap = f"the {name_of(comparison['gap'])} by {comparison['attribute']}"
    if change["gap"] is None:
        return f"{gap} cannot be estimated, because no two groups have the rows it needs"
    if omitted := comparison["left_out"]:
        gap += f" (not estimable in full for {groups_named(omitted)})"
    ends = f"from {points(control['gap'])} to {points(candidate['gap'])} points"
    if change["gap_interval"] is None:
        return f"{gap} went {ends}, on too few subjects to tell that from chance"
    detail = f"(change {points(change['gap'], True)}, 95% interval {span(change['gap_interval'], True)})"
    if below(change, "gap", 0) or above(change, "gap", 0):
        return f"{gap} {'fell' if change['gap'] < 0 else 'rose'} {ends} {detail}"
    return f"{gap} went {ends} {detail}, which chance could explain"
