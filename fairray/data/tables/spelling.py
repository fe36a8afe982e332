"""The differences between two cells that people do not mean, and those that they may not mean.

`Black`, `black ` and `BLACK` are one group, named by its commonest spelling; so are `1` and `1.0`. Nothing
else is merged. A warning names groups that may be one (`M` and `Male`), and ranges that a spreadsheet turned
into dates (`9-Mar`).

In a column that is cut into bins, ages such as `020Y`, `006M`, `003W`, `010D`, `20 years` or `2y 6m` count in
years. `>89` and `90+` are read where they lie within one bin.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import combinations

from fairray.errors import quoted, shown

NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
# What word processors and web pages put in: invisible marks, typographic dashes and apostrophes.
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\u00ad\u200b\u200e\u200f\u2060\ufeff")
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys("\u2018\u2019", "'")
)
# `1,000` may be a thousand, and is left as it is.
_DECIMAL = re.compile(r"(-?\d+)(?:\.|,(?!\d{3}$))(\d+)")
MOST_NUMERIC_CODES = 10
DATES = "a spreadsheet may have turned ranges into dates (9-Mar for 3-9); export the column again, as text"
# In English, German, French, Spanish, Italian and Dutch.
_MONTH = (
    r"(jan|janv|ene|gen|feb|févr|mar|mär|mrz|mars|mrt|apr|avr|abr|may|mai|mag|mei|jun|juin|giu|jul|juil|lug"
    r"|aug|août|ago|sep|sept|set|oct|okt|ott|nov|dec|dez|déc|dic)\.?"
)
_DATE = re.compile(
    rf"\d\d?(-|\. ?| |/){_MONTH}([- /]\d\d(\d\d)?)?|{_MONTH}[- /]\d\d?(\d\d)?"
    r"|(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[/.]\d\d?[/.]\d\d(\d\d)?)([ t]00:00(:00)?)?"
)
_AGE = re.compile(
    r"(?P<count>[0-9]+(\.[0-9]+|,[0-9]{1,2})?)[ -]?"
    r"((?P<years>y|yrs?|years?|y/?o|y\.o|jahre?|ans?|años?|anos?|anni|jaar)"
    r"|(?P<months>m|mos?|mths?|months?|monate?|mois|mes|meses)"
    r"|(?P<weeks>w|wks?|weeks?|wochen?|semaines?|semanas?)"
    r"|(?P<days>d|days?|tage?|jours?|días?))(?![^\W\d])\.?([ -]old)?(,? ?(and )?(?=\d)|$)"
)
_METRES = re.compile(r"\d+[.,]\d+ ?m")
_IN_A_YEAR = {"years": 1, "months": 12, "weeks": 365.25 / 7, "days": 365.25}
SPLIT_SPELLINGS = {
    "train": ["train", "training"],
    "validation": ["validation", "val", "valid", "validate", "dev"],
    "test": ["test", "testing"],
}


def fold(text: str) -> str:
    """Text without its case, spacing, typography and Unicode form."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)
    return " ".join(text.casefold().split())


def plain_number(cell: str) -> str:
    """`1` for `1.0` and `1.5` for `1,5`. Other zeros stay: code 1.10 is not code 1.1, nor 007 id 7."""
    if not (found := _DECIMAL.fullmatch(cell)):
        return cell
    return f"{found[1]}.{found[2]}" if found[2].strip("0") else found[1]


def canonical(cell: str) -> str:
    """One key for `Black`, `black ` and `BLACK`, and one for `1` and `1.0`."""
    return plain_number(fold(cell))


def age_in(key: str) -> float | None:
    """The years in a canonical key such as `020y`, `006m`, `20 years` or `2y 6m`."""
    if _METRES.fullmatch(key):
        return None
    counts: dict[str, float] = {}
    while key:
        found = _AGE.match(key)
        if not found or (unit := next(unit for unit in _IN_A_YEAR if found[unit])) in counts:
            return None
        counts[unit], key = float(found["count"].replace(",", ".")), key[found.end() :]
    return sum(count / _IN_A_YEAR[unit] for unit, count in counts.items()) if counts else None


def number_in(key: str) -> float | None:
    """What a cell or its canonical key counts as where a column is cut into bins: a number, or an age."""
    key = canonical(key)
    return float(key) if re.fullmatch(NUMBER, key) else age_in(key)


def words(name: str) -> list[str]:
    """The words of a name such as `Patient_ID`, `PatientID` or `train-0001.tar`."""
    return re.findall(r"[^\W\d_]+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def has_word(name: str, pattern: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in words(name))


def split_named_in(name: str) -> str | None:
    """The split that a name such as `Training` or `val-003.tar` stands for, if just one."""
    named = [split for split, spellings in SPLIT_SPELLINGS.items() if set(spellings) & set(words(name))]
    return named[0] if len(named) == 1 else None


def looks_like_date(key: str) -> bool:
    return bool(_DATE.fullmatch(key))


def spelling_warnings(column: str, names: Sequence[str]) -> Iterator[str]:
    """Warnings on a column whose values are taken as groups just as they are."""
    keys = {name: canonical(name) for name in names}
    if dates := [name for name, key in keys.items() if looks_like_date(key)]:
        yield shown(f"Column {column} has the groups {quoted(', '.join(map(repr, dates[:5])))}: {DATES}.")
    numbers = [key for key in keys.values() if number_in(key) is not None]
    if len(numbers) > max(MOST_NUMERIC_CODES, len(keys) / 2) or sum("." in key for key in numbers) > 2:
        yield f"Column {column} holds numbers and has no bins, so each of its {len(keys)} values is a group."
    elif alike := [f"{a!r} and {b!r}" for a, b in combinations(names, 2) if may_be_one(keys[a], keys[b])]:
        pairs = quoted("; ".join(alike[:5]))
        yield shown(f"Column {column} has groups that may be one: {pairs}. If so, merge them.")


def may_be_one(first: str, second: str) -> bool:
    """`M` and `Male`, `East_Asian` and `East Asian`, `01` and `1`, `1` and `yes`."""
    short, long = sorted((first, second), key=len)
    if short.isalpha() and len(short) == 1 and long.isalpha() and len(long) > 2 and long.startswith(short):
        return True
    same_answer = any({first, second} <= answers for answers in ({"1", "yes", "true"}, {"0", "no", "false"}))
    return same_answer or _bare(first) == _bare(second)


def _bare(key: str) -> str:
    if re.fullmatch(NUMBER, key):
        return str(float(key))
    return re.sub(r"[ _.'\"]|-(?=[a-z])", "", key)
