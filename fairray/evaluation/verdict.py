"""The rule that turns a comparison's intervals into a verdict.

A change is candidate minus control, averaged over seeds, on the same resamples. "Clearly" means that its
whole 95% interval lies on that side. The first verdict that fits is given.

- `levelled up`: a worst-served group clearly gained in the rate in which it was behind, or every group
  clearly gained. No group's sensitivity or specificity, as measured, fell by more than the margin; nothing
  was harmed; the model held; and net benefit did not fall, overall or for that group. If the AUC clearly
  rose, no gap need fall. One seed is enough, since a seed's luck trades one rate for the other.
- `improved`: the gap fell, and the worst-served group gained in the rate in which it was behind: clearly, or
  by a quarter of the fall. Nothing was harmed, and the model held.
- `levelled down`: the gap fell, but something was harmed, or it fell only because a group clearly lost.
- `worse`: the candidate collapsed on any seed and the control on none; or the gap did not fall, and something
  clearly lost more than the margin; or the gap clearly rose, unless some gained and nobody lost.
- `fair enough already`: the job states the largest gap that is fair enough, and the control meets all its
  requirements.
- `inconclusive`: anything else, such as a collapsed control, two models that only guess, or a gap that
  cannot be estimated.

**The model held** if overall AUC and balanced accuracy are clearly above minus the margin, overall
sensitivity and specificity as measured lost no more than the margin or were paid for, and the candidate is
clearly better than guessing. Nor may the threshold explain the change: it does if the ranking is the same, or
if the AUC did not clearly rise and moving the control's threshold gives half of the gap's fall.

**A loss in one rate is paid for** by the other unless the net benefit fell by more than half of its
interval's reach. Overall sensitivity can be paid for only at a `miss_cost` that the job states. By default a
miss costs what the control's threshold implies: the odds against the label among the rows next to it.

**Harm** is a clear fall in a group's sensitivity or specificity that measures more than the margin and is not
paid for. Overall and at a site, the whole interval must lie beyond the margin, and AUC and balanced accuracy
count too. So does a clear fall in a group's AUC, unless the whole interval lies within `group_margin`, and
missing a requirement that the control met. The groups are those of every attribute, and the rows that have
none. With three classes or more, each class's sensitivity is guarded, and balanced accuracy stands in for net
benefit. A finding, judged or not, is harmed in the same ways, and if its gap clearly rose or it collapsed.
With `recall_gap`, recall is guarded as AUC is. A rate with under 20 subjects behind it can show harm, but is
otherwise *not covered*.

**The gap fell** if it did so clearly, and also for the groups that are now furthest apart. Each pair that is
the widest in a tenth of the resamples must lie below the control's gap without its selection bias: by a
standard error, unless that pair clearly narrowed. With findings, this must hold in some finding whose gap
fell. A worst-served group is the control's lowest in a rate whose gap is at least half the widest; for
`improved`, in the widest or in sensitivity. If each method was trained on one seed, the gap must also have
halved, since a seed's luck can move it by less.

With several attributes to judge, `improved` needs one gap to fall and none to clearly rise. The groups'
intervals hold for all of an attribute's groups at once, and the findings' for all findings (Bonferroni).
Those of the gap hold for all arms and judged attributes at once, and those of overall accuracy for all arms.
Those of groups, sites and findings are not widened further, since that would excuse harm.

With folds, decisions are pooled, and an AUC is the mean of the folds' own, each weighted by its positives
times its negatives, over its rows. A model that collapses in one fold has collapsed, if that fold has ten
rows of each of two classes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from fairray.config.terms import RATES
from fairray.evaluation.tasks import Task, task_of
from fairray.evaluation.wording import of_class
from fairray.results import Contrast, Estimate, Evidence, Metrics, Outcome, Verdict

Ground = Literal[
    "collapse",
    "gain",
    "no fall",
    "harm",
    "no gain",
    "threshold",
    "doubt",
    "guessing",
    "rise",
    "one seed",
    "proof",
]
# From the best.
VERDICTS: tuple[Verdict, ...] = ("levelled up", "improved", "levelled down", "worse", "inconclusive")
GOOD = VERDICTS[:2]


def guards(task: Task, gap: str) -> tuple[list[str], list[str]]:
    """The overall metrics that must stay within the margin, and those that may fall for no group."""
    retrieval = ["recall"] if gap not in task.gaps else []
    return [*task.guarded, *retrieval], [task.headline, *retrieval]


def rates_of(evidence: Evidence) -> list[str]:
    """What a patient gains or loses."""
    by_class = [of_class("sensitivity", name) for name in evidence.classes] * task_of(
        evidence
    ).scores_each_class
    return [*RATES] * bool(evidence.classes) + by_class + ["recall"] * (evidence.gap == "recall_gap")


@dataclass(frozen=True)
class Fall:
    """A clear change for the worse: overall, or where it names. If `grave`, it is beyond the margin."""

    metric: str
    size: float | None
    harms: bool
    grave: bool
    against_group_margin: bool = False
    attribute: str | None = None
    group: str | None = None
    site: str | None = None
    finding: str | None = None
    kind: Literal["fell", "rose", "collapsed", "missed"] = "fell"


@dataclass(frozen=True)
class Ruling:
    """A verdict, its `ground`, and the attribute that it is `about`; `verdicts` has each judged one's.

    For what is doubtful, a loss beyond the margin cannot be ruled out. Groups are (attribute, name).
    """

    verdict: Verdict
    ground: Ground
    about: Contrast
    verdicts: dict[str, Verdict]
    falls: list[Fall]
    outcomes: dict[str, dict[str, Outcome]]
    doubtful_metrics: list[str]
    doubtful_groups: list[tuple[str, str]]
    doubtful_findings: list[str]

    @property
    def harms(self) -> list[Fall]:
        return [fall for fall in self.falls if fall.harms]


def judge(evidence: Evidence) -> Ruling:
    # A finding that is judged alone is the evidence itself.
    findings = {name: of for name, of in (evidence.findings or {}).items() if evidence.judged != [name]}
    falls = list(_falls(evidence.change, evidence))
    for contrast in evidence.guarded_attributes:
        falls += _falls_of_groups(contrast, evidence)
    for site, there in (evidence.sites or {}).items():
        falls += (
            replace(of, site=site)
            for of in _falls(there.change, evidence, at_site=True)
            if of.harms or of.metric not in rates_of(evidence)
        )
    falls += (
        Fall(of.metric, of.value, harms=True, grave=True, finding=of.finding, kind="missed")
        for of in evidence.requirements
        if (of.control, of.status) == ("met", "missed")
    )
    for name, finding in findings.items():
        falls += (replace(fall, finding=name) for fall in _falls_of_finding(finding, evidence))
    outcomes = {of.attribute: _outcomes(of, falls, evidence) for of in evidence.guarded_attributes}
    judged = evidence.judged_attributes
    found = [_verdict(contrast, evidence, falls, outcomes) for contrast in judged]
    best = min(range(len(judged)), key=lambda place: VERDICTS.index(found[place][0]))
    verdict, ground = found[best]
    if verdict == "inconclusive" and ground not in ("collapse", "guessing") and _is_fair_enough(evidence):
        verdict = "fair enough already"
    guarded, in_groups = guards(task_of(evidence), evidence.gap)
    return Ruling(
        verdict,
        ground,
        judged[best],
        {contrast.attribute: own for contrast, (own, _) in zip(judged, found, strict=True)},
        falls,
        outcomes,
        _overall_doubts(evidence),
        [
            (contrast.attribute, name)
            for contrast in evidence.guarded_attributes
            for name, change in contrast.change.groups.items()
            if _in_doubt(change, [*in_groups, *rates_of(evidence)], evidence)
        ],
        [name for name, finding in findings.items() if _in_doubt(finding.change, guarded, evidence)],
    )


def _verdict(
    judged: Contrast, evidence: Evidence, falls: list[Fall], outcomes: dict[str, dict[str, Outcome]]
) -> tuple[Verdict, Ground]:
    """By one attribute's gap."""
    if evidence.control.collapsed or evidence.candidate.collapsed:
        return "inconclusive" if evidence.control.collapsed else "worse", "collapse"
    less_accurate = any(fall.grave and fall.metric in task_of(evidence).guarded for fall in falls)
    if _guesses(evidence.control, evidence) and _guesses(evidence.candidate, evidence) and not less_accurate:
        return "inconclusive", "guessing"
    gap, own = judged.change.estimate("gap"), [*outcomes[judged.attribute].values()]
    harms, objection = [fall for fall in falls if fall.harms], _objection(judged, evidence)
    nobody_lost = not harms and not any(_losses_as_measured(evidence))
    if nobody_lost and not objection and _is_levelled_up(judged, evidence, outcomes[judged.attribute]):
        return "levelled up", "gain"
    if judged.unmoved or not gap.is_below(0):
        widened = gap.is_above(0) and not (nobody_lost and "gained" in own and "lost" not in own)
        return "worse" if widened or any(fall.grave for fall in harms) else "inconclusive", "no fall"
    if harms:
        return "levelled down", "harm"
    if not _worst_gained(judged):
        has_fallen = any(fall.attribute == judged.attribute for fall in falls)
        return "levelled down" if has_fallen else "inconclusive", "no gain"
    if objection:
        return "inconclusive", objection
    if any(other.change.estimate("gap").is_above(0) for other in evidence.judged_attributes):
        return "inconclusive", "rise"
    if evidence.one_seed and (judged.candidate.gap or 0) > (judged.control.gap or 0) / 2:
        return "inconclusive", "one seed"
    return "improved", "proof"


def _objection(judged: Contrast, evidence: Evidence) -> Ground | None:
    """Why the model has not held, if it has not."""
    if evidence.same_ranking or _threshold_explains(judged, evidence):
        return "threshold"
    if _overall_doubts(evidence):
        return "doubt"
    return "guessing" if _guesses(evidence.candidate, evidence) else None


def _guesses(arm: Metrics, terms: Evidence) -> bool:
    return not all(arm.estimate(name).is_above(level) for name, level in task_of(terms).chance.items())


def _threshold_explains(judged: Contrast, evidence: Evidence) -> bool:
    before, after, moved = judged.control.gap, judged.candidate.gap, judged.gap_if_moved
    if before is None or after is None or moved is None or evidence.change.estimate("auc").is_above(0):
        return False
    return moved <= (before + after) / 2


def _is_levelled_up(judged: Contrast, evidence: Evidence, outcomes: dict[str, Outcome]) -> bool:
    worst_gained = any(
        worst.estimate("gain").is_above(0) and outcomes[worst.group] == "gained"
        for worst in judged.worst_served
    )
    covered = [outcome for outcome in outcomes.values() if outcome != "not covered"]
    all_gained = set(covered) == {"gained"} and len(covered) > 1
    better = evidence.change.estimate(task_of(evidence).headline).is_above(0)
    if (_benefit(evidence.change, evidence).value or 0) < 0:
        return False
    return (worst_gained or all_gained) and (better or (judged.change.gap or 0) < 0)


def _worst_gained(judged: Contrast) -> bool:
    gains = (of.estimate("gain") for of in judged.worst_served if of.widest or of.metric == "sensitivity")
    return any(gain.is_above(0) or (gain.value or 0) >= -(judged.change.gap or 0) / 4 for gain in gains)


def _is_fair_enough(evidence: Evidence) -> bool:
    stated = evidence.requirements
    return any(each.metric == "gap" for each in stated) and all(each.control == "met" for each in stated)


def _losses_as_measured(evidence: Evidence) -> Iterator[bool]:
    for contrast in evidence.guarded_attributes:
        for group, change in [("", evidence.change), *contrast.change.groups.items()]:
            rates = (
                rate
                for rate in rates_of(evidence)
                if rate.partition(" ")[0] not in contrast.too_few.get(group, ())
            )
            yield any((change.estimate(rate).value or 0) < -evidence.margin for rate in rates)


def _benefit(change: Metrics, terms: Evidence) -> Estimate:
    return change.estimate("balanced_accuracy" if task_of(terms).scores_each_class else "net_benefit")


def _is_paid_for(rate: str, change: Metrics, terms: Evidence, *, overall: bool) -> bool:
    benefit = _benefit(change, terms)
    may_trade = not overall or rate == "specificity" or terms.miss_cost_stated
    return rate != "recall" and may_trade and benefit.value is not None and not benefit.leans_below_zero


def _in_doubt(change: Metrics, names: list[str], terms: Evidence) -> list[str]:
    return [name for name in names if not change.estimate(name).is_above(-terms.margin)]


def _overall_doubts(evidence: Evidence) -> list[str]:
    change = evidence.change
    lost = (
        rate
        for rate in rates_of(evidence)
        if rate != "recall" and (change.estimate(rate).value or 0) < -evidence.margin
    )
    unpaid = [rate for rate in lost if not _is_paid_for(rate, change, evidence, overall=True)]
    return _in_doubt(change, guards(task_of(evidence), evidence.gap)[0], evidence) + unpaid


def _falls(
    changes: Metrics, terms: Evidence, group: str | None = None, *, at_site: bool = False
) -> Iterator[Fall]:
    overall, per_group = guards(task_of(terms), terms.gap)
    for name in dict.fromkeys([*(overall if group is None else per_group), *rates_of(terms)]):
        if (change := changes.estimate(name)).is_below(0):
            grave, strict = change.is_below(-terms.margin), group is not None and name in per_group
            paid = name in rates_of(terms) and _is_paid_for(
                name, changes, terms, overall=group is None and not at_site
            )
            large = grave or (group is not None and (change.value or 0) < -terms.margin)
            harms = not change.is_above(-terms.group_margin) if strict else large and not paid
            yield Fall(name, -(change.value or 0), harms, grave, strict, group=group)


def _falls_of_groups(contrast: Contrast, terms: Evidence) -> Iterator[Fall]:
    for group, change in contrast.change.groups.items():
        attribute = contrast.attribute or terms.attribute
        yield from (replace(fall, attribute=attribute) for fall in _falls(change, terms, group))


def _falls_of_finding(finding: Contrast, terms: Evidence) -> Iterator[Fall]:
    """Every finding is guarded as the verdict's own is, and may neither collapse nor widen its gap."""
    yield from _falls(finding.change, terms)
    for contrast in finding.guarded_attributes:
        yield from _falls_of_groups(contrast, terms)
    if finding.candidate.collapsed > finding.control.collapsed:
        yield Fall("the model", None, harms=True, grave=True, kind="collapsed")
    elif finding.change.estimate("gap").is_above(0):
        yield Fall(terms.gap, finding.change.gap, harms=True, grave=True, kind="rose")


def _outcomes(contrast: Contrast, falls: list[Fall], terms: Evidence) -> dict[str, Outcome]:
    """A group that clearly gains in one rate and loses in the other is judged by its net benefit.

    Even so, one with clearly more missed cases is not said to have gained.
    """
    harmed = {fall.group for fall in falls if fall.harms and fall.attribute == contrast.attribute}
    found: dict[str, Outcome] = {}
    for group, change in contrast.change.groups.items():
        rose = any(change.estimate(rate).is_above(0) for rate in rates_of(terms))
        fell = [rate for rate in rates_of(terms) if change.estimate(rate).is_below(0)]
        benefit = _benefit(change, terms).value or 0
        if group in harmed or (fell and benefit <= 0):
            found[group] = "lost"
        elif any(rate != "specificity" for rate in fell) or (fell and not rose) or (rose and benefit < 0):
            found[group] = "traded"
        elif group in contrast.too_few:
            found[group] = "not covered"
        else:
            found[group] = "gained" if rose else "no clear change"
    return found
