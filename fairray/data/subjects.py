"""Finds the patient in a table, where nobody has named the subject."""

import re
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from fairray.config.tables import MadeColumn
from fairray.data.groups import Groups
from fairray.data.tables.columns import known_codes
from fairray.data.tables.filters import part_of
from fairray.data.tables.missing import TRAITS
from fairray.data.tables.spelling import fold, has_word, number_in

_ID = r"(id|uid|uuid|no|nr|num|number|key|code|name|hash|pseudonym)"
_PERSON = (
    rf"(anon|deid)?(patient|subject|participant|person|pat|pt|subj){_ID}?|mrn|pid|empi"
    r"|(hospital|nhs|medicalrecord|chart)(no|nr|number)"
)
_CASE = rf"id|(record|lesion|case|study|accession|encounter|exam){_ID}"
_NO_SUBJECT = f"{TRAITS}|age|year|site|cent(er|re)|clinic|hospital|scanner|device|country|region"
_NAMED_IN_A_PATH = (
    r"(?:^|[/_-])((?i:patient|subject|participant|person|case|subj|sub|pat|pt|pid|p|id)[-_ ]?[0-9]{%d,})"
)
# Each part of a name but the last, which counts a patient's images; then all of them together.
_IN_A_FILE_NAME = (
    *(f"(?:^|/){'[^/_-]+[_-]' * place}([^/_-]+)[_-][^/]*$" for place in range(4)),
    "([^/]+)[_-][^/_-]*$",
)
# Fewer values are classes, sites or batches. So are up to ten times as many, if each has many rows.
FEWEST_SUBJECTS, MANY_ROWS = 10, 50
# Rows of one id may differ in a trait this share as often as by chance, which must give a few differences.
MOST_DIFFERING, FEWEST_BY_CHANCE = 0.15, 4
OLDEST = 120


def likely_subject(
    cells: pd.DataFrame, attributes: Mapping[str, Groups], paths: str | None = None
) -> str | MadeColumn | None:
    """The column that ties rows together as a patient's id does, or such a part of the column `paths`.

    It has many values, and rows that share one agree in sex and race, or where the table has neither, in one
    of the `attributes`, which are given by their columns. A title such as `patient_id` is evidence too.
    """
    traits = [known_codes(cells[title])[0] for title in cells if has_word(title, TRAITS)]
    groups = [each.codes for each in attributes.values()]
    titles = [title for title in cells if names_a_person(title) or not has_word(title, _NO_SUBJECT)]
    candidates: list[tuple[str | MadeColumn, pd.Series]] = [
        (of, cells[of]) for of in titles if of not in attributes
    ]
    # An image inside a Parquet file has its path in a column of its own.
    paths = f"{paths}.path" if f"{paths}.path" in cells else paths
    for pattern in _patterns(cells[paths].iloc[0].replace("\\", "/")) if paths else ():
        if (ids := part_of(cells[paths], pattern)).str.contains("[0-9]").all():
            candidates.append((MadeColumn(of=str(paths), pattern=pattern), ids))
    found: list[tuple[bool, int, int, str | MadeColumn]] = []
    for source, ids in candidates:
        codes, values = known_codes(ids)
        if not 2 < len(values) < (rows := np.count_nonzero(codes >= 0)):
            continue
        is_person = names_a_person(source) if isinstance(source, str) else is_named(source.pattern)
        has_many = len(values) >= np.clip(rows / MANY_ROWS, FEWEST_SUBJECTS, 10 * FEWEST_SUBJECTS)
        is_case = isinstance(source, str) and _is_titled(source, _CASE)
        if is_person or (
            has_many and (is_case or (_are_ids(codes, values) and _agree(codes, traits, groups)))
        ):
            found.append((not is_person, len(values), len(found), source))
    # A person's column, else whatever keeps the most rows together.
    return min(found)[-1] if found else None


def names_a_person(title: str) -> bool:
    return _is_titled(title, _PERSON)


def is_named(pattern: str) -> bool:
    """Whether the paths themselves say that this part is the patient."""
    return pattern[0].isalpha()


def _is_titled(title: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, re.sub(r"[ _.#-]", "", fold(title))))


def _patterns(path: str) -> Iterator[str]:
    # MIMIC-CXR keeps p10000032 inside p10.
    for digits, number in ((4, "[0-9]{4,}"), (1, "[0-9]+")):
        if word := re.search(_NAMED_IN_A_PATH % digits, path):
            yield word[1].rstrip("0123456789") + number
            return
    yield from ("([^/]+)" + "/[^/]+" * depth + "$" for depth in range(path.count("/"), 0, -1))
    yield from (pattern for pattern in _IN_A_FILE_NAME if re.search(pattern, path))


def _are_ids(codes: np.ndarray, values: pd.Index) -> bool:
    """Not prose, fractions, ages, or an age with codes such as `20_0_1`."""
    if values.str.fullmatch(r"(?s)(\S+\s){3}.*|-?\d*\.\d+|\d{1,3}([_-]\d)+").mean() > 0.5:
        return False
    ages = np.array(list(map(number_in, values[: OLDEST + 2])), dtype=float)
    # Small ids are counted from 0 or 1, or else each one's rows follow each other.
    is_scattered = np.count_nonzero(np.diff(codes[codes >= 0])) >= len(values)
    return not (((ages > 1) & (ages <= OLDEST)).all() and is_scattered)


def _agree(ids: np.ndarray, traits: list[np.ndarray], attributes: list[np.ndarray]) -> bool:
    """In every trait that can tell; if none can, in any attribute, since one such as the view may vary."""

    def verdicts(columns: list[np.ndarray]) -> Iterator[bool]:
        sizes = np.bincount(ids[ids >= 0])
        for codes in columns:
            rows = pd.DataFrame({"id": ids, "code": codes})[(ids >= 0) & (codes >= 0)]
            # Pairs of rows with one id and two known codes, and how many shuffling the codes would give.
            differing = (rows.id.value_counts() ** 2).sum() - (rows.value_counts() ** 2).sum()
            shares = np.bincount(rows.code) / sizes.sum()
            by_chance = (sizes * (sizes - 1)).sum() * (shares.sum() ** 2 - (shares**2).sum())
            if by_chance >= 2 * FEWEST_BY_CHANCE:
                yield differing <= MOST_DIFFERING * by_chance

    return all(of_traits) if (of_traits := list(verdicts(traits))) else any(verdicts(attributes))
