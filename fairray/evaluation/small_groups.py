"""Groups so small that their figures would be about a patient, and how to show the rest without them.

A group with fewer than `tracking.smallest_group` subjects, in all or in a split that is scored, loses its
name, and its rows count as having no group. If such rows, or those with no group, are too few in all,
they are left out of every figure, the overall ones too, or the others would give them by subtraction. So are
the rows of a small group of an intersection.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fairray.config import INTERSECTION, Job
from fairray.data.dataset import Dataset
from fairray.data.groups import MISSING_NAME, Groups

# Beside the attributes, keys of `small_groups`: the rows that were skipped, and the groups within each site.
SKIPPED, WITHIN_SITES = "(skipped)", "(within sites)"
REASON = "group too small to show"
Counts = dict[str, Any]


def small_groups(job: Job, dataset: Dataset, splits: Sequence[str]) -> dict[str, list[str]]:
    """By attribute, its groups that are small in all or in one of `splits`, if there are any."""
    smallest, site = job.tracking.smallest_group, job.data.site
    columns = {name: groups.values() for name, groups in dataset.attributes.items()}
    rows = pd.DataFrame(columns, dtype="str").assign(subject=pd.factorize(dataset.subjects)[0], split="")
    scored = rows.assign(split=dataset.splits.values()).iloc[dataset.rows_of(*splits)] if splits else rows
    found = {}
    for name, groups in dataset.attributes.items():
        small = {*rows[name][is_small(rows, [name], smallest)].dropna()}
        small |= {*scored[name][is_small(scored, [name], smallest)].fillna(MISSING_NAME)}
        # A value that only skipped rows have may be anything.
        if not ((source := job.data.attributes.get(name)) and (source.bins or source.map)):
            small |= {group for group, count in groups.counts().items() if not count}
        if small:
            found[name] = sorted(small)
    if site and any(is_small(scored, [site, name], smallest).any() for name in columns if name != site):
        found[WITHIN_SITES] = []
    if 0 < dataset.reading["skipped"]["subjects"] < smallest:
        found[SKIPPED] = []
    return found


def is_small(rows: pd.DataFrame, columns: list[str], smallest: int) -> pd.Series:
    """Whether each row's cell has too few subjects in its split. To have no group counts as a group."""
    return rows.groupby(["split", *columns], dropna=False)["subject"].transform("nunique") < smallest


def without_intersections(attributes: Mapping[str, Groups]) -> dict[str, Groups]:
    return {name: groups for name, groups in attributes.items() if INTERSECTION not in name}


def shown_groups(
    dataset: Dataset, hidden: Mapping[str, Iterable[str]], smallest: int
) -> tuple[np.ndarray, dict[str, Groups]]:
    """The rows whose figures may be shown, and their groups, in each attribute that is no intersection."""
    plain = without_intersections(dataset.attributes)
    columns = {name: pd.array(groups.values(), dtype="str") for name, groups in plain.items()}
    rows = pd.DataFrame({"row": np.arange(len(dataset)), "subject": dataset.subjects, "split": "", **columns})
    if plain:
        rows = Suppression.of(rows, {name: hidden.get(name, ()) for name in plain}, smallest).applied_to(rows)
    names = {name: [group for group in of.names if (rows[name] == group).any()] for name, of in plain.items()}
    groups = {name: Groups(pd.Index(of).get_indexer(rows[name]), of) for name, of in names.items()}
    return rows["row"].to_numpy(), groups


@dataclass(frozen=True, eq=False)
class Suppression:
    """The groups that are `hidden`, and the rows that are `withheld`, laid out as in predictions.parquet."""

    smallest: int
    hidden: Mapping[str, set[str]]
    withheld: pd.DataFrame

    @classmethod
    def of(cls, rows: pd.DataFrame, hidden: Mapping[str, Iterable[str]], smallest: int) -> "Suppression":
        """`hidden` has every attribute, with the groups that are known to be small."""
        names = {name: set(groups) - {MISSING_NAME} for name, groups in hidden.items()}
        found = cls(smallest, names, rows[:0])
        while len(shown := found.applied_to(rows)):
            small = {name: is_small(shown, [name], smallest) for name in names}
            plain = [name for name in names if INTERSECTION not in name]
            own = rows.loc[shown.index]
            unnamed = [own[own[name].isin(names[name])] for name in plain]
            few = [is_small(of, [], smallest).reindex(shown.index, fill_value=False) for of in unnamed]
            if newly := {name: of for name in plain if (of := {*shown[name][small[name]].dropna()})}:
                names |= {name: names[name] | groups for name, groups in newly.items()}
            elif (left_out := shown[np.any([*small.values(), *few], axis=0)]).empty:
                break
            else:
                found = cls(smallest, names, pd.concat([found.withheld, rows.loc[left_out.index]]))
        for name in (name for name in names if INTERSECTION in name):
            names[name] = ({*rows[name].dropna()} | names[name]) - {*shown[name].dropna()}
        return found

    @property
    def changes_rows(self) -> bool:
        return any(self.hidden.values()) or not self.withheld.empty

    def applied_to(self, rows: pd.DataFrame) -> pd.DataFrame:
        rows = rows[~rows["row"].isin(self.withheld["row"])]
        plain = {
            name: rows[name].mask(rows[name].isin(self.hidden[name]))
            for name in self.hidden
            if INTERSECTION not in name and name in rows
        }
        crossed = {
            name: rows[name].where(np.all([plain[part].notna() for part in name.split(INTERSECTION)], axis=0))
            for name in self.hidden
            if INTERSECTION in name and name in rows
        }
        return rows.assign(**plain, **crossed)

    def counts(self, whole: Counts, splits: Mapping[int, str]) -> Counts:
        """`Dataset.counts` without what is hidden. `splits` has those of the rows that do not train."""
        places = self.withheld["row"].map(lambda row: splits.get(row, "train"))
        shown = self._totals(whole, self.withheld)
        shown["splits"] = {
            name: self._totals(counts, self.withheld[places == name])
            for name, counts in whole["splits"].items()
        }
        skipped = self._totals(whole["skipped"], self.withheld[:0])
        if skipped["subjects"] < self.smallest:
            skipped |= {
                kind: dict.fromkeys(skipped[kind], Counts())
                for kind in ("attributes", "findings")
                if kind in skipped
            }
            skipped["labels"] = {}
        if count := len(self.withheld):
            skipped |= {"rows": skipped["rows"] + count, "reasons": skipped["reasons"] | {REASON: count}}
            skipped["subjects"] += self.withheld["subject"].nunique()
        return shown | {"skipped": skipped}

    def _totals(self, counts: Counts, withheld: pd.DataFrame) -> Counts:
        def less(by_name: Mapping[str, int], column: str) -> dict[str, int]:
            gone = withheld[column].fillna(MISSING_NAME).value_counts() if len(withheld) else pd.Series()
            left = {name: count - int(gone.get(name, 0)) for name, count in by_name.items()}
            missing = sum(left.pop(name, 0) for name in {MISSING_NAME, *self.hidden.get(column, ())})
            return left | ({MISSING_NAME: missing} if missing else {})

        findings = {name: less(of, f"label_{name}") for name, of in counts.get("findings", {}).items()}
        return counts | {
            "rows": counts["rows"] - len(withheld),
            "subjects": counts["subjects"] - withheld["subject"].nunique(),
            "labels": counts["labels"] and less(counts["labels"], "label"),
            "attributes": {name: less(of, name) for name, of in counts["attributes"].items()},
            **({"findings": findings} if findings else {}),
        }

    def describe(self) -> list[str]:
        """For a reader of what is shown."""
        sentences = []
        if names := [name for name, groups in self.hidden.items() if groups]:
            sentences.append(
                f"To protect patients, groups of {', '.join(names)} with under {self.smallest} subjects "
                "are not shown: their rows count as having no group, and are part of no gap."
            )
        if count := len(self.withheld):
            sentences.append(
                f"Rows left out of every figure here, to protect patients in small groups: {count:,}."
            )
        return [*sentences, "The run's own folder has the figures of all rows."] if sentences else []
