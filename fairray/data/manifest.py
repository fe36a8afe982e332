"""Reads the manifest that a job names into a dataset, or says all that is wrong with it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pandas as pd

from fairray.config import BUILT_IN_DATA, INTERSECTION, Job
from fairray.config.data import SPLITS, Column, Data
from fairray.data.checks import check_images, check_leaks, check_repeats
from fairray.data.dataset import Dataset
from fairray.data.demo import demo_manifest
from fairray.data.groups import Groups, intersect
from fairray.data.hold_outs import with_hold_outs
from fairray.data.images.store import ImageStore, is_pattern
from fairray.data.images.survey import Stage, Survey, no_progress, survey_images
from fairray.data.problems import Problems, all_problems
from fairray.data.splits import clusters_of, disagree, draw_splits, read_splits
from fairray.data.tables.columns import (
    fill_template,
    read_groups,
    read_subjects,
    read_texts,
    template_columns,
)
from fairray.data.tables.fairvlmed import SUMMARY, read_fairvlmed, split_folders
from fairray.data.tables.header import Wanted
from fairray.data.tables.shards import read_shards
from fairray.data.tables.table import Table, read_table
from fairray.errors import UserError
from fairray.storage.locations import is_uri, local_path

SPLIT_COLUMN = "split"


@dataclass(frozen=True)
class Manifest:
    """`images` is where they lie unless the job says otherwise.

    With `own_split`, the layout itself divides the rows, as the column `SPLIT_COLUMN` tells.
    """

    table: Table
    images: Path
    own_split: bool = False
    holds_images: bool = True


def load_dataset(job: Job, stage: Stage = no_progress) -> Dataset:
    return with_hold_outs(read_dataset(job, stage), job.data)


def read_dataset(job: Job, stage: Stage, before_images: Callable[[], None] | None = None) -> Dataset:
    """With its usual splits, whatever the job holds out.

    `before_images` is for checks that are slower than the table's, and quicker than the images'.
    """
    data = job.data
    location = demo_manifest(data.manifest) if data.manifest in BUILT_IN_DATA else located(data.manifest)
    with all_problems() as problems:
        manifest = open_manifest(location, _wanted(data), data.sheet, problems)
        if is_uri(data.manifest) and not (data.images or manifest.holds_images):
            raise UserError(
                f"{data.manifest} is fetched by itself, without the images beside it; set data.images to "
                "their folder or archive"
            )
        table = manifest.table
        labels, attributes = _groups(table, job)
        subjects = read_subjects(table, data.subject) if data.subject else None
        splits = _given_splits(manifest, data)
        texts = read_texts(table, data.text)

        if before_images and not problems.found:
            before_images()
        store = ImageStore(located(data.images) if data.images else manifest.images, data.decoding)
        # Kept as a column, so that errors can quote the filled value.
        table.cells[data.image] = fill_template(data.image, table.cells)
        images = _objects(table.cells[data.image].str.replace("\\", "/"))
        survey = survey_images(store, images, stage)
        skipped = check_images(table, data, store, survey)
        usable = ~np.any(list(skipped.values()), axis=0)

        blank = usable & (texts == "").to_numpy(dtype=bool)
        table.refuse(template_columns(data.text)[0], blank, "the text is blank; write one, or remove the row")
        if subjects is None:
            subjects = _first_names(images, survey)
        if splits:
            check_leaks(table, data, survey, subjects, np.where(usable, splits.codes, -1))

    # Drawn before rows with missing values go, so that the policy on those moves no other row.
    clusters = _clusters(subjects, survey, usable)
    splits = splits or _drawn_splits(clusters, survey, usable, data.split_seed)
    if data.missing == "skip":
        lacking = [groups.codes < 0 for groups in (labels, *attributes.values()) if groups]
        skipped["missing value"] = usable & np.any(lacking, axis=0)
    used = ~np.any(list(skipped.values()), axis=0)
    if not used.any():
        raise UserError(f"{location}: every row is skipped; see data.missing and data.blank_images")
    check_repeats(table, survey, labels, used)
    _check_subjects(table, data, subjects, attributes)
    positions = np.arange(len(images))
    whole = Dataset(
        store,
        positions,
        images,
        survey.digests,
        survey.pictures,
        _objects(texts),
        subjects,
        splits,
        labels,
        attributes,
        clusters,
        survey.sketches,
    )
    reading = {
        "manifest_rows": len(whole),
        "skipped": whole.take(positions[~used]).totals()
        | {"reasons": {reason: int(rows.sum()) for reason, rows in skipped.items() if rows.any()}},
        "missing": data.missing,
        "scalings": pd.Series(survey.scalings[used], dtype=object).value_counts().to_dict(),
    }
    return replace(
        whole.take(positions[used]), reading=reading, warnings=tuple(dict.fromkeys(table.warnings))
    )


def _wanted(data: Data) -> Wanted:
    sources = [source.column for source in (data.label, data.split, *data.attributes.values()) if source]
    named = [*template_columns(data.image), *template_columns(data.text), *sources, data.subject]
    named += [data.site] * (data.site not in data.attributes)
    return Wanted([column for column in named if column], [] if data.split else [SPLIT_COLUMN])


def _groups(table: Table, job: Job) -> tuple[Groups | None, dict[str, Groups]]:
    data = job.data

    def read(source: Column, names: list[str] | None = None) -> Groups:
        return read_groups(
            table, source, names, also_missing=data.missing_values, required=data.missing == "stop"
        )

    labels = read(data.label, data.classes) if data.label else None
    attributes = {name: read(source) for name, source in data.attributes.items()}
    if data.site and data.site not in attributes:
        attributes[data.site] = read(Column(column=data.site))
    if data.missing == "group":
        attributes = {name: groups.with_missing_as_group() for name, groups in attributes.items()}
    for name in job.reported_attributes:
        if name not in attributes:
            attributes[name] = intersect([attributes[part] for part in name.split(INTERSECTION)])
    return labels, attributes


def _given_splits(manifest: Manifest, data: Data) -> Groups | None:
    if data.split or manifest.own_split:
        return read_splits(manifest.table, data.split or Column(column=SPLIT_COLUMN))
    if SPLIT_COLUMN in manifest.table.cells:
        manifest.table.warnings.append(
            f"The column {SPLIT_COLUMN} is not used, and splits are drawn anew; to keep it, set data.split."
        )
    return None


def _clusters(subjects: np.ndarray, survey: Survey, usable: np.ndarray) -> np.ndarray:
    pairs = survey.lookalikes[usable[survey.lookalikes].all(axis=1)]
    clusters = np.full(len(usable), -1)
    if usable.any():
        clusters[usable] = clusters_of(
            subjects[usable], survey.pictures[usable], pairs=(usable.cumsum() - 1)[pairs]
        )
    return clusters


def _drawn_splits(clusters: np.ndarray, survey: Survey, usable: np.ndarray, seed: int) -> Groups:
    codes = np.full(len(usable), -1)
    if usable.any():
        codes[usable] = draw_splits(clusters[usable], survey.digests[usable], seed).codes
    return Groups(codes, SPLITS)


def _first_names(images: np.ndarray, survey: Survey) -> np.ndarray:
    """With no subject column, a file and its copies are one subject."""
    _, first, positions = np.unique(survey.digests, return_index=True, return_inverse=True)
    return np.where(survey.faults == "", images[first[positions]], images)


def _check_subjects(table: Table, data: Data, subjects: np.ndarray, attributes: dict[str, Groups]) -> None:
    """A column that was sorted by itself shows in subjects who change their group. Only ages do so anyway."""
    if data.subject:
        nodes = pd.factorize(subjects)[0]
        for name in (name for name, source in data.attributes.items() if not source.bins):
            table.warn(disagree(nodes, attributes[name].codes), f"Some subjects are in two groups of {name}")


def _objects(cells: pd.Series) -> np.ndarray:
    return cells.to_numpy(dtype=object)


def located(location: str) -> Path:
    """`location` on this machine. Of a pattern such as `shard-{000..015}.tar`, what may fit it is fetched."""
    folder, _, name = location.rpartition("/")
    if not (folder and is_pattern(Path(location))):
        return local_path(location)
    if not is_uri(location):
        return Path(location)
    loosely = re.sub(r"\{[^{}]*\}", "*", name)
    return local_path(folder, lambda file: fnmatchcase(file, loosely)) / name


def open_manifest(location: Path, wanted: Wanted, sheet: str | None, problems: Problems) -> Manifest:
    root = location.parent if location.name == SUMMARY else location
    if split_folders(root):
        return Manifest(Table(*read_fairvlmed(root, wanted, problems), problems), root, own_split=True)
    if location.is_dir():
        if not any(location.glob("*.tar")):
            raise UserError(
                f"{location} is a folder with neither shards (*.tar) nor Harvard-FairVLMed's Training, "
                "Validation and Test; name the table"
            )
        location /= "*.tar"
    if location.suffix == ".tar" or is_pattern(location):
        cells, own_split = read_shards(location, wanted, problems)
        return Manifest(Table(location, cells, problems), location, own_split)
    table = read_table(location, wanted.required, wanted.optional, sheet=sheet, problems=problems)
    return Manifest(table, location.parent, holds_images=False)
