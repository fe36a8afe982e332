"""A job's `requirements`: the threshold that holds them, and whether a model has met them.

A least rate is `met` if every group's whole interval reaches it, and `missed` if some group's lies below it.
A largest gap is judged by its interval likewise, and must cover every group.
Anything else is `not shown`.

The threshold leaves so few held-out cases of each group below it that, by the binomial distribution, a group
whose true rate were too low would seldom show so few (Tong et al., 2018). The risk that `confidence` allows
is shared among the groups, and a subject's rows count as if they always agreed.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fairray.config import Job
from fairray.config.terms import RATES, Requirements
from fairray.data.groups import MISSING_NAME
from fairray.evaluation.bootstrap import FEWEST_SUBJECTS
from fairray.evaluation.predictions import Predictions
from fairray.evaluation.rules import DecisionRule, EachFinding, Threshold, threshold_of
from fairray.evaluation.tasks import LABEL
from fairray.results import Audit, Estimate, Evidence, Fulfilment, Metrics, Requirement


def holding_requirements(
    job: Job, rule: DecisionRule, held_out: Predictions, finding: str = LABEL
) -> DecisionRule:
    """`rule`, with each threshold that the job does not state moved as far as its requirements need."""
    if held_out.by_finding:
        return EachFinding(
            {
                name: holding_requirements(job, rule.of_finding(name), rows, name)
                for name, rows in held_out.by_finding.items()
            }
        )
    is_judged = finding in (job.comparison.findings or [LABEL])
    if rule.threshold is None or not is_judged or threshold_of(job.evaluation.threshold, finding) is not None:
        return rule
    threshold, scores = rule.threshold, np.asarray(held_out.scores)
    codes = [held_out.attributes[name].codes for name in job.data.attributes if job.requirements.minimums]
    # Sensitivity comes last, and so prevails.
    for rate, least in reversed(job.requirements.minimums.items()):
        sign, of_class = 2 * RATES[rate] - 1, held_out.labels == RATES[rate]
        members = [of_class & (of == code) for of in codes for code in np.unique(of[of_class])]
        samples = [(sign * scores[rows], held_out.subjects[rows]) for rows in members]
        if (bound := _lowest_bound(samples, least, job.requirements.confidence)) is not None:
            threshold = min(threshold, np.nextafter(bound, -np.inf)) if sign > 0 else max(threshold, -bound)
    return Threshold(threshold)


def _lowest_bound(
    samples: Sequence[tuple[np.ndarray, np.ndarray]], least: float, confidence: float
) -> float | None:
    """A score that this share of each sample's population reaches. A sample is scores and subjects."""
    from scipy.stats import binom

    def effective_size(sample: tuple[np.ndarray, np.ndarray]) -> int:
        return int(len(sample[1]) ** 2 / np.square(np.bincount(sample[1])).sum())

    # The smallest go, until each of the rest is large enough for its share of the risk.
    kept, small = sorted(samples, key=effective_size, reverse=True), []
    while kept and least ** effective_size(kept[-1]) > (1 - confidence) / len(kept):
        small.append(kept.pop())
    # Those that can prove nothing still reach the rate among their own rows.
    bounds = [
        np.quantile(of[0], 1 - least, method="lower") for of in small if effective_size(of) >= FEWEST_SUBJECTS
    ]
    for sample in kept:
        size, scores = effective_size(sample), np.sort(sample[0])
        misses = (binom.cdf(np.arange(size), size, 1 - least) <= (1 - confidence) / len(kept)).sum() - 1
        bounds.append(scores[max(0, misses) * len(scores) // size])
    return float(min(bounds)) if bounds else None


def checked_in_audit(job: Job, audit: Audit) -> list[Requirement]:
    findings = (
        {name: audit.findings[name] for name in audit.judged or ()} if audit.findings else {LABEL: audit}
    )
    groups = {
        finding: {
            f"{name}: {group}": metrics
            for name in job.data.attributes
            for group, metrics in of.attributes[name].groups.items()
        }
        for finding, of in findings.items()
    }
    gaps = {
        name: audit.attributes[name].estimate(str(job.comparison.gap)) for name in job.comparison.attributes
    }
    return list(_checked(job.requirements, groups, gaps))


def checked_in_comparison(requirements: Requirements, evidence: Evidence) -> list[Requirement]:
    """The candidate's, each with the control's status."""
    findings = {name: (evidence.findings or {})[name].guarded_attributes for name in evidence.judged or ()}
    findings = findings or {LABEL: evidence.guarded_attributes}

    def of_arm(arm: str) -> Iterator[Requirement]:
        groups = {
            finding: {
                f"{of.attribute or evidence.attribute}: {group}": metrics
                for of in contrasts
                for group, metrics in getattr(of, arm).groups.items()
                if group != MISSING_NAME or group not in of.too_few
            }
            for finding, contrasts in findings.items()
        }
        gaps = {
            of.attribute: replace(getattr(of, arm).estimate("gap"), left_out=of.left_out)
            for of in evidence.judged_attributes
        }
        return _checked(requirements, groups, gaps)

    return [
        new.replace(control=old.status)
        for old, new in zip(of_arm("control"), of_arm("candidate"), strict=True)
    ]


def _checked(
    requirements: Requirements, findings: Mapping[str, Mapping[str, Metrics]], gaps: Mapping[str, Estimate]
) -> Iterator[Requirement]:
    for finding, groups in findings.items():
        for rate, least in requirements.minimums.items():
            rates = {group: metrics.estimate(rate) for group, metrics in groups.items()}
            missing = [group for group, of in rates.items() if of.is_below(least)]
            unproven = [group for group, of in rates.items() if not (of.interval and of.interval[0] >= least)]
            yield Requirement(
                metric=rate,
                bound=least,
                status=_status(met=bool(rates) and not unproven, missed=bool(missing)),
                value=min((of.value for of in rates.values() if of.value is not None), default=None),
                finding=finding or None,
                groups=missing or unproven,
            )
    for attribute, gap in gaps.items() if requirements.gap else ():
        assert requirements.gap
        status = _status(
            met=gap.is_below(requirements.gap) and not gap.left_out, missed=gap.is_above(requirements.gap)
        )
        yield Requirement(
            metric="gap", bound=requirements.gap, status=status, value=gap.value, attribute=attribute
        )


def _status(*, met: bool, missed: bool) -> Fulfilment:
    return "missed" if missed else "met" if met else "not shown"
