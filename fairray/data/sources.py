"""From the files that a job names to one table: the manifest, what is joined to it, and which rows pass."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from fairray.config import BUILT_IN_DATA
from fairray.config.data import Data
from fairray.config.public_data import require_found
from fairray.data.demo import demo_manifest
from fairray.data.groups import MISSING_NAME
from fairray.data.images.embedded import image_columns, is_parquet
from fairray.data.images.patterns import is_pattern, matches
from fairray.data.problems import Problems
from fairray.data.rows import filled_by_subject
from fairray.data.tables.fairvlmed import SUMMARY, npz_place, read_fairvlmed
from fairray.data.tables.filters import part_of, passing
from fairray.data.tables.header import Wanted
from fairray.data.tables.joins import JoinedTable, join
from fairray.data.tables.odir import ODIR_TABLE, with_odir_columns
from fairray.data.tables.shards import read_shards
from fairray.data.tables.table import InputTable, read_table
from fairray.errors import UserError
from fairray.storage.fetching import local_path
from fairray.storage.locations import is_uri

SHARDS = ("*.tar", "*.parquet", "data/*.parquet")
TRAIN_BATCHES = "* batch ? (train ?)*"


@dataclass(frozen=True)
class Manifest:
    """`images` is where they lie unless the job says otherwise.

    With `own_split`, the layout itself divides the rows, as its column `split` tells.
    `dropped` has a mask of rows for each reason to go before their images are looked at; no row is in two.
    """

    table: InputTable
    images: Path
    own_split: bool = False
    holds_images: bool = True
    dropped: dict[str, np.ndarray] = field(default_factory=dict)
    joins: tuple[dict[str, Any], ...] = ()


def read_manifest(data: Data, wanted: Wanted, problems: Problems) -> Manifest:
    require_found(data.locations)
    location = demo_manifest(data.manifest) if data.manifest in BUILT_IN_DATA else located(data.manifest)
    sources = [*(part.of for part in data.columns.values()), *data.where]
    sources += [key for each in data.join for key in each.keys]
    required = [name for name in [*wanted.required, *sources] if name not in data.columns]
    names = [*required, *wanted.optional]
    others = [
        read_table(located(each.table), [*each.keys.values()], names, sheet=each.sheet, problems=problems)
        for each in data.join
    ]
    # Any of several tables may be the one that has a column, and ODIR's are made below.
    own = Wanted((), names) if others or location.name == ODIR_TABLE else replace(wanted, required=required)
    manifest = open_manifest(location, own, data.sheet, problems)
    keys = {key for each in data.join for key in each.keys}
    joined = {name for other in others for name in other.cells} - keys
    table = with_odir_columns(
        manifest.table, [name for name in names if name not in {*manifest.table.cells, *joined}]
    )
    if absent := [name for name in required if not any(name in of.cells for of in [table, *others])]:
        Wanted(absent).locate(
            location, [title for of in [table, *others] for title in (*of.cells, *of.unused)]
        )
    return _assembled(replace(manifest, table=table), others, data)


def _assembled(manifest: Manifest, others: list[InputTable], data: Data) -> Manifest:
    """Columns are made and filters applied as early as they can be, since a join may need or mind them."""
    table, unmade, filters = JoinedTable(**vars(manifest.table)), dict(data.columns), dict(data.where)
    active, dropped, summaries = np.ones(len(table.cells), dtype=bool), dict[str, np.ndarray](), []

    unfilled = {data.attributes[name].column for name in data.per_subject}

    def drop(rows: np.ndarray, reason: str) -> None:
        dropped[reason] = dropped.get(reason, False) | (active & rows)
        active[rows] = False

    def filter_and_make_columns() -> None:
        for column in unfilled & set(table.cells) if data.subject in table.cells else ():
            subjects = table.cells[data.subject]
            table.cells[column] = filled_by_subject(table.cells[column], subjects, data.missing_values)
            unfilled.remove(column)
        for column in [column for column in filters if column in table.cells and column not in unfilled]:
            drop(~passing(table, column, filters.pop(column), data.missing_values), f"filter on {column}")
        if name := next((name for name, rule in unmade.items() if rule.of in table.cells), None):
            rule = unmade.pop(name)
            source = table.cells[rule.of]
            table.cells[name] = made = part_of(source, rule.pattern).mask(source == MISSING_NAME, source)
            unfit = active & ((made == "") & (source != "")).to_numpy(dtype=bool)
            table.refuse(rule.of, unfit, f"the pattern of data.columns.{name} finds nothing here; correct it")
            filter_and_make_columns()

    filter_and_make_columns()
    for settings, other in zip(data.join, others, strict=True):
        if late := [key for key in settings.keys if key not in table.cells]:
            raise UserError(f"{other.path} is joined on {late[0]}, which no earlier table has; join it later")
        table, unmatched, summary = join(table, other, settings, active)
        summaries.append(summary)
        if settings.unmatched == "skip":
            drop(unmatched, f"key that {other.path.name} lacks")
        filter_and_make_columns()
    if unmade:
        raise UserError(f"data.columns: {next(iter(unmade))} is made from itself; give it another name")
    if not active.any():
        raise UserError(f"{table.path}: no row is left; see data.where and data.join")
    return replace(manifest, table=table, dropped=dropped, joins=tuple(summaries))


def located(location: str, wanted: Callable[[str], bool] = lambda name: True) -> Path:
    """`location` on this machine. Of a pattern such as `shard-{000..015}.tar`, what may fit it is fetched."""
    folder, _, name = location.rpartition("/")
    if not (folder and is_pattern(Path(location))):
        return local_path(location, wanted)
    if not is_uri(location):
        return Path(location)
    loosely = re.sub(r"\{[^{}]*\}", "*", name)
    return local_path(folder, lambda file: fnmatchcase(file, loosely)) / name


def open_manifest(location: Path, wanted: Wanted, sheet: str | None, problems: Problems) -> Manifest:
    root = location.parent if location.name == SUMMARY else location
    # A job that names the images itself reads the summary as any table.
    if root.name == "ReadMe" and "image" in (wanted.names or ["image"]):
        root = root.parent
    if place := npz_place(root):
        return Manifest(read_fairvlmed(root, place, wanted, problems), place, own_split=True)
    if location.is_dir():
        if not (kind := next((kind for kind in SHARDS if any(location.glob(kind))), None)):
            raise UserError(
                f"{location} is a folder with neither shards (*.tar, *.parquet) nor Harvard-FairVLMed's "
                "Training, Validation and Test; name the table"
            )
        location /= kind
    if are_shards := location.suffix == ".tar" or is_pattern(location):
        table, own_split = read_shards(location, wanted, problems)
    else:
        table = read_table(location, wanted.required, wanted.optional, sheet=sheet, problems=problems)
        own_split = False
    inside = image_columns(first := matches(location)[0])
    if (are_shards and not is_parquet(first)) or (wanted.count_in(inside) if wanted.names else inside):
        return Manifest(table, location, own_split)
    return Manifest(table, _images_beside(first), own_split, holds_images=False)


def _images_beside(table: Path) -> Path:
    """Stanford AIMI ships CheXpert's tables in a first batch, and the training images in the others."""
    batches = [folder for folder in table.parents if folder.name.endswith("batch 1 (validate & csv)")]
    if batches and any(batches[-1].parent.glob(TRAIN_BATCHES)) and not (table.parent / "train").exists():
        return batches[-1].parent / TRAIN_BATCHES
    return table.parent
