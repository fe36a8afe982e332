"""A finished folder as others may see it: in MLflow, in a model's card, and in an export.

The folder itself keeps every figure. evaluation/small_groups.py has the rule on what is left out.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd

from fairray.config import INTERSECTION
from fairray.errors import UserError
from fairray.evaluation.auditing import audit_of_run
from fairray.evaluation.predictions import read_all_rows, read_predictions
from fairray.evaluation.small_groups import Suppression, is_small
from fairray.results import AttributeMetrics, Audit, Comparison, Contrast, RunSummary
from fairray.storage.folder import RunFolder, by_seed
from fairray.storage.migrations import small_groups_in


@dataclass(frozen=True)
class PublicFolder(RunFolder):
    """It reads like the folder at its path, but without what is suppressed.

    `rows` are those that were judged, and `counted` is the run whose counts of the data it gives.
    """

    suppression: Suppression = field(compare=False, kw_only=True)
    rows: pd.DataFrame = field(compare=False, kw_only=True, repr=False)
    counted: RunFolder = field(compare=False, kw_only=True)

    @classmethod
    def of(cls, folder: RunFolder, runs: Sequence[RunFolder] = ()) -> "PublicFolder":
        """`runs` are those of one arm, if the folder holds a comparison."""
        folds = next(iter(by_seed(runs).values()), [folder])
        scored = [read_all_rows(run) for run in folds if run.predictions_file.exists()]
        summary, smallest = folds[0].summary(), folds[0].job().tracking.smallest_group
        rows = pd.DataFrame(columns=["row", "split", "subject", *summary.attributes])
        rows = pd.concat(scored, ignore_index=True) if scored else rows
        # What is small in one fold need not be in all of them together.
        known = small_groups_in(folder.summary(), smallest)
        hidden = {name: known.get(name, ()) for name in summary.attributes}
        rows = rows[rows["split"] == "test"] if len(folds) > 1 else rows
        suppression = Suppression.of(rows, hidden, smallest)
        return cls(folder.path, folder.uri, suppression=suppression, rows=rows, counted=folds[0])

    def showing(self, run: RunFolder) -> "PublicFolder":
        """One of the runs behind this folder's comparison."""
        return replace(self, path=run.path, uri=run.uri, counted=run)

    @cached_property
    def has_figures(self) -> bool:
        """Whether any rows are left of each split."""
        return {*self.suppression.applied_to(self.rows)["split"]} == {*self.rows["split"]}

    def shown_rows(self, rows: pd.DataFrame) -> pd.DataFrame:
        if not self.has_figures:
            raise UserError(
                f"{self} has too few subjects for a figure to leave it; see tracking.smallest_group"
            )
        return self.suppression.applied_to(rows)

    def summary(self) -> RunSummary:
        return self._summary

    def metrics(self) -> dict[str, Audit]:
        return self._metrics

    @cached_property
    def _summary(self) -> RunSummary:
        whole, hidden = super().summary(), self.suppression.hidden
        own = read_all_rows(self.counted) if len(self.suppression.withheld) else self.rows[:0]
        counts = self.counted.summary().data if len(own) else whole.data
        names = [re.compile(rf"(?<!\w){re.escape(name)}(?!\w)") for of in hidden.values() for name in of]
        warnings = [text for text in whole.warnings if not any(name.search(text) for name in names)]
        if long_texts := whole.long_texts:
            shares = {
                name: _without(of, hidden.get(name, ())) for name, of in long_texts["attributes"].items()
            }
            long_texts = long_texts | {"attributes": shares}
        return whole.replace(
            attributes={
                name: [*_without(dict.fromkeys(of), hidden.get(name, ()))]
                for name, of in whole.attributes.items()
            },
            data=self.suppression.counts(counts, dict(zip(own["row"], own["split"], strict=True))),
            warnings=[*warnings, *self.suppression.describe()],
            long_texts=long_texts,
            small_groups={},
            description=None,
        )

    @cached_property
    def _metrics(self) -> dict[str, Audit]:
        job, audits = self.job(), super().metrics()
        if not self.has_figures:
            return {split: _without_figures(audit) for split, audit in audits.items()}
        for split, whole in audits.items() if self.suppression.changes_rows else ():
            judged = read_predictions(self, split)
            probe = None
            if whole.probe:
                probe = read_predictions(self, split, "probe_score")
                probe = probe.decided_by(probe.task.read_rule({"threshold": whole.probe.threshold}))
            audits[split] = audit_of_run(job, judged, probe, whole.resamples)
        if not self._is_small_within_sites():
            return audits
        return {
            split: of.replace(sites={site: _ungrouped(there) for site, there in of.sites.items()})
            if of.sites
            else of
            for split, of in audits.items()
        }

    def without_small_crossings(self, comparison: Comparison) -> Comparison:
        """Of the intersections that the job does not name, and of the groups within each site."""
        others = comparison.other_attributes or []
        kept = [
            of
            for of in others
            if of.attribute in self.rows or not self._is_small(of.attribute.split(INTERSECTION), named=True)
        ]
        if kept != others:
            gone = [f" by {of.attribute} rose" for of in others if of not in kept]
            caveats = [text for text in comparison.caveats if not any(words in text for words in gone)]
            comparison = comparison.replace(other_attributes=kept, caveats=caveats)
        if comparison.sites and self._is_small_within_sites():
            comparison = comparison.replace(
                sites={site: _overall(of) for site, of in comparison.sites.items()}
            )
        return comparison

    def _is_small_within_sites(self) -> bool:
        site = self.counted.job().data.site
        return bool(site) and any(
            self._is_small([str(site), name]) for name in self.suppression.hidden if name != site
        )

    def _is_small(self, columns: list[str], *, named: bool = False) -> bool:
        """An intersection shows only the rows that are in `named` groups."""
        rows = self.suppression.applied_to(self.rows)
        return bool(
            is_small(rows.dropna(subset=columns) if named else rows, columns, self.suppression.smallest).any()
        )


def _without(by_group: dict[str, Any], hidden: Any) -> dict[str, Any]:
    return {name: value for name, value in by_group.items() if name not in hidden}


def _without_figures(audit: Audit) -> Audit:
    kept = {
        key: getattr(audit, key)
        for key in ("count", "subjects", "threshold", "collapsed", "classes", "judged")
    }
    findings = audit.findings and {name: _without_figures(of) for name, of in audit.findings.items()}
    attributes = dict.fromkeys(audit.attributes, AttributeMetrics(missing=audit.count, groups={}))
    return Audit(**kept, resamples=0, attributes=attributes, findings=findings)


def _ungrouped(audit: Audit) -> Audit:
    findings = (
        {"findings": {name: _ungrouped(of) for name, of in audit.findings.items()}} if audit.findings else {}
    )
    return audit.replace(attributes={}, **findings)


def _overall(contrast: Contrast) -> Contrast:
    arms = {}
    for name in ("control", "candidate", "change"):
        arm = getattr(contrast, name)
        estimates = _without(arm.estimates, ("gap", "worst_auc", "worst_recall"))
        arms[name] = arm.replace(estimates=estimates, groups={}, gap_by_seed=[])
    return Contrast(count=contrast.count, **arms)
