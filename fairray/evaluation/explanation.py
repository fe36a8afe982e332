"""Puts a verdict into sentences. This comes last, and nothing reads them back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fairray.evaluation.tasks import task_of
from fairray.evaluation.verdict import Fall, Ruling, guards
from fairray.evaluation.wording import (
    about_findings,
    groups_named,
    in_points,
    listing,
    name_of,
    points,
    sentence,
    span,
)
from fairray.results import Comparison, Estimate, Evidence


@dataclass(frozen=True)
class ArmSource:
    """The runs or the table that an arm's predictions came from."""

    name: str = ""
    seeds: list[int] = field(default_factory=list)
    unconverged_steps: int = 0


@dataclass(frozen=True)
class Circumstances:
    """What a comparison's reader must know, and its predictions do not show."""

    split: str = "test"
    simulated: bool = False
    control: ArmSource = field(default_factory=ArmSource)
    candidate: ArmSource = field(default_factory=ArmSource)
    caveats: Sequence[str] = ()
    # How the candidate fails on data from elsewhere, if it does.
    failure: str = ""
    could_use_folds: bool = False


def explained(
    evidence: Evidence, ruling: Ruling, circumstances: Circumstances, with_many_seeds: Mapping[str, Estimate]
) -> Comparison:
    """`with_many_seeds` has the changes as they would be if the seeds' variation were averaged away."""
    where = f"on the {evidence.split} split, " * (evidence.split != "test")
    reason = f"{circumstances.failure} {sentence(where + _reason(evidence, ruling))}.".lstrip()
    fields = evidence.stated()
    if circumstances.failure:
        fields["failure"] = circumstances.failure
    if evidence.findings:
        fields["harmed_findings"] = [
            name for name in evidence.findings if any(of.finding == name for of in ruling.harms)
        ]
        fields["finding_harm_not_excluded"] = ruling.doubtful_findings
    if ruling.verdict == "inconclusive":
        advice = _advice(evidence, ruling, with_many_seeds)
        folds = " A study with --folds 5 lets every row judge." * (
            circumstances.could_use_folds and evidence.folds == 1
        )
        fields["advice"] = advice and advice + folds
    return Comparison(
        **fields,
        verdict=ruling.verdict,
        harmed=[name for name in evidence.change.groups if any(of.group == name for of in ruling.harms)],
        harm_not_excluded=ruling.doubtful_groups,
        reason=reason,
        caveats=[*circumstances.caveats, *_caveats(evidence)],
    )


def _reason(evidence: Evidence, ruling: Ruling) -> str:
    if ruling.ground == "collapse":
        return _describe_collapse(evidence)
    text, margin = _describe_gap(evidence), f"the {evidence.margin * 100:g}-point margin"
    if evidence.unmoved:
        text += f", yet {groups_named(evidence.unmoved)} may be as far apart as any two were before"
    if ruling.harms:
        text += f", {'but' if ruling.ground == 'harm' else 'and'} {_describe_falls(ruling.harms, evidence)}"
    if ruling.ground == "doubt":
        doubtful = listing(map(name_of, ruling.doubtful_metrics))
        text += f", but a loss beyond {margin} in {doubtful} cannot be ruled out"
    if ruling.ground == "guessing":
        text += ", but the candidate is not clearly better than guessing"
    if improved := ruling.verdict == "improved":
        overall = listing(map(name_of, guards(task_of(evidence), evidence.gap)[0]))
        text = "between these two models, " * (evidence.claim == "models") + text
        text += f"; overall {overall} held within {margin}; and no group was clearly harmed"
        if groups := ruling.doubtful_groups:
            text += f", though a loss beyond the margin cannot be ruled out for {groups_named(groups)}"
        if evidence.findings:
            text += "; no finding was clearly harmed either"
        if findings := ruling.doubtful_findings:
            text += f", though such a loss cannot be ruled out for {listing(findings)}"
    if harmless := [fall for fall in ruling.falls if not fall.harms]:
        text += f"; {'even so' if improved else 'also'}, {_describe_falls(harmless, evidence)}"
    return text


def _describe_collapse(evidence: Evidence) -> str:
    control, candidate = evidence.control, evidence.candidate
    name, arm = ("candidate", candidate) if candidate.collapsed else ("control", control)
    runs = f" in {arm.collapsed} of {arm.runs} runs" * (arm.runs > 1)
    text = f"the {name} collapsed{runs} ({arm.collapse_cause})"
    if control.collapsed:
        return f"{text}{', as did the control' * bool(candidate.collapsed)}, so there is no gap to compare"
    return f"{text}, which is a failure and not fairness"


def _describe_falls(falls: list[Fall], evidence: Evidence) -> str:
    clauses, places = [], dict[str, list[str]]()
    for fall in falls:
        subject, size = f"{name_of(fall.metric)} {fall.kind}", f"by {points(fall.size)} points"
        if fall.kind == "collapsed":
            size = str((evidence.findings or {})[fall.finding or ""].candidate.collapse_cause)
        elif fall.against_group_margin:
            size += f", within the {evidence.group_margin * 100:g}-point group margin" * (not fall.harms)
        elif fall.grave and fall.kind == "fell":
            size += f", more than the {evidence.margin * 100:g}-point margin"
        named = {"finding": fall.finding, "group": fall.group, "site": fall.site}
        if place := " in ".join(f'{kind} "{name}"' for kind, name in named.items() if name is not None):
            places.setdefault(subject, []).append(f"{place} ({size})")
        else:
            clauses.append(f"overall {subject} {size}")
    return ", and ".join(
        [*clauses, *(f"{subject} for {listing(where)}" for subject, where in places.items())]
    )


def _describe_gap(evidence: Evidence) -> str:
    before, after, change = evidence.control.gap, evidence.candidate.gap, evidence.change.estimate("gap")
    gap = f"the {name_of(evidence.gap)} by {evidence.attribute}"
    if evidence.judged:
        gap += f" {about_findings(evidence.judged)}"
    if change.value is None:
        return f"{gap} cannot be estimated, because no two groups have the rows it needs"
    if evidence.left_out:
        gap += f" (not estimable in full for {groups_named(evidence.left_out)})"
    ends = f"from {points(before)} to {points(after)} points"
    if change.interval is None:
        return f"{gap} went {ends}, on too few subjects to tell that from chance"
    among = f", allowing for {evidence.comparisons} comparisons" if evidence.comparisons else ""
    detail = f"(change {points(change.value, True)}, 95% interval {span(change.interval, True)}{among})"
    if change.is_below(0) or change.is_above(0):
        return f"{gap} {'fell' if change.value < 0 else 'rose'} {ends} {detail}"
    return f"{gap} went {ends} {detail}, which chance could explain"


def _caveats(evidence: Evidence) -> list[str]:
    control, candidate, caveats = evidence.control, evidence.candidate, []
    if count := evidence.comparisons:
        claimed = listing(map(name_of, [evidence.gap, *guards(task_of(evidence), evidence.gap)[0]]))
        caveats.append(
            f"{count} arms are compared with one control. For each of the changes in the {claimed}, "
            f"the intervals hold for all {count} at once (Bonferroni). The others are not widened, so harm "
            "to a group is found as readily as in a single comparison."
        )
    if candidate.runs == 1:
        caveats.append(
            "Each arm has one seed, so the verdict is about these two models only: training again with "
            "another seed can give another answer. Compare several seeds to judge the method."
        )
    elif control.runs == 1:
        caveats.append(
            "The control is a single model, so only the candidate's variation over seeds is counted."
        )
    if evidence.folds > 1:
        caveats.append(
            f"Each row was scored in one of {evidence.folds} folds, by models that never saw its subject. "
            "The intervals are about these fitted models, on this population, and not about training anew on "
            "other patients."
        )
    if evidence.left_out and evidence.change.gap is not None:
        caveats.append(
            f"The gap cannot be estimated in full for {groups_named(evidence.left_out)} (too few "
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
    for other in evidence.other_attributes or ():
        if (change := other.change.estimate("gap")).is_above(0):
            caveats.append(
                f"The {name_of(evidence.gap)} by {other.attribute} rose from {points(other.control.gap)} "
                f"to {points(other.candidate.gap)} points, a change of {in_points(change, True)}. "
                f"The verdict is only about {evidence.attribute}."
            )
    if unseen := [name for name, finding in (evidence.findings or {}).items() if finding.change.gap is None]:
        caveats.append(f"The change in the gap cannot be estimated for {listing(unseen)}.")
    if missing := evidence.missing:
        caveats.append(f"Rows with no {evidence.attribute} count overall but in no group: {missing:,}.")
    if missing := evidence.missing_labels:
        caveats.append(f"Rows with no label are left out of the metrics that need one: {missing:,}.")
    return caveats


def _advice(evidence: Evidence, ruling: Ruling, with_many_seeds: Mapping[str, Estimate]) -> str | None:
    """Whether more seeds or more patients would settle an inconclusive comparison."""
    doubtful = ["gap"] if ruling.ground == "no fall" else ruling.doubtful_metrics
    if evidence.change.gap is None or not doubtful:
        return None
    if evidence.claim == "models":
        return "It takes more patients to tell these two models apart."
    now, at_best = evidence.change.estimate(doubtful[0]).interval, with_many_seeds[doubtful[0]].interval
    if now and at_best and (width := now[1] - now[0]) > 1.5 * (narrowest := at_best[1] - at_best[0]):
        return (
            f"More seeds would help: with many, the interval for the {name_of(doubtful[0])} would be about "
            f"{points(narrowest)} points wide, and it is now {points(width)}."
        )
    return "More seeds would help little: it takes more patients."
