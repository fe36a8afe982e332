"""The differences between two cells that people do not mean, and those that they may not mean."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import combinations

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


def words(name: str) -> list[str]:
    """The words of a name such as `Patient_ID`, `PatientID` or `train-0001.tar`."""
    return re.findall(r"[^\W\d_]+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def looks_like_date(key: str) -> bool:
    return bool(_DATE.fullmatch(key))


def spelling_warnings(column: str, names: Sequence[str]) -> Iterator[str]:
    """Warnings on a column whose values are taken as groups just as they are."""
    keys = {name: canonical(name) for name in names}
    if dates := [name for name, key in keys.items() if looks_like_date(key)]:
        yield f"Column {column} has the groups {_some(dates)}: {DATES}."
    numbers = [key for key in keys.values() if re.fullmatch(NUMBER, key)]
    if len(numbers) > max(MOST_NUMERIC_CODES, len(keys) / 2) or sum("." in key for key in numbers) > 2:
        yield f"Column {column} holds numbers and has no bins, so each of its {len(keys)} values is a group."
    elif alike := [f"{a!r} and {b!r}" for a, b in combinations(names, 2) if _alike(keys[a], keys[b])]:
        yield f"Column {column} has groups that may be one: {'; '.join(alike[:5])}. If so, merge them."


def _alike(first: str, second: str) -> bool:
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


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:5]))
