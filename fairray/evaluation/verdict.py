"""The rule that turns a comparison's intervals into a verdict.

A change is candidate minus control, averaged over seeds, on the same resamples. "Clearly" means that its
whole 95% interval lies on that side.

- `improved`: the gap fell; overall AUC and balanced accuracy are clearly above minus the margin; nothing was
  harmed; and the candidate is clearly better than guessing.
- `levelled down`: the gap fell, but something was harmed, or an overall metric clearly lost more than the
  margin.
- `worse`: the candidate collapsed on any seed and the control on none; or the gap did not fall, and either it
  clearly rose, or AUC or balanced accuracy clearly lost more than the margin, overall or in a group.
- `inconclusive`: anything else, including a collapsed control and a gap that cannot be estimated.

The gap fell if it did so clearly, and also for the groups that are now furthest apart. Each pair that is the
widest in a tenth of the resamples must lie below the control's gap without its selection bias: by a standard
error, unless that pair clearly narrowed. With findings, this must hold in some finding whose gap fell.

A group is harmed if its AUC clearly fell, unless the whole interval lies within `group_margin`, or if its
balanced accuracy clearly lost more than the margin. So is a site that clearly lost more than the margin. A
finding, judged or not, is harmed if it lost that much overall, if one of its groups is harmed, if its gap
clearly rose, or if it collapsed. With `recall_gap`, recall is guarded as AUC is.

The groups' intervals hold for all groups at once, and the findings' for all findings (Bonferroni). With
several arms, those of the gap and of overall accuracy hold for all arms at once; those of groups, sites and
findings are not widened further, since that would excuse harm.

With folds, decisions are pooled, and an AUC is the mean of the folds' own, each weighted by its positives
times its negatives, over its rows. A model that collapses in one fold has collapsed, if that fold has ten
rows of each of two classes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from fairray.evaluation.auditing import audit
from fairray.evaluation.predictions import read_predictions
from fairray.evaluation.tasks import Task, task_of
from fairray.evaluation.wording import in_points, name_of, points
from fairray.results import Contrast, Evidence, Metrics, Verdict
from fairray.storage.folder import RunFolder

# Equal rates can mean more missed cases, so a fall in either is stated, though it harms only with the other.
RATES = ("sensitivity", "specificity")


def guards(task: Task, gap: str) -> tuple[list[str], list[str]]:
    """The overall metrics that must stay within the margin, and those that may fall for no group."""
    retrieval = ["recall"] if gap not in task.gaps else []
    return [*task.guarded, *retrieval], [task.headline, *retrieval]


@dataclass(frozen=True)
class Fall:
    """A clear change for the worse: overall, or where it names. If `grave`, it is beyond the margin."""

    metric: str
    size: float | None
    harms: bool
    grave: bool
    against_group_margin: bool = False
    group: str | None = None
    site: str | None = None
    finding: str | None = None
    kind: Literal["fell", "rose", "collapsed"] = "fell"


@dataclass(frozen=True)
class Ruling:
    """A verdict and its `ground`. For what is doubtful, a loss beyond the margin cannot be ruled out."""

    verdict: Verdict
    ground: Literal["collapse", "no fall", "harm", "doubt", "guessing", "proof"]
    falls: list[Fall]
    doubtful_metrics: list[str]
    doubtful_groups: list[str]
    doubtful_findings: list[str]

    @property
    def harms(self) -> list[Fall]:
        return [fall for fall in self.falls if fall.harms]


def judge(evidence: Evidence) -> Ruling:
    task, gap = task_of(evidence), evidence.change.estimate("gap")
    # A finding that is judged alone is the evidence itself.
    findings = {name: of for name, of in (evidence.findings or {}).items() if evidence.judged != [name]}

    def in_doubt(change: Metrics) -> list[str]:
        return [
            name
            for name in guards(task, evidence.gap)[0]
            if not change.estimate(name).is_above(-evidence.margin)
        ]

    falls = list(_falls(evidence, evidence.sites or {}, evidence))
    for name, finding in findings.items():
        falls += (replace(fall, finding=name) for fall in _falls_of_finding(finding, evidence))
    ruling = partial(
        Ruling,
        falls=falls,
        doubtful_metrics=in_doubt(evidence.change),
        doubtful_groups=[name for name, change in evidence.change.groups.items() if in_doubt(change)],
        doubtful_findings=[name for name, finding in findings.items() if in_doubt(finding.change)],
    )
    if evidence.control.collapsed or evidence.candidate.collapsed:
        return ruling("inconclusive" if evidence.control.collapsed else "worse", "collapse")
    if evidence.unmoved or not gap.is_below(0):
        # Without a fall in the gap, only a loss beyond the margin is decisive.
        worse = gap.is_above(0) or any(fall.harms and fall.grave for fall in falls)
        return ruling("worse" if worse else "inconclusive", "no fall")
    if any(fall.harms for fall in falls):
        return ruling("levelled down", "harm")
    if in_doubt(evidence.change):
        return ruling("inconclusive", "doubt")
    if not all(evidence.candidate.estimate(name).is_above(level) for name, level in task.chance.items()):
        return ruling("inconclusive", "guessing")
    return ruling("improved", "proof")


def _falls(contrast: Contrast, sites: Mapping[str, Contrast], terms: Evidence) -> Iterator[Fall]:
    overall, per_group = guards(task_of(terms), terms.gap)
    places: list[tuple[str | None, str | None, Metrics]] = [(None, None, contrast.change)]
    places += [(name, None, change) for name, change in contrast.change.groups.items()]
    places += [(None, name, there.change) for name, there in sites.items()]
    for group, site, metrics in places:
        for name in dict.fromkeys([*overall, *(RATES if site is None else ())]):
            if (change := metrics.estimate(name)).is_below(0):
                grave = name in overall and change.is_below(-terms.margin)
                strict = group is not None and name in per_group
                harms = not change.is_above(-terms.group_margin) if strict else grave
                yield Fall(name, -(change.value or 0), harms, grave, strict, group, site)


def _falls_of_finding(finding: Contrast, terms: Evidence) -> Iterator[Fall]:
    """Every finding is guarded as the verdict's own is, and may neither collapse nor widen its gap."""
    yield from _falls(finding, {}, terms)
    if finding.candidate.collapsed > finding.control.collapsed:
        yield Fall("the model", None, harms=True, grave=True, kind="collapsed")
    elif finding.change.estimate("gap").is_above(0):
        yield Fall(terms.gap, finding.change.gap, harms=True, grave=True, kind="rose")


def run_failure(run: RunFolder) -> str | None:
    """How its model fails on the last split that it was scored on, if it does."""
    job, summary, audits = run.job(), run.summary(), run.metrics()

    def with_intervals(split: str) -> Metrics:
        if audits[split].resamples:
            return audits[split]
        overall = replace(read_predictions(run, split), attributes={})
        return audit(overall, resamples=job.evaluation.resamples)

    task, found = task_of(summary), with_intervals([*audits][-1])
    home_split, at_home = (
        (summary.origin.split, summary.origin.metrics) if summary.origin else ("", Metrics())
    )
    if site := not summary.origin and len(audits) > 1 and job.data.held_out and job.data.held_out.site:
        home_split, at_home = "validation", with_intervals("validation")
    compared, fell = [], False
    for name in task.guarded:
        here = found.estimate(name)
        text = f"{name_of(name)} is {in_points(here)}"
        if (before := at_home.estimate(name)).value is not None:
            fell |= here.is_below((before.interval or [before.value])[0] - job.comparison.margin)
            text += f", against {points(before.value)} on its own {home_split} split"
        compared.append(text)
    guessing = any(
        found.estimate(name).interval and not found.estimate(name).is_above(level)
        for name, level in task.chance.items()
    )
    if not (fell or guessing):
        return None
    where = f'At site "{site}"' if site else "On these rows"
    cause = "is not clearly better than guessing" if guessing else "does clearly worse than on its own data"
    return f"{where} the model {cause}, so a small gap means little: {'; '.join(compared)}."
