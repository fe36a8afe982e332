"""Which of a column's values stand for a missing one.

Unless a map or the prompts list them, these are missing, and a warning counts each:

- Stata's and SAS's `.a` to `.z`, and words for no answer, such as `UNK`, `Refused` or `AGE_UNKNOWN`.
- Codes such as `99`, `888`, `9998` or `-9`, if they are over four times any other number of their sign.
- A few ages below 0 or above 125, unless the title names another unit than years.
- For sex, gender, race or ethnicity, `U`, and `9` if there is no `8`.

`-1` is missing too, but in a column of only `1` and `-1` it is the other group, or the negative label.
"""

import re
from collections.abc import Collection, Iterable

from fairray.data.groups import MISSING_NAME, NOT_STATED
from fairray.data.tables.spelling import canonical, has_word, number_in, words

MISSING_WORDS = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "null", "unknown", "missing", "-", "--", ".", "?", "-1", MISSING_NAME}
    # As pandas, databases and Excel write it.
    | {"<na>", "\\n", "#n/a", "#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!"}
)
# Missing in any column, even one of ids or notes.
MISSING_VALUES = MISSING_WORDS | {f".{letter}" for letter in "abcdefghijklmnopqrstuvwxyz_"}
SIGNS = frozenset({"1", "-1"})
TRAITS = "sex|gender|race|ethnicity"
OLDEST, VERY_OLD, FAR, LONGEST_ANSWER = 125, 110, 4, 80
_CODE = re.compile(r"-[6-9]|-?(9+[6-9](\.9+)?|77+|88+|666+)")
_ABOUT = rf"(patient|pt|or|and|is|was|age|{TRAITS}|data|information|info|value|askedbut)*"
_TELL = "(obtain|answer|say|disclose|respond|provide|state|determine|collect|specify|identify)"
# Matches all of a value's letters, since `Asian, unspecified` and `Unknown primary` are groups.
_NO_ANSWER = re.compile(
    rf"({_ABOUT}(unk|unkn|ukn|unknown|missing|null|tbd|blank|withheld|i?(donot|dont|doesnot)know|declined"
    r"|un(specified|recorded|reported|stated|disclosed|available|determined|answered|documented|obtainable)"
    r"|(not|none)(yet)?(recorded|specified|stated|reported|available|known|given|provided|disclosed|asked"
    r"|applicable|documented|collected|answered|entered|obtained|determined|assessed|selected)"
    r"|no(answer|data|info|information|response|record|entry)|refused|refusal"
    rf"|i?(decline[ds]?|refuse[ds]?|unable|(prefer|cho+se)s?not|do(es)?notwish)to{_TELL}|i?d?rathernotsay"
    rf"|unbekannt|keineangabe|inconnue?|nonrenseignée?|desconocid[oa]|sconosciut[oa]|onbekend))+{_ABOUT}"
)


def missing_among(title: str, keys: Iterable[str], also_missing: Iterable[str] = ()) -> set[str]:
    """The canonical keys that are missing in the column that has these `keys`."""
    keys, stated = set(keys), set(map(canonical, also_missing))
    others = keys - MISSING_VALUES - stated
    # A value may repeat its column's title, or a word that all values have.
    shared = [of for of in words(min(others, default="")) if all(of in words(key) for key in others)]
    ignored = [*words(title), *shared * (len(others) > 1)]
    found = {key for key in others if says_no_answer(key, ignored)}
    if has_word(title, TRAITS):
        found |= {"u"} if "8" in keys else {"u", "9"}
    found |= _codes_among(title, others - found)
    return (found | MISSING_VALUES) - (SIGNS if others - found == {"1"} else set()) | stated


def says_no_answer(key: str, ignored: Collection[str] = ()) -> bool:
    # A code may lead, as in `99 - Refused`.
    key = re.sub(r"^-?[0789]\d*\b", "", key)
    if len(key) > LONGEST_ANSWER or key == NOT_STATED or re.search(r"\d", key):
        return False
    letters = "".join(word for word in words(key) if word not in ignored)
    return key in ("n/k", "n/d") or bool(_NO_ANSWER.fullmatch(letters))


def _codes_among(title: str, keys: set[str]) -> set[str]:
    numbers = {key: number for key in keys if (number := number_in(key)) is not None}
    shaped = set(filter(_CODE.fullmatch, numbers))
    usual = [0, *(numbers[key] for key in numbers.keys() - shaped)]
    low, high = FAR * min(usual), FAR * max(usual)
    codes = {key for key in shaped if not low <= numbers[key] <= high} if keys - shaped else set()
    if has_word(title, "age|alter|edad|âge") and not has_word(title, "(month|mo|week|wk|day|hour)s?"):
        ages = {key: numbers[key] for key in numbers.keys() - codes}
        impossible = {key for key, age in ages.items() if not 0 <= age <= OLDEST}
        # Where many lie out of bounds, or some near them, the ages are in months, or are centred.
        are_years = not any(VERY_OLD < age <= OLDEST or -1 < age < 0 for age in ages.values())
        codes |= impossible if are_years and len(impossible) <= len(ages) / 4 else set()
    return codes
