"""Shards: WebDataset's tar archives, or a table in several Parquet files, as Hugging Face stores it.

`data.manifest` is one shard, a folder of them, or a pattern such as `shard-{000..015}.tar`. Shards named
`train-0`, `val-0` and `test-0` keep those splits.

In a tar, the files of a sample share a name up to its first dot. The columns are `image`, `text`, `cls`,
`key`, `shard` and the keys of each sample's JSON.

In Parquet, `data.image` may be a column of bytes, or of records with `bytes` and `path`. Its images are
called `image/1` and so on, and their paths are the column `image.path`. While they are read, they take up
their size again in the temporary folder.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fairray.data.images.decoding import IMAGE_SUFFIXES
from fairray.data.images.embedded import is_parquet
from fairray.data.images.files import TarMember, normalized, tar_members
from fairray.data.images.patterns import labelled, matches
from fairray.data.problems import Problems
from fairray.data.tables.grid import LONG_CELL, MAX_CELL_BYTES, Grid
from fairray.data.tables.header import Wanted
from fairray.data.tables.json_lines import ONE_OBJECT, from_records, parse_object
from fairray.data.tables.parquet import read_parquet
from fairray.data.tables.spelling import split_named_in
from fairray.data.tables.table import InputTable, chosen_columns
from fairray.errors import UserError, quoted

TEXT_SUFFIXES = {"txt": "text", "text": "text", "cls": "cls"}


def read_shards(location: Path, wanted: Wanted, problems: Problems) -> tuple[InputTable, bool]:
    """A row for each sample, and whether the shards' names tell the splits.

    A second image, such as `001.mask.png`, is in a column that is named for its suffix.
    """
    archives = labelled(matches(location))
    splits = {label: split_named_in(label) for label in archives}
    named = len(set(splits.values()) - {None}) > 1
    if named and (unnamed := [label for label, split in splits.items() if split is None]):
        problems.add(
            f"{location}: other shards are named for a split, but {quoted(unnamed[0])} is not; rename it"
        )

    if all(map(is_parquet, archives.values())):
        grid = _stacked(location, archives, splits if named else {}, wanted)
        # Many have no validation split, so theirs cannot be kept as it is.
        return chosen_columns(location, grid, wanted, problems), len(set(splits.values()) - {None}) == 3

    def records() -> Iterator[dict[str, Any]]:
        for label, path in archives.items():
            for key, files in _samples(path, problems).items():
                known = {"key": key, "shard": label} | ({"split": splits[label]} if named else {})
                yield known | _described(files, problems) | _images(files, f"{label}/" * (path != location))

    grid = from_records(location, enumerate(records(), start=1), wanted)
    return chosen_columns(location, grid, wanted, problems), named


def _stacked(location: Path, files: dict[str, Path], splits: dict[str, str | None], wanted: Wanted) -> Grid:
    parts = []
    for label, path in files.items():
        part = read_parquet(path, path, wanted, f"{label}/").columns
        if splits and "split" not in part.column_names:
            part = part.append_column("split", pa.repeat(splits[label], len(part)))
        parts.append(part)
    try:
        whole = pa.concat_tables(parts, promote_options="permissive")
    except pa.ArrowException as error:
        raise UserError(f"{location}: these files are not of one table ({error}); name fewer") from None
    return Grid(whole, np.arange(len(whole)) + 1)


def _samples(path: Path, problems: Problems) -> dict[str, dict[str, TarMember]]:
    """Each sample's files, by their suffixes."""
    samples: dict[str, dict[str, TarMember]] = {}
    for file in tar_members(path):
        stem, _, suffix = file.name.rpartition("/")[2].partition(".")
        # Hidden files, such as those that macOS adds, belong to no sample.
        if stem and suffix:
            files = samples.setdefault(file.name.removesuffix(f".{suffix}"), {})
            if files.setdefault(suffix.lower(), file) is not file:
                problems.add(f"{quoted(file)} is there twice; give each sample a name of its own")
    return samples


def _described(files: dict[str, TarMember], problems: Problems) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for suffix in (suffix for suffix in ("json", *TEXT_SUFFIXES) if suffix in files):
        try:
            if files[suffix].size > MAX_CELL_BYTES:
                raise ValueError(LONG_CELL)
            text = files[suffix].read().decode("utf-8-sig")
            if (found := parse_object(text) if suffix == "json" else {TEXT_SUFFIXES[suffix]: text}) is None:
                raise ValueError(ONE_OBJECT)
            record |= found
        except ValueError as error:
            problems.add(f"{quoted(files[suffix])}: {error}; correct it")
    return record


def _images(files: dict[str, TarMember], prefix: str) -> dict[str, str]:
    kinds = [suffix for suffix in files if suffix.rpartition(".")[2] in IMAGE_SUFFIXES]
    images = {kind: normalized(prefix + files[kind].name) for kind in kinds}
    # With several images and none that plainly is the one, the job must name it by its suffix.
    plain = [kind for kind in kinds if "." not in kind] or kinds
    return images | ({"image": images[plain[0]]} if len(plain) == 1 else {})
