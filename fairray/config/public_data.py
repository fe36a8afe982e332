"""Finds the files of the public data sets that public_data.yaml describes, in the folder FAIRRAY_DATA.

A job names a file as `builtin:ham10000/table` until it is found. So the job loads without the data, --set can
put another path in its place, and a cluster can look in its own folder.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from fairray.config.plain_yaml import read_yaml
from fairray.errors import UserError

VARIABLE = "FAIRRAY_DATA"
PREFIX = "builtin:"
DATA_SETS = read_yaml(Path(__file__).with_name("public_data.yaml"))
# By the name that a job gives a part: its data set, and where it may lie.
PARTS = {
    f"{PREFIX}{name}/{part}": (name, places)
    for name, data_set in DATA_SETS.items()
    for part, places in data_set["parts"].items()
}
# Unpacking a download often adds a folder, and PhysioNet adds a version's.
DEPTHS = ("*/", "*/*/", "physionet.org/files/*/*/")


def in_data_folder(location: str, otherwise: Path | None = None) -> str:
    """The path of a part, if the user's folder, or `otherwise`, has it once. Anything else stays."""
    root = os.environ.get(VARIABLE) or otherwise
    return (
        found[0] if root and location in PARTS and len(found := _paths_of(location, root)) == 1 else location
    )


def require_found(locations: Iterable[str]) -> None:
    if not (lacking := [location for location in locations if location in PARTS]):
        return
    name, root = PARTS[lacking[0]][0], os.environ.get(VARIABLE)
    data_set, folder = DATA_SETS[name], Path(root or f"${VARIABLE}", name).expanduser()
    if not root:
        problem = f"{VARIABLE} is not set; set it to a folder that holds a folder {name}"
    elif not folder.is_dir():
        problem = f"{VARIABLE} is {root}, which has no folder {name}"
    elif found := _paths_of(lacking[0], root):
        problem = f"it could be {' or '.join(found)}; keep one there, or name it in the job's data"
    else:
        problem = f"{folder} lacks {_described(PARTS[lacking[0]][1])}"
    raise UserError(
        f"{data_set['title']} is not found: {problem}.\nObtain it from {data_set['source']}.\n"
        f"Licence: {data_set['licence']}. The publisher's terms decide.\n{folder} should hold:\n  "
        + "\n  ".join(map(_described, data_set["parts"].values()))
    )


def _paths_of(location: str, root: str | Path) -> list[str]:
    name, places = PARTS[location]
    top = Path(root, name).expanduser()
    for depth in ("", *DEPTHS):
        folders = sorted(top.glob(depth)) if depth else [top]
        for place, files in places.items():
            holding = [each for each in folders if all(any(each.glob(file)) for file in files or [place])]
            if holding:
                return [str((folder / place).resolve()) for folder in holding]
    return []


def _described(places: dict[str, list[str] | None]) -> str:
    return ", or ".join(" and ".join(files or [place]) for place, files in places.items())
