"""A candidate against its control, paired over subjects and seeds."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from fairray.config import INTERSECTION
from fairray.data.groups import Groups, intersect
from fairray.errors import UserError
from fairray.evaluation.arms import FEWEST_RESAMPLES, PairedArms, ResampledRun, allowing_for_floors
from fairray.evaluation.bootstrap import resample
from fairray.evaluation.explanation import Circumstances, explained
from fairray.evaluation.metrics import GAP_PARTS, Tally, join
from fairray.evaluation.predictions import MISSING, Predictions
from fairray.evaluation.verdict import guards, judge
from fairray.results import Comparison, Contrast, Evidence

# An intersection that the job did not name is left out if it has more groups, since most would be too small.
MOST_CROSSED = 32


@dataclass(frozen=True)
class _Pairing:
    """Pairs lists of runs, in which so many `controls` come before the candidates."""

    controls: int
    gap: str
    resamples: int
    seed: int
    comparisons: int = 1

    def pairs(self, runs: Sequence[Predictions], attributes: Mapping[str, Groups]) -> dict[str, PairedArms]:
        """One finding by each attribute. The seed gives every finding the same resamples."""
        partitions = [runs[0].everyone, *attributes.values()]
        tallies = [Tally(run, groups) for groups in partitions for run in runs]
        draws = resample(tallies, self.resamples, self.seed)
        metrics = (join([tally.observed(), drawn]) for tally, drawn in zip(tallies, draws, strict=True))
        overall, pairs = [next(metrics) for _ in runs], {}
        for name, groups in attributes.items():
            measured = [
                ResampledRun(run, whole, next(metrics)) for run, whole in zip(runs, overall, strict=True)
            ]
            arms = measured[: self.controls], measured[self.controls :]
            pairs[name] = PairedArms.from_runs(arms, groups, self.gap, self.seed, self.comparisons)
        return pairs

    def at_site(self, runs: Sequence[Predictions], attribute: str) -> Contrast:
        """A site gets no verdict, since one of several sites would often earn one by chance."""
        groups = {attribute: runs[0].attributes[attribute]}
        findings = {
            name: self.pairs([run.findings[name] for run in runs], groups)[attribute]
            for name in runs[0].task.judged_names
        }
        contrast = PairedArms.over_findings(findings).contrast(self.seed)
        return self.with_thresholds(contrast, runs).replace(count=len(runs[0]))

    def with_thresholds(self, contrast: Contrast, runs: Sequence[Predictions]) -> Contrast:
        thresholds = [run.rule.stored()["threshold"] for run in runs]
        return contrast.replace(
            control=contrast.control.replace(thresholds=thresholds[: self.controls]),
            candidate=contrast.candidate.replace(thresholds=thresholds[self.controls :]),
        )


def compare(
    control: Sequence[Predictions],
    candidate: Sequence[Predictions],
    *,
    attribute: str,
    gap: str = "eodds",
    margin: float = 0.02,
    group_margin: float = 0.0,
    site: str | None = None,
    every_attribute: bool = False,
    resamples: int = 1000,
    seed: int = 0,
    comparisons: int = 1,
    circumstances: Circumstances | None = None,
) -> Comparison:
    """Whether the candidate narrowed the gap without harm. verdict.py gives the rule, results.py the keys.

    Each arm holds a run per training seed, paired by position, all on the same rows. A single control
    beside several candidates is taken as a fixed model. Changes are candidate minus control.
    With `every_attribute` it also gives the gap by the other attributes, which has no verdict.
    `site` is an attribute, within each of whose groups the metrics are given too.
    `comparisons` is the number of candidates that stand against this control.
    """
    predictions = [*control, *candidate]
    if not candidate or len(control) not in (1, len(candidate)):
        raise UserError("give a control run for each candidate run, or a single control")
    if resamples < FEWEST_RESAMPLES or not 0 < margin < 1:
        raise UserError(
            f"a comparison needs {FEWEST_RESAMPLES} resamples or more, and a margin between 0 and 1"
        )
    if not 0 <= group_margin <= margin:
        raise UserError(f"the group margin is {group_margin}; give one from 0 to the margin, {margin}")
    _check_comparable(predictions, attribute, gap)
    first, task, known = predictions[0], predictions[0].task, circumstances or Circumstances()
    pairing = _Pairing(len(control), gap, resamples, seed, comparisons)
    judged_by = {attribute: first.attributes[attribute]}
    others = _other_attributes(predictions, attribute, site) if every_attribute else {}
    findings = {
        name: pairing.pairs(
            [run.findings[name] for run in predictions],
            judged_by | (others if name in task.judged_names else {}),
        )
        for name in task.finding_names
    }
    pair, *other_pairs = (
        PairedArms.over_findings({name: findings[name][by] for name in task.judged_names})
        for by in judged_by | others
    )
    # Only what `improved` must prove is widened. A wider interval for a group would excuse harm to it.
    claims = dict.fromkeys(["gap", *guards(task, gap)[0]], comparisons)
    contrast = pairing.with_thresholds(pair.contrast(seed, claims=claims), predictions)
    fields = contrast.stated() | _rows_by(attribute, judged_by[attribute])
    for name, source in ("control", known.control), ("candidate", known.candidate):
        fields[name] = fields[name].replace(**asdict(source))
    if comparisons > 1:
        fields["comparisons"] = comparisons
    if task.findings:
        fields["judged"] = task.judged
        fields["findings"] = {
            name: pairs[attribute]
            .contrast(seed, len(findings))
            .replace(missing_labels=_unlabelled([first.findings[name]]))
            for name, pairs in findings.items()
        }
    if every_attribute:
        fields["other_attributes"] = [
            other.contrast(seed).replace(**_rows_by(name, groups))
            for (name, groups), other in zip(others.items(), other_pairs, strict=True)
        ]
    if site != attribute and (sites := [run.by_site(site) for run in predictions])[0]:
        fields["sites"] = {
            name: pairing.at_site([run[name] for run in sites], attribute) for name in sites[0]
        }
    evidence = Evidence(
        **fields,
        gap=gap,
        margin=margin,
        group_margin=group_margin,
        claim="method" if len(candidate) > 1 else "models",
        split=known.split,
        folds=first.fold_count,
        seeds=known.candidate.seeds,
        resamples=resamples,
        simulated=known.simulated,
        classes=task.classes,
        count=len(first),
        subjects=first.subject_count,
        missing_labels=_unlabelled(first.judged),
    )
    at_best = {
        name: pair.changes[None, name].with_many_seeds().estimate(seed, -1.0, comparisons) for name in claims
    }
    at_best["gap"] = allowing_for_floors(at_best["gap"], evidence.control, evidence.candidate)
    return explained(evidence, judge(evidence), known, at_best)


def _rows_by(attribute: str, groups: Groups) -> dict[str, Any]:
    counts = {name: int((groups.codes == code).sum()) for code, name in enumerate(groups.names)}
    return {"attribute": attribute, "missing": int((groups.codes == MISSING).sum()), "counts": counts}


def _other_attributes(runs: list[Predictions], attribute: str, site: str | None) -> dict[str, Groups]:
    """Those that all the runs have alike, and their intersections with the verdict's."""
    first = runs[0]
    shared = {
        name: groups
        for name, groups in first.attributes.items()
        if all(name in run.attributes and not difference(first, run, name) for run in runs)
    }
    named = [set(name.split(INTERSECTION)) for name in shared]
    for name, groups in list(shared.items()):
        plain = INTERSECTION not in name + attribute and name not in (attribute, site)
        if plain and {attribute, name} not in named:
            # Groups whose own names hold an ampersand can clash, and then have no intersection.
            with suppress(UserError):
                if len((both := intersect([shared[attribute], groups])).names) <= MOST_CROSSED:
                    shared[f"{attribute}{INTERSECTION}{name}"] = both
    return {name: groups for name, groups in shared.items() if name != attribute and len(groups.names) > 1}


def difference(first: Predictions, second: Predictions, attribute: str) -> str | None:
    """What keeps two runs' rows from being paired, if anything."""
    if len(first) != len(second) or not np.array_equal(first.subjects, second.subjects):
        return "rows"
    if first.task.classes != second.task.classes or not np.array_equal(
        np.asarray(first.labels), np.asarray(second.labels)
    ):
        return "labels"
    if not np.array_equal(first.fold_codes, second.fold_codes):
        return "folds"
    ours, theirs = first.attributes[attribute], second.attributes[attribute]
    return None if ours.names == theirs.names and np.array_equal(ours.codes, theirs.codes) else "groups"


def _check_comparable(runs: list[Predictions], attribute: str, gap: str) -> None:
    if gap not in GAP_PARTS:
        raise UserError(f"there is no gap called {gap!r}; choose among {list(GAP_PARTS)}")
    for run in runs:
        if attribute not in run.attributes:
            raise UserError(f"there is no attribute {attribute!r}; choose among {list(run.attributes)}")
        if (run.rank if gap == "recall_gap" else run.labels) is None:
            raise UserError(
                f"{gap} needs {'retrieval ranks' if gap == 'recall_gap' else 'a label'} in every run"
            )
        if run.task.classes and run.decisions is None:
            raise UserError(
                "a run has no threshold; give its validation split both classes, or fix a threshold"
            )
        if differing := difference(runs[0], run, attribute):
            raise UserError(f"the runs have different {differing}; evaluate them all on the same rows")


def _unlabelled(findings: Sequence[Predictions]) -> int:
    """The rows that lack a label for any of these findings."""
    return int(np.any([finding.labels == MISSING for finding in findings], axis=0).sum())
