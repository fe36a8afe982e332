"""What each column of a table is for, as its name and cells suggest."""

import difflib
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from fairray.config.data import Column, can_name_an_attribute
from fairray.config.tables import MadeColumn
from fairray.data.images.decoding import IMAGE_SUFFIXES
from fairray.data.images.embedded import image_columns
from fairray.data.images.files import normalized
from fairray.data.images.patterns import matches
from fairray.data.images.store import ImageStore
from fairray.data.rows import NO_PHOTOGRAPHS, filled_by_subject, further_images, names_images
from fairray.data.sources import Manifest
from fairray.data.subjects import likely_subject, names_a_person
from fairray.data.tables.columns import read_groups, template_columns
from fairray.data.tables.labels import LONGEST_ITEM, LabelRules, items_of
from fairray.data.tables.missing import MISSING_VALUES, missing_among
from fairray.data.tables.spelling import (
    MOST_NUMERIC_CODES,
    SPLIT_SPELLINGS,
    canonical,
    has_word,
    number_in,
    words,
)
from fairray.errors import UserError

MOST_CLASSES, SAMPLED_NAMES, SEARCHED_NAMES = 30, 20, 1_000_000
MOST_ROWS_OF_AN_IMAGE = 20
QUARTILES = (0.25, 0.5, 0.75)
# Words in a column's name. A label is only ever guessed by its name: many columns hold yes and no.
TEXT_WORDS = "text|notes?|caption|title|report|impression|findings|description"
LABEL_WORDS = (
    "label|class|cls|outcome|diagnosis|diagnostic|dx|disease|abnormal|glaucoma|finding|target|malignant"
)
LIST_WORDS = f"{LABEL_WORDS}|labels|classes|diagnoses|diseases|findings|conditions|tags"
ABOUT_A_LABEL = "type|method|source|date|confidence|confirm"
IMAGE_WORDS = "image|img|file(name)?|dicom|scan|photo|isic|path|u?id|name"
ATTRIBUTE_WORDS = (
    "age|sex|gender|male|race|ethnicity|language|marital|maritalstatus|site|clinic|hospital|insurance|skin"
    "|fitzpatrick|fst"
)
READER_WORDS = "reader|rad|radiologist|rater|grader|annotator|labell?er"
# Values that tell an attribute, whatever its title.
PEOPLE = re.compile(r"m|f|(fe)?male|(wo)?m[ae]n|asian|black|white|hispanic|latino|caucasian|fst ?[1-6iv]+")


# As `data.images`.
Places = Path | tuple[Path, ...] | None


@dataclass(frozen=True)
class Guess:
    """None where no column fits. `values` has the groups of each column that has few.

    `unsaid` are the kinds of mark in the labels that the user must give a meaning.
    """

    places: Places
    images: list[str]
    repeats_images: bool
    reader: str | None
    text: str | None
    label: str | None
    findings: list[str]
    findings_in: str | None
    unsaid: list[str]
    subject: str | MadeColumn | None
    split: str | None
    attributes: dict[str, Column]
    per_subject: list[str]
    values: dict[str, list[str]]


def guess_columns(manifest: Manifest) -> Guess:
    cells = manifest.table.cells
    spelt = {column: set(map(canonical, cells[column].unique())) for column in cells}
    keys = {column: own - missing_among(column, own) for column, own in spelt.items()}
    values = {
        column: read_groups(manifest.table, Column(column=column)).names
        for column in cells
        if 0 < len(keys[column]) <= MOST_CLASSES and cells[column].str.len().max() <= 80
    }

    def named(hints: str) -> list[str]:
        return [column for column in cells if has_word(column, hints) and len(spelt[column]) > 1]

    places, images = _find_images(manifest, named(IMAGE_WORDS))
    image = template_columns(images[0])[0] if images else None
    attributes = [of for of in cells if len(spelt[of]) > 1 and of != image and _is_attribute(of, keys[of])]
    sources = {column: _attribute(cells[column], values.get(column, [])) for column in attributes}
    groups = {of: read_groups(manifest.table, Column(column=of)) for of in attributes if of in values}
    free = [column for column in cells if not sources.get(column) and not names_images(cells[column])]
    spellings = {spelling for each in SPLIT_SPELLINGS.values() for spelling in each}
    splits = [column for column in values if keys[column] <= spellings]
    # Shards that are named for only two splits are divided anew.
    splits = [column for column in splits if len(keys[column]) > 2 or not manifest.holds_images]

    lists = {of: items for of in named(LIST_WORDS) if of in free and (items := _listed(cells[of]))}
    flags = [of for of in free if keys[of] - {"0", "-1"} == {"1"} and len(spelt[of]) > 1]
    marked = [column for column in flags if LabelRules().unsaid(spelt[column])]
    labels = [of for of in named(LABEL_WORDS) if of in free and not has_word(of, ABOUT_A_LABEL)]
    labels = [of for of in labels if len(values.get(of, ())) > 1 and not values[of][0].startswith("[")]
    label = min(labels, key=lambda column: (len(values[column]), spelt[column] != keys[column]), default=None)
    names = cells[image] if image else pd.Series("", cells.index)
    repeats = bool(names[names != ""].duplicated().any())
    # A row for each thing that an image shows.
    if repeats and label and len(values[label]) > 2 and cells[label].groupby(names).nunique().max() > 1:
        lists[label] = values[label]
    if findings_in := next(iter(lists), None):
        label, findings, to_ask = None, lists[findings_in], [findings_in]
    elif len(marked) > 1 or (not label and (len(flags) > 1 or set(flags) & set(named(LABEL_WORDS)))):
        label, findings, to_ask = None, flags, flags
    else:
        findings, to_ask = [], [column for column in marked if column == label]
    if findings_in and not all(items_of(list(spelt[findings_in]))):
        spelt[findings_in].add("")
    unsaid = {kind for column in to_ask for kind in LabelRules().unsaid(spelt[column])}
    # Rows with one image are one subject as it is.
    once = np.flatnonzero(~names.duplicated() | (names == ""))
    subject = likely_subject(cells.iloc[once], {of: each.take(once) for of, each in groups.items()}, image)
    subject = subject or next(filter(names_a_person, cells), None)
    chosen = {_attribute_name(column): source for column, source in sources.items() if source}
    return Guess(
        places,
        images,
        repeats_images=repeats,
        reader=next(iter(named(READER_WORDS)), None),
        text=next((of for of in named(TEXT_WORDS) if of in free and of not in (*lists, *flags)), None),
        label=label,
        findings=findings,
        findings_in=findings_in,
        unsaid=sorted(unsaid),
        subject=subject,
        split=None if manifest.own_split else next(iter(splits), None),
        attributes=chosen,
        per_subject=[
            name
            for name, source in chosen.items()
            if subject in free
            and (filled_by_subject(own := cells[source.column], cells[subject]) != own).any()
        ],
        values=values,
    )


def _is_attribute(title: str, keys: set[str]) -> bool:
    if len(keys) <= MOST_CLASSES and sum(bool(PEOPLE.fullmatch(key)) for key in keys) > max(1, len(keys) / 2):
        return not has_word(title, LABEL_WORDS)
    # Long words are known even if they are misspelt.
    long = [word for word in ATTRIBUTE_WORDS.split("|") if len(word) > 8]
    is_named = any(difflib.get_close_matches(word, long, cutoff=0.9) for word in words(title))
    is_other = names_a_person(title) or has_word(title, "history")
    return (is_named or has_word(title, ATTRIBUTE_WORDS)) and not is_other


def _attribute_name(column: str) -> str:
    return name if can_name_an_attribute(name := column.replace("&", "and")) else f"by {name}"


def _listed(cells: pd.Series) -> list[str]:
    """The commonest findings of a column whose cells list several. A comma alone may be part of a name."""
    counts = cells.value_counts()
    if not any(mark in cell for cell in counts.index for mark in "|;["):
        return []
    lists, rows, names = items_of(counts.index.tolist()), Counter[str](), dict[str, str]()
    for each, count in zip(lists, counts, strict=True):
        for item in each:
            if (key := canonical(item)) not in MISSING_VALUES:
                rows[names.setdefault(key, item)] += count
    commonest = [name for name, _ in rows.most_common(MOST_CLASSES)]
    are_names = all(len(name) <= LONGEST_ITEM and words(name) and rows[name] > 1 for name in commonest)
    return sorted(commonest) if are_names and max(map(len, lists)) > 1 else []


def _attribute(cells: pd.Series, groups: list[str]) -> Column | None:
    """Numbers are cut at their quartiles."""
    missing = missing_among(str(cells.name), map(canonical, cells.unique()))
    keys = {cell: key for cell in cells.unique() if (key := canonical(cell)) not in missing}
    numbers = cells.map({cell: number_in(key) for cell, key in keys.items()}).dropna().to_numpy(dtype=float)
    if len(np.unique(numbers)) <= MOST_NUMERIC_CODES:
        return Column(column=cells.name) if len(groups) > 1 else None
    return Column(
        column=cells.name, bins=np.unique(np.quantile(numbers, QUARTILES, method="higher")).tolist()
    )


def _find_images(manifest: Manifest, likely: list[str]) -> tuple[Places, list[str]]:
    """A store beside the table, and the columns or templates that name files in it."""
    cells, distinct = manifest.table.cells, manifest.table.cells.nunique()
    if manifest.holds_images and (inside := image_columns(matches(manifest.images)[0])):
        return manifest.images, [of for of in inside if not has_word(of, NO_PHOTOGRAPHS)] or inside
    if manifest.holds_images and "image" in cells:
        return manifest.images, ["image"]
    columns = sorted(cells, key=lambda of: (has_word(of, NO_PHOTOGRAPHS), -distinct[of]))
    files = [column for column in columns if names_images(cells[column])]
    # Any column may name the files, but plain numbers do so by chance, unless the title says that they do.
    ids = [of for of in columns if of in likely or not cells[of].str.fullmatch(r"[\d.]{0,4}").all()]
    ids = [of for of in ids if distinct[of] > max(1, len(cells) / MOST_ROWS_OF_AN_IMAGE)]
    places, image = _find_store(manifest, files, ids)
    image = image or next((of for of in files if not has_word(of, "url|link")), None)
    if not image:
        return places, []
    first = template_columns(image)[0]
    titles = [first, *further_images(cells[files * (first in files)], cells[first])]
    return places, [image.replace(f"{{{first}}}", f"{{{of}}}") if "{" in image else of for of in titles]


def _find_store(manifest: Manifest, files: list[str], ids: list[str]) -> tuple[Places, str | None]:
    cells = manifest.table.cells
    # At random: every nth row would miss one of two places that take turns, as left and right eyes may.
    filled = {column: cells[column][cells[column] != ""] for column in (*files, *ids)}
    samples = {
        column: list(map(normalized, names.sample(min(SAMPLED_NAMES, len(names)), random_state=0)))
        for column, names in filled.items()
    }
    for store in _stores(manifest):
        try:
            for column in files:
                if _most([name in store for name in samples[column]]):
                    return store.location, column
            if store.location != manifest.images.parent and (found := _search(store, samples)):
                return found
        except UserError:  # An archive that is none of the job's.
            continue
    return None, None


def _stores(manifest: Manifest) -> Iterator[ImageStore]:
    yield ImageStore(manifest.images)
    if not manifest.holds_images:
        # CheXpert's paths start with the name of the table's own folder.
        yield ImageStore(manifest.images.parent)
        archives = sorted(path for kind in ("tar", "zip") for path in manifest.images.glob(f"*.{kind}"))
        yield from map(ImageStore, archives)
        if len(archives) > 1:
            yield ImageStore(archives)


def _search(store: ImageStore, samples: dict[str, list[str]]) -> tuple[Places, str] | None:
    """For names that lack their folder, or their suffix."""
    wanted = {posixpath.basename(name) for names in samples.values() for name in names}
    paths = defaultdict(list)
    for path in islice(store.names(), SEARCHED_NAMES):
        stem, suffix = posixpath.splitext(file := posixpath.basename(path))
        for key in wanted & {file, stem} if suffix[1:].lower() in IMAGE_SUFFIXES else ():
            paths[key].append((path, "" if key == file else suffix))
    for column, names in samples.items():
        found = [
            [
                (path.removesuffix(name + suffix), suffix)
                for path, suffix in paths[posixpath.basename(name)]
                if f"/{path}".endswith(f"/{name}{suffix}")
            ]
            for name in names
        ]
        if not _most(list(map(bool, found))):
            continue
        (prefix, suffix), _ = Counter(place for each in found for place in each).most_common(1)[0]
        places = store.location
        if isinstance(places, tuple) or not _most([(prefix, suffix) in each for each in found]):
            prefix, places = (
                "",
                _several(places, {place.partition("/")[0] for each in found for place, _ in each}),
            )
        return places, f"{prefix}{{{column}}}{suffix}" if prefix or suffix else column
    return None


def _several(location: Path | tuple[Path, ...], tops: set[str]) -> Path | tuple[Path, ...]:
    """For images in several folders: a pattern, which also covers folders that the sample missed."""
    if isinstance(location, tuple) or not location.is_dir():
        return location
    stems = {top.rstrip("0123456789") for top in tops}
    return location / f"{min(stems) if len(stems) == 1 else ''}*"


def _most(found: list[bool]) -> bool:
    return sum(found) > 0.9 * len(found)
