"""What `data.manifest` may name: a table, WebDataset shards, or Harvard-FairVLMed's folder."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from fairray.data.archives import is_pattern
from fairray.data.formats.fairvlmed import SUMMARY, read_fairvlmed, split_folders
from fairray.data.formats.header import Wanted
from fairray.data.formats.shards import read_shards
from fairray.data.problems import Problems
from fairray.data.table import Table, read_table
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
