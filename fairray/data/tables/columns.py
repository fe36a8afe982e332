"""From a column's cells to groups, subjects and texts: missing values, bins, maps and templates."""

import re
import unicodedata
from collections.abc import Mapping, Sequence, Set
from itertools import chain, pairwise

import numpy as np
import pandas as pd

from fairray.config.data import MAX_GROUPS, Choice, Column
from fairray.data.groups import MISSING_NAME, Groups
from fairray.data.tables.missing import MISSING_VALUES, missing_among, says_no_answer
from fairray.data.tables.spelling import (
    DATES,
    age_in,
    canonical,
    looks_like_date,
    plain_number,
    spelling_warnings,
)
from fairray.data.tables.table import InputTable

_ROUNDED_ID = r"\d([.,]\d+)?e\+\d+"
_OPEN_ENDED = re.compile(r"(?P<below><=?) ?(?P<under>\d+)|(?:>=?|\u2265) ?(?P<over>\d+)|(?P<plus>\d+) ?\+")
UNLISTED = -2
# Negative and positive, where the words leave no doubt.
_KNOWN_PAIRS = ("0 1", "-1 1", "no yes", "n y", "false true", "negative positive")
SHORT_CELL = 12
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


def canonical_codes(cells: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Each row's place among the distinct `canonical` keys, and those keys in the order of their rows."""
    of_row, distinct = cells.factorize()
    # Most ids need only their case folded, which Arrow does far faster.
    keys, is_odd = pd.Series(distinct.str.lower()), ~distinct.str.fullmatch("[A-Za-z0-9_/-]*")
    keys[is_odd] = pd.array(list(map(canonical, distinct[is_odd].tolist())), keys.dtype)
    codes, keys = (np.arange(len(keys)), distinct) if (distinct == keys).all() else keys.factorize()
    return codes[of_row], keys


def canonical_keys(cells: pd.Series) -> pd.Series:
    """`canonical` of each cell, as categories, so that `map` looks at each distinct key once."""
    return pd.Series(pd.Categorical.from_codes(*canonical_codes(cells)), cells.index)


def known_codes(cells: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Like `canonical_codes`, with -1 for a missing value, and only the other keys."""
    codes, keys = canonical_codes(cells)
    return np.where((missing := keys.isin(MISSING_VALUES))[codes], -1, codes), keys[~missing]


def read_groups(
    table: InputTable,
    source: Column,
    names: Sequence[str] | None = None,
    *,
    also_missing: Sequence[str] = (),
    required: bool = False,
    settled: Mapping[str, int] | None = None,
) -> Groups:
    """Group a column's rows. With `names`, those are the groups, in that order, and others are errors.

    If a value is `required`, a missing one is an error too. `settled` gives some otherwise missing cells a
    place among `names`, or -1 to leave them out without a word.
    """
    column, keys = source.column, canonical_keys(table.cells[source.column])
    missing = missing_among(column, keys.cat.categories.tolist(), also_missing) | set(
        settled := settled or {}
    )
    if source.bins:
        groups = _binned(table, column, keys, missing, source.bins)
    elif members := source.map or {name: [name] for name in names or ()}:
        groups = _mapped(table, column, keys, missing, members)
    else:
        groups = _as_spelt(table, column, keys, missing)
    absent = keys.isin(missing - set(settled)) & (groups.codes < 0)
    if required:
        table.refuse(column, absent, "the value is missing; fill it in, or remove the row")
    elif (absent := absent & (keys != MISSING_NAME)).any():
        # The spellings are listed, since NA could be a region and -1 a measurement.
        spelt = table.cells[column][absent].value_counts().items()
        listed = ", ".join(f"{count:,} {repr(cell) if cell else 'blank'}" for cell, count in spelt)
        table.warn(absent, f"Taken as missing in {column}: {listed}")
    if not names:
        return groups
    if sorted(names) != sorted(groups.names):
        table.problems.add(f"data.prompts has the classes {list(names)}; the label's are {groups.names}")
        return groups
    codes = np.array([*map(names.index, groups.names), -1])[groups.codes]
    stated = keys.map(lambda key: settled.get(key, -1)).to_numpy(int)
    return Groups(np.where(codes < 0, stated, codes), list(names))


def read_subjects(table: InputTable, column: str) -> np.ndarray:
    """Each row's subject, in its first spelling. Leading zeros count: 007 is not 7.

    A row with no id is a subject of its own.
    """
    codes, ids = canonical_codes(cells := table.cells[column])
    unknown = ids.isin(MISSING_VALUES)[codes]
    # Ids that are given once, each above blank cells, may stand for those rows too.
    starts = ~unknown & ~table.cells.index.duplicated()
    above_blanks = np.count_nonzero(~unknown[:-1] & unknown[1:])
    if unknown.all() or (starts[0] and 2 * above_blanks > starts.sum() == cells[starts].nunique()):
        table.refuse(column, unknown, "the subject is missing; repeat a subject's id in each of its rows")
    table.warn(unknown, f"{unknown.sum():,} rows have no {column}, and each stands alone as a subject")
    rounded = "a spreadsheet has rounded this id, which may merge subjects; export the column again, as text"
    table.refuse(column, ids.str.fullmatch(_ROUNDED_ID)[codes], rounded)
    unpadded = ids[ids.str.match("0.")].str.replace("^0+(.)", r"\1", regex=True)
    table.warn(
        ids.astype(object).isin(unpadded.tolist())[codes],
        f"Some ids in {column} also occur with leading zeros, and count as other subjects than those",
    )
    firsts = np.unique(codes, return_index=True)[1]
    spellings = np.array(list(map(plain_number, cells.iloc[firsts].tolist())), dtype=object)
    found = spellings[codes]
    found[unknown] = [f"{MISSING_NAME} {row}" for row in table.cells.index.factorize()[0][unknown]]
    return found


def evident_positive(names: Sequence[str]) -> str | None:
    """The canonical key of the positive class, if `names` are a pair such as no and yes."""
    keys = set(map(canonical, names))
    return next((pair[1] for pair in map(str.split, _KNOWN_PAIRS) if set(pair) == keys), None)


def _binned(
    table: InputTable, column: str, keys: pd.Series, missing: Set[str], edges: Sequence[float]
) -> Groups:
    known = keys.map(lambda key: -1 if key in missing else _outer_bin(key, edges)).to_numpy(int)
    ages = keys.map(age_in).to_numpy(float)
    is_age = ~np.isnan(ages) & (known == UNLISTED)
    # The column could be a stay in days, with bins in days.
    table.warn(is_age & (ages % 1 > 0), f"Values with a unit in {column} are read in years, like its bins")
    values = np.where(is_age, ages, table.numbers(column, is_age | (known != UNLISTED)))
    codes = np.searchsorted(edges, values, side="right")
    ends = [f"{edge:.15g}" for edge in edges]
    names = [f"<{ends[0]}", *(f"{low} to <{high}" for low, high in pairwise(ends)), f"{ends[-1]}+"]
    return Groups(np.where(known == UNLISTED, codes, known), names)


def _outer_bin(key: str, edges: Sequence[float]) -> int:
    """De-identified tables give old ages as `>89` or `90+`, which will do if it lies within one bin."""
    if not (found := _OPEN_ENDED.fullmatch(re.sub(r" ?(y|yrs?|years?)(?= ?\+$|$)", "", key))):
        return UNLISTED
    if not found["below"]:
        return len(edges) if float(found["over"] or found["plus"]) >= edges[-1] else UNLISTED
    bound = float(found["under"])
    return 0 if bound < edges[0] or (bound == edges[0] and found["below"] == "<") else UNLISTED


def _mapped(
    table: InputTable, column: str, keys: pd.Series, missing: Set[str], members: Mapping[str, Sequence[str]]
) -> Groups:
    code_of: dict[str, int] = {}
    for code, values in enumerate(members.values()):
        for value in values:
            if code_of.setdefault(canonical(value), code) != code:
                table.problems.add(f"the job puts {value!r} of column {column} in two groups; keep one")
    codes = keys.map(lambda key: code_of.get(key, -1 if key in missing else UNLISTED)).to_numpy(int)
    listed = [value for values in members.values() for value in values]
    dates = any(map(looks_like_date, keys[codes == UNLISTED].unique()))
    fix = DATES if dates else "correct the cell, or add the value"
    table.refuse(column, codes == UNLISTED, f"not among {listed[:30]}; {fix}")
    return Groups(codes.clip(-1), list(members))


def _as_spelt(table: InputTable, column: str, keys: pd.Series, missing: Set[str]) -> Groups:
    present = set(keys.cat.categories) - missing
    if not 0 < len(present) <= MAX_GROUPS:
        table.problems.add(
            f"{table.path}: column {column} has {len(present):,} distinct values, over the limit of "
            f"{MAX_GROUPS} groups; cut it into bins or merge values with a map"
            if present
            else f"{table.path}: column {column} has no values; fill it in or choose another"
        )
        return Groups(np.full(len(keys), -1), [])
    # A group takes the name of its commonest spelling.
    name_of: dict[str, str] = {}
    for _, cell in sorted((-count, cell) for cell, count in table.cells[column].value_counts().items()):
        name_of.setdefault(
            canonical(cell), plain_number(" ".join(unicodedata.normalize("NFC", cell).split()))
        )
    order = sorted(present, key=_natural_order)
    groups = Groups(keys.cat.set_categories(order).cat.codes.to_numpy(), [name_of[key] for key in order])
    table.warnings.extend(spelling_warnings(column, groups.names))
    if doubtful := [
        name_of[key] for key in order if key in ("u", "nk", "nr") or says_no_answer(key, ["other"])
    ]:
        table.warnings.append(
            f"Column {column} has groups that may mean a missing value: {', '.join(map(repr, doubtful))}. "
            "If so, list them in data.missing_values of the job, or give each to audit with --missing."
        )
    return groups


def _natural_order(key: str) -> tuple[list[str | int], str]:
    """Sorts `3-9` before `10-19`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d{1,18})", key))], key


def template_columns(template: str | Choice) -> list[str]:
    if isinstance(template, Choice):
        return [template.by, *chain.from_iterable(map(template_columns, template.contains.values()))]
    return _PLACEHOLDER.findall(template) or [template]


def fill_template(template: str, cells: pd.DataFrame) -> pd.Series:
    pieces = _PLACEHOLDER.split(template)
    if len(pieces) == 1:
        return cells[template]
    filled = pieces[0]
    for column, literal in zip(pieces[1::2], pieces[2::2], strict=True):
        filled = filled + cells[column] + literal
    return filled


def read_texts(table: InputTable, source: str | Choice) -> pd.Series:
    texts = _chosen(table, source) if isinstance(source, Choice) else _filled(table, source)
    return texts.str.replace("\N{NO-BREAK SPACE}", " ")


def _filled(table: InputTable, source: str) -> pd.Series:
    cells = {}
    for column in dict.fromkeys(template_columns(source)):
        cells[column] = found = table.cells[column]
        short = found[found.str.len() <= SHORT_CELL].unique().tolist()
        unknown = [cell for cell in short if canonical(cell) in MISSING_VALUES]
        table.warn(found.isin(unknown), f"Some texts are filled in from a missing {column}")
        # `aged 69.0` is `aged 69`.
        respelt = found.isin([cell for cell in short if plain_number(cell) != cell])
        if respelt.any():
            cells[column] = found.mask(respelt, found[respelt].map(plain_number))
    return fill_template(source, pd.DataFrame(cells))


def _chosen(table: InputTable, choice: Choice) -> pd.Series:
    by = table.cells[choice.by]
    hits = np.stack([by.str.contains(part, case=False, regex=False) for part in choice.contains])
    table.refuse(
        choice.by, hits.sum(axis=0) != 1, f"data.text needs just one of {list(choice.contains)} here"
    )
    texts = by
    for hit, template in zip(hits, choice.contains.values(), strict=True):
        texts = texts.mask(hit, fill_template(template, table.cells))
    return texts
