"""The differences between two cells that people do not mean."""

import re
import unicodedata

# What word processors and web pages put in: invisible marks, typographic dashes and apostrophes.
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\u00ad\u200b\u200e\u200f\u2060\ufeff")
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys("\u2018\u2019", "'")
)
# `1,000` may be a thousand, and is left as it is.
_DECIMAL = re.compile(r"(-?\d+)(?:\.|,(?!\d{3}$))(\d+)")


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
