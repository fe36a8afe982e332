"""A candidate against its control, paired over subjects and seeds."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fairray.config import INTERSECTION
from fairray.config.terms import Requirements
from fairray.data.groups import Groups, intersect
from fairray.errors import UserError
from fairray.evaluation.arms import (
    FEWEST_RESAMPLES,
    PairedArms,
    ResampledRun,
    allowing_for_floors,
    with_ungrouped,
)
from fairray.evaluation.bootstrap import resample
from fairray.evaluation.confounding import case_mix, site_auc
from fairray.evaluation.explanation import Circumstances, explained
from fairray.evaluation.metrics import GAP_PARTS, Tally, join
from fairray.evaluation.operating_point import implied_miss_cost, only_decides_otherwise
from fairray.evaluation.predictions import MISSING, Predictions
from fairray.evaluation.requirements import checked_in_comparison
from fairray.evaluation.verdict import guards, judge
from fairray.results import Comparison, Contrast, Evidence

if TYPE_CHECKING:
    from fairray.data.row_cache import Stage

# An intersection that the job did not name is left out if it has more groups, since most would be too small.
MOST_CROSSED = 32


@dataclass(frozen=True)
class _Pairing:
    """Pairs lists of runs, in which so many `controls` come before the candidates."""

    controls: int
    gap: str
    resamples: int
    seed: int
    comparisons: int
    # By finding, where there is a threshold.
    miss_costs: Mapping[str, float]
    advance: Callable[[int], None]

    def pairs(
        self, runs: Sequence[Predictions], finding: str, attributes: Mapping[str, Groups]
    ) -> dict[str, PairedArms]:
        """One finding by each attribute. The seed gives every finding the same resamples."""
        runs, cost = [run.findings[finding] for run in runs], self.miss_costs.get(finding)
        partitions = [runs[0].everyone, *map(with_ungrouped, attributes.values())]
        tallies = [Tally(run, groups) for groups in partitions for run in runs]
        draws = resample(tallies, self.resamples, self.seed)
        metrics = (join([tally.observed(), drawn]) for tally, drawn in zip(tallies, draws, strict=True))
        overall, pairs = [next(metrics) for _ in runs], {}
        for name, groups in attributes.items():
            measured = [
                ResampledRun(run, groups, whole, next(metrics), cost)
                for run, whole in zip(runs, overall, strict=True)
            ]
            arms = measured[: self.controls], measured[self.controls :]
            pairs[name] = PairedArms.from_runs(arms, self.gap, self.seed, self.comparisons)
            self.advance(1)
        return pairs

    def at_site(self, runs: Sequence[Predictions], attribute: str) -> Contrast:
        """A site gets no verdict, since one of several sites would often earn one by chance."""
        groups = {attribute: runs[0].attributes[attribute]}
        findings = {name: self.pairs(runs, name, groups)[attribute] for name in runs[0].task.judged_names}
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
    attribute: str | Sequence[str],
    gap: str = "eodds",
    margin: float = 0.02,
    group_margin: float = 0.0,
    miss_cost: float | None = None,
    requirements: Requirements | None = None,
    site: str | None = None,
    crossed: bool = False,
    resamples: int = 1000,
    seed: int = 0,
    comparisons: int = 1,
    circumstances: Circumstances | None = None,
    stage: "Stage | None" = None,
) -> Comparison:
    """Whether the candidate serves the groups better. verdict.py gives the rule, results.py the keys.

    Each arm holds a run per training seed, paired by position, all on the same rows. A single control
    beside several candidates is taken as a fixed model. Changes are candidate minus control.
    The gap of each `attribute` is judged, and the groups of all the others are guarded. With `crossed`, it
    also shows the first one's intersections with the others.
    `site` is an attribute, within each of whose groups the metrics are given too.
    `comparisons` is the number of candidates that stand against this control.
    """
    runs, judged = [*control, *candidate], [attribute] if isinstance(attribute, str) else list(attribute)
    if not candidate or len(control) not in (1, len(candidate)):
        raise UserError("give a control run for each candidate run, or a single control")
    _check_terms(resamples, margin, group_margin, miss_cost)
    for name in judged:
        _check_comparable(runs, name, gap)
    first, task, known, main = runs[0], runs[0].task, circumstances or Circumstances(), judged[0]
    shared = _shared_attributes(runs, main)
    attributes = shared | (_intersections(shared, main, site) if crossed else {})
    guarded = {name: groups for name, groups in shared.items() if name != site or name in judged}
    sites = [run.by_site(site if site != main else None) for run in runs]
    costs = {
        name: miss_cost or implied_miss_cost([run.findings[name] for run in control])
        for name, finding in first.findings.items()
        if finding.task.has_threshold
    }
    by_finding = {name: attributes if name in task.judged_names else guarded for name in first.findings}
    steps = sum(map(len, by_finding.values())) + len(sites[0]) * len(task.judged_names)
    with stage("Comparing", steps) if stage else nullcontext(lambda units: None) as advance:
        pairing = _Pairing(len(control), gap, resamples, seed, comparisons * len(judged), costs, advance)
        findings = {name: pairing.pairs(runs, name, by) for name, by in by_finding.items()}
        at_sites = {name: pairing.at_site([run[name] for run in sites], main) for name in sites[0]}
    pairs = {
        by: PairedArms.over_findings({name: findings[name][by] for name in task.judged_names})
        for by in attributes
    }
    # Only what a good verdict must prove is widened. A wider interval for a group would excuse harm to it.
    claims = dict.fromkeys(guards(task, gap)[0], comparisons) | {"gap": pairing.comparisons}
    own, *others = (
        pair.contrast(seed, claims=claims if name in judged else None).replace(
            **_rows_by(name, attributes[name]), guarded=name in guarded
        )
        for name, pair in pairs.items()
    )
    fields = pairing.with_thresholds(own, runs).stated()
    for name, source in ("control", known.control), ("candidate", known.candidate):
        fields[name] = fields[name].replace(**asdict(source))
    of_findings = {
        name: by[main]
        .contrast(seed, len(findings))
        .replace(
            missing_labels=_unlabelled([first.findings[name]]),
            other_attributes=[
                by[other].contrast(seed, len(findings)).replace(attribute=other, guarded=True)
                for other in guarded
                if other != main
            ],
        )
        for name, by in findings.items()
        if task.findings
    }
    optional: dict[str, Any] = {
        "comparisons": comparisons if comparisons > 1 else None,
        "attributes": judged if len(judged) > 1 else None,
        "judged": task.judged,
        "findings": of_findings,
        "sites": at_sites,
        "site_auc": site and len(first.judged) == 1 and site_auc(first.judged[0], site),
        "case_mix": [of for name in judged for of in case_mix(control, candidate, name, resamples, seed)],
        "same_ranking": only_decides_otherwise(control, candidate),
        "one_seed": len(candidate) == 1 and not known.given_models,
        "miss_cost_stated": bool(miss_cost),
    }
    evidence = Evidence(
        **fields | {key: value for key, value in optional.items() if value},
        other_attributes=others,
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
    if requirements and (checked := checked_in_comparison(requirements, evidence)):
        evidence = evidence.replace(requirements=checked)
    changes = pairs[main].changes
    at_best = {
        name: changes[None, name].with_many_seeds().estimate(seed, -1.0, among)
        for name, among in claims.items()
    }
    at_best["gap"] = allowing_for_floors(at_best["gap"], evidence.control, evidence.candidate)
    return explained(evidence, judge(evidence), known, at_best)


def _check_terms(resamples: int, margin: float, group_margin: float, miss_cost: float | None) -> None:
    if resamples < FEWEST_RESAMPLES or not 0 < margin < 1:
        raise UserError(
            f"a comparison needs {FEWEST_RESAMPLES} resamples or more, and a margin between 0 and 1"
        )
    if not 0 <= group_margin <= margin:
        raise UserError(f"the group margin is {group_margin}; give one from 0 to the margin, {margin}")
    if miss_cost is not None and not 0 < miss_cost < np.inf:
        raise UserError(
            f"the cost of a miss is {miss_cost}; give the false alarms that are as bad, such as 10"
        )


def _rows_by(attribute: str, groups: Groups) -> dict[str, Any]:
    counts = {name: int((groups.codes == code).sum()) for code, name in enumerate(groups.names)}
    return {"attribute": attribute, "missing": int((groups.codes == MISSING).sum()), "counts": counts}


def _shared_attributes(runs: list[Predictions], main: str) -> dict[str, Groups]:
    """`main`, and then the others that all the runs have alike."""
    first = runs[0]
    return {main: first.attributes[main]} | {
        name: groups
        for name, groups in first.attributes.items()
        if groups.names and all(name in run.attributes and not difference(first, run, name) for run in runs)
    }


def _intersections(attributes: Mapping[str, Groups], main: str, site: str | None) -> dict[str, Groups]:
    """Of `main` with each other attribute."""
    named, found = [set(name.split(INTERSECTION)) for name in attributes], {}
    for name, groups in attributes.items():
        plain = INTERSECTION not in name + main and name not in (main, site)
        if plain and len(groups.names) > 1 and {main, name} not in named:
            # Groups whose own names hold an ampersand can clash, and then have no intersection.
            with suppress(UserError):
                both = intersect([attributes[main], groups])
                if 1 < len(both.names) <= MOST_CROSSED:
                    found[f"{main}{INTERSECTION}{name}"] = both
    return found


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
