"""Signs that rows share a patient, where a job names no subject."""

import re
from collections.abc import Iterable, Iterator

import pandas as pd

from fairray.data.tables.filters import part_of
from fairray.data.tables.spelling import fold

_ID = r"(id|uid|uuid|no|nr|num|number|key|code|name|hash|pseudonym)"
# People first. A lesion or a study holds only some of a patient's rows, but is better than nothing.
_TITLES = (
    rf"(anon|deid)?(patient|subject|participant|person|pat|pt|subj){_ID}?|mrn|pid|empi"
    r"|(hospital|nhs|medicalrecord|chart)(no|nr|number)",
    rf"id|(lesion|case|study|accession|encounter|exam){_ID}",
)
_NAMED_IN_A_PATH = (
    r"(?:^|[/_-])((?i:patient|subject|participant|person|case|subj|sub|pat|pt|pid|p|id)[-_ ]?[0-9]{%d,})"
)
# Each part of a name but the last, which counts a patient's images; then all of them together.
_IN_A_FILE_NAME = (
    *(f"(?:^|/){'[^/_-]+[_-]' * place}([^/_-]+)[_-][^/]*$" for place in range(4)),
    "([^/]+)[_-][^/_-]*$",
)
# With more rows than this to a value, it is a class, a site or a batch.
MOST_ROWS_A_SUBJECT = 50
FEWEST_SUBJECTS = 5
SAMPLED_ROWS = 50_000


def names_a_subject(title: str) -> bool:
    return _rank(title) < len(_TITLES)


def names_a_person(title: str) -> bool:
    return _rank(title) == 0


def subject_columns(cells: pd.DataFrame) -> list[str]:
    """The likeliest first. One that names no person must at least repeat."""
    titles = sorted(filter(names_a_subject, cells), key=_rank)
    return [title for title in titles if names_a_person(title) or are_shared(cells[title])]


def are_shared(ids: pd.Series) -> bool:
    known = ids[ids != ""]
    return 1 < known.nunique() < len(known)


def subject_pattern(paths: pd.Series) -> str | None:
    """What finds the patient in each path, if some part of them seems to be one that rows share."""
    paths = paths.drop_duplicates()
    # Neighbours, so that a patient's rows are sampled together.
    paths = paths.sort_values()[:SAMPLED_ROWS] if len(paths) > SAMPLED_ROWS else paths

    def first_of(patterns: Iterable[str], fewest: float) -> tuple[int, str]:
        for pattern in patterns:
            ids = part_of(paths, pattern)
            if ids.str.contains("[0-9]").all() and fewest <= ids.nunique() < len(ids):
                return ids.nunique(), pattern
        return 0, ""

    example, fewest = paths.iloc[0].replace("\\", "/"), max(FEWEST_SUBJECTS, len(paths) / MOST_ROWS_A_SUBJECT)
    if named := first_of(_named_patterns(example), 2)[1]:
        return named
    folders = ("([^/]+)" + "/[^/]+" * depth + "$" for depth in range(example.count("/"), 0, -1))
    # Patients outnumber the batches and months that folders are also named for.
    return max(first_of(folders, fewest), first_of(_IN_A_FILE_NAME, fewest))[1] or None


def is_named(pattern: str) -> bool:
    """Whether the paths themselves say that this part is the patient."""
    return pattern[0].isalpha()


def _named_patterns(path: str) -> Iterator[str]:
    # MIMIC-CXR keeps p10000032 inside p10.
    for digits, number in ((4, "[0-9]{4,}"), (1, "[0-9]+")):
        if word := re.search(_NAMED_IN_A_PATH % digits, path):
            yield word[1].rstrip("0123456789") + number


def _rank(title: str) -> int:
    squeezed = re.sub(r"[ _.#-]", "", fold(title))
    return next((rank for rank, form in enumerate(_TITLES) if re.fullmatch(form, squeezed)), len(_TITLES))
