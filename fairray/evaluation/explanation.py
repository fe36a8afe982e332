"""Puts a verdict into sentences. This comes last, and nothing reads them back."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fairray.config.terms import RATES
from fairray.data.groups import MISSING_NAME
from fairray.evaluation.arms import FEWEST_TO_JUDGE
from fairray.evaluation.confounding import TELLING_AUC
from fairray.evaluation.headline import headline
from fairray.evaluation.tasks import task_of
from fairray.evaluation.verdict import GOOD, Fall, Ruling, guards, rates_of
from fairray.evaluation.wording import (
    about_findings,
    describe_requirement,
    groups_named,
    in_points,
    listing,
    name_of,
    of_class,
    points,
    sentence,
    span,
    telling_site,
)
from fairray.results import Comparison, Contrast, Estimate, Evidence, WorstServed

MOST_NAMED = 12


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
    # Whether the models are to be judged as they are, and do not stand for ways of training.
    given_models: bool = False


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
    if evidence.attributes:
        fields["verdicts"] = ruling.verdicts
    harmed = (
        (fall.attribute, fall.group) for fall in ruling.harms if fall.attribute and fall.group is not None
    )
    small = (
        (name, group) for name, of in ruling.outcomes.items() for group in of if of[group] == "not covered"
    )
    return Comparison(
        **fields,
        verdict=ruling.verdict,
        outcomes=ruling.outcomes,
        harmed=list(dict.fromkeys(evidence.group_title(*group) for group in harmed)),
        harm_not_excluded=[evidence.group_title(*group) for group in ruling.doubtful_groups],
        not_covered=[evidence.group_title(*group) for group in small],
        headline=headline(evidence, ruling),
        reason=reason,
        caveats=[
            *map(describe_requirement, evidence.requirements),
            *circumstances.caveats,
            *_doubts(evidence, ruling),
            *_caveats(evidence),
        ],
    )


def _reason(evidence: Evidence, ruling: Ruling) -> str:
    if ruling.ground == "collapse":
        return _describe_collapse(evidence)
    judged, margin = ruling.about, f"the {evidence.margin * 100:g}-point margin"
    text = _describe_gap(judged, evidence)
    if judged.unmoved and ruling.ground != "gain":
        text += f", yet {groups_named(judged.unmoved)} may be as far apart as any two were before"
    if ruling.harms:
        text += f", {'but' if ruling.ground == 'harm' else 'and'} {_describe_falls(ruling.harms, evidence)}"
    doubtful = listing(map(name_of, ruling.doubtful_metrics or [""]))
    behind = listing(
        [f'group "{of.group}" in {_rate(of)}' for of in judged.worst_served if of.widest] or [""]
    )
    text += {
        "no gain": f", but the worst served gained little or nothing: {behind}",
        "threshold": ", but moving the control's threshold would do much the same",
        "doubt": f", but a loss beyond {margin} in {doubtful} cannot be ruled out",
        "guessing": ", but the candidate is not clearly better than guessing",
        "rise": ", but another gap that is judged rose",
        "one seed": ", but it did not halve, and with one seed so much may be luck",
    }.get(ruling.ground, "")
    if good := ruling.verdict in GOOD:
        overall = listing(map(name_of, guards(task_of(evidence), evidence.gap)[0]))
        text = "between these two models, " * (evidence.claim == "models") + text
        gains = [
            f'{_rate(worst)} rose by {points(gain.value)} points for group "{worst.group}"'
            for worst in judged.worst_served
            if ((gain := worst.estimate("gain")).value or 0) > 0
        ]
        text += f"; where it was lowest, {listing(gains[:2])}" if gains else ""
        text += f"; overall {overall} held within {margin}; and "
        rates = " or ".join(rate for rate in rates_of(evidence) if " " not in rate)
        text += (
            f"no group's {rates} fell beyond it" if ruling.ground == "gain" else "no group was clearly harmed"
        )
        text += "; no finding was clearly harmed" * bool(evidence.findings)
    if harmless := [fall for fall in ruling.falls if not fall.harms]:
        text += f"; {'even so' if good else 'also'}, {_describe_falls(harmless, evidence)}"
    for other in evidence.judged_attributes:
        text += f". {sentence(_describe_gap(other, evidence))}" * (other is not judged)
    return text + ". The control already meets every requirement" * (ruling.verdict == "fair enough already")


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
        elif fall.kind == "missed":
            subject, size = (
                f"the required {name_of(fall.metric)} is missed",
                f"at {points(fall.size)}, where the control met it",
            )
        elif fall.against_group_margin:
            size += f", within the {evidence.group_margin * 100:g}-point group margin" * (not fall.harms)
        elif (fall.grave or fall.harms) and fall.kind == "fell":
            size += f", more than the {evidence.margin * 100:g}-point margin"
            size += ", with no clear loss of net benefit" * (not fall.harms)
        named = [
            f'{kind} "{name}"' for kind, name in (("finding", fall.finding), ("site", fall.site)) if name
        ]
        named += [_group(fall.attribute, fall.group, evidence)] if fall.attribute and fall.group else []
        if place := " in ".join(named):
            places.setdefault(subject, []).append(f"{place} ({size})")
        else:
            clauses.append(f"{'overall ' * (fall.kind != 'missed')}{subject} {size}")
    return ", and ".join(
        [*clauses, *(f"{subject} for {listing(where)}" for subject, where in places.items())]
    )


def _rate(worst: WorstServed) -> str:
    return of_class(name_of(worst.metric), worst.of_class) if worst.of_class else name_of(worst.metric)


def _group(attribute: str, name: str, evidence: Evidence) -> str:
    if name == MISSING_NAME:
        return f"the rows with no {attribute}"
    return f'{"group" if attribute == evidence.attribute else attribute} "{name}"'


def _describe_gap(judged: Contrast, evidence: Evidence) -> str:
    before, after, change = judged.control.gap, judged.candidate.gap, judged.change.estimate("gap")
    gap = f"the {name_of(evidence.gap)} by {judged.attribute}"
    if evidence.judged:
        gap += f" {about_findings(evidence.judged)}"
    if change.value is None:
        return f"{gap} cannot be estimated, because no two groups have the rows it needs"
    if judged.left_out:
        gap += f" (not estimable in full for {groups_named(judged.left_out)})"
    ends = f"from {points(before)} to {points(after)} points"
    if change.interval is None:
        return f"{gap} went {ends}, on too few subjects to tell that from chance"
    count = (evidence.comparisons or 1) * len(evidence.judged_attributes)
    among = f", allowing for {count} comparisons" * (count > 1)
    detail = f"(change {points(change.value, True)}, 95% interval {span(change.interval, True)}{among})"
    if change.is_below(0) or change.is_above(0):
        return f"{gap} {'fell' if change.value < 0 else 'rose'} {ends} {detail}"
    return f"{gap} went {ends} {detail}, which chance could explain"


def _doubts(evidence: Evidence, ruling: Ruling) -> Iterator[str]:
    """What the verdict cannot vouch for."""

    def named(groups: Sequence[tuple[str, str]]) -> str:
        names = [_group(*group, evidence) for group in groups[:MOST_NAMED]]
        return listing([*names, *[f"{len(groups) - MOST_NAMED} more"] * (len(groups) > MOST_NAMED)])

    small = [
        (name, group) for name, of in ruling.outcomes.items() for group in of if of[group] == "not covered"
    ]
    fallen = [(fall.attribute, fall.group) for fall in ruling.falls if fall.harms and not fall.finding]
    doubt = f"A loss of more than {points(evidence.margin)} points cannot be ruled out for"
    if groups := [group for group in ruling.doubtful_groups if group not in (*small, *fallen)]:
        yield f"{doubt} {named(groups)}."
    if ruling.doubtful_findings:
        yield f"{doubt} {listing(ruling.doubtful_findings)}."
    if small:
        yield f"Not covered, with under {FEWEST_TO_JUDGE} subjects behind a rate: {named(small)}."
    if (evidence.site_auc or 0) >= TELLING_AUC:
        yield telling_site(evidence.site_auc or 0)
    if evidence.miss_cost and any(fall.metric in RATES for fall in ruling.falls):
        source = "as stated" if evidence.miss_cost_stated else "as the control's threshold implies"
        yield f"For net benefit, a missed case counts as {evidence.miss_cost:.3g} false alarms, {source}."


def _caveats(evidence: Evidence) -> list[str]:
    control, candidate, caveats = evidence.control, evidence.candidate, []
    if count := evidence.comparisons:
        claimed = listing(map(name_of, [evidence.gap, *guards(task_of(evidence), evidence.gap)[0]]))
        caveats.append(
            f"{count} arms are compared with one control. For each of the changes in the {claimed}, "
            f"the intervals hold for all {count} at once (Bonferroni). The others are not widened, so harm "
            "to a group is found as readily as in a single comparison."
        )
    if evidence.one_seed:
        caveats.append(
            "Each arm has one seed, so the verdict is about these two models only: training again with "
            "another seed can give another answer. Compare several seeds to judge the method."
        )
    elif control.runs == 1 < candidate.runs:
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
            "The control's gap is within what chance gives, so these rows leave little room to show a fall."
        )
    if candidate.estimate("gap").exceeds_floor:
        caveats.append(
            "The candidate's gap is beyond what chance gives: the groups are still not served equally."
        )
    for other in evidence.other_attributes or ():
        change = other.change.estimate("gap")
        if change.is_above(0) and other.attribute not in (evidence.attributes or ()):
            caveats.append(
                f"The {name_of(evidence.gap)} by {other.attribute} rose from {points(other.control.gap)} "
                f"to {points(other.candidate.gap)} points, a change of {in_points(change, True)}. "
                "That gap is not judged."
            )
    if unseen := [name for name, finding in (evidence.findings or {}).items() if finding.change.gap is None]:
        caveats.append(f"The change in the gap cannot be estimated for {listing(unseen)}.")
    if missing := evidence.missing:
        caveats.append(
            f"Rows with no {evidence.attribute} may not be harmed, but are part of no gap: {missing:,}."
        )
    if missing := evidence.missing_labels:
        caveats.append(f"Rows with no label are left out of the metrics that need one: {missing:,}.")
    return caveats


def _advice(evidence: Evidence, ruling: Ruling, with_many_seeds: Mapping[str, Estimate]) -> str | None:
    """Whether more seeds or more patients would settle an inconclusive comparison."""
    if ruling.ground == "one seed":
        return "Take three seeds or more."
    doubtful = ["gap"] if ruling.ground == "no fall" else ruling.doubtful_metrics * (ruling.ground == "doubt")
    doubtful = [name for name in doubtful if name in with_many_seeds and not evidence.same_ranking]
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
