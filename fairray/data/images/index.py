"""Which files answer to a name, among archives and several folders."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from fairray.data.images.embedded import is_parquet
from fairray.data.images.files import (
    MACOS_FOLDER,
    File,
    LooseFile,
    Place,
    files_in,
    is_archive,
    is_hidden,
    is_zip,
    normalized,
)
from fairray.data.images.patterns import is_pattern, labelled, matches
from fairray.errors import UserError, quoted

# CheXpert's folder `train` is shipped in parts, such as `CheXpert-v1.0 batch 2 (train 1)`.
_PART_OF_A_FOLDER = re.compile(r"(?P<whole>.+) batch \d+ \((?P<folder>\w+) \d+\)")


class Index:
    """A name is a path within any place, or such a path after the place's label, or else a bare file name."""

    def __init__(self, locations: Sequence[Place]) -> None:
        places = {Path(str(place)): place for location in locations for place in _places(location)}
        several = len(locations) > 1 or is_pattern(Path(str(locations[0])))
        by_file_name = several or is_zip(Path(str(locations[0])))
        self._labels = {places[path]: f"{label}/" * several for label, path in labelled([*places]).items()}
        self._folders = [place for place in places.values() if isinstance(place, Path) and place.is_dir()]
        self.paths, self._file_names = defaultdict[str, list[File]](list), defaultdict[str, list[File]](list)
        for place, label in self._labels.items():
            part = _PART_OF_A_FOLDER.match(place.name)
            for file in files_in(place):
                self.paths[file.name].append(file)
                if label:
                    self.paths[normalized(label + file.name)].append(file)
                if part:
                    within = file.name.removeprefix(f"{part[0]}/")
                    for top in ("", f"{part['whole']}/"):
                        self.paths[f"{top}{part['folder']}/{within}"].append(file)
                # A hidden folder holds such things as thumbnails, which must not stand in for an image.
                if by_file_name and "/" in file.name and not is_hidden(file.name):
                    self._file_names[file.name.rpartition("/")[2]].append(file)

    def find(self, name: str) -> list[File]:
        """`name` is normalized."""
        found = list(self.paths.get(name, ()))
        # What is hidden in a folder, or lies outside it, is not in the index.
        if name.startswith(("/", ".")) or "/." in name:
            loose = (LooseFile(folder, name) for folder in self._folders)
            found += {file.place / name: file for file in loose if file.exists()}.values()
        return found or self._file_names.get(name, [])

    def ambiguity(self, name: str, first: File, second: File) -> str:
        longer = quoted(self._labels[first.place] + first.name)
        fix = f"write more of its path, as in {longer}, or narrow data.images"
        fix = "pack the archive again with one" if str(first) == str(second) else fix
        return f"{quoted(name)} could be {quoted(first)} or {quoted(second)}, which differ; {fix}"


def _places(location: Place) -> Sequence[Place]:
    """A wildcard also catches what lies beside the images, such as the table and the downloads."""
    if not isinstance(location, Path):
        return [location]
    found = matches(location)
    if not (is_pattern(location) and {"*", "?"} & set(str(location))) or all(map(is_parquet, found)):
        return found
    places = [
        path for path in found if MACOS_FOLDER not in path.parts and (path.is_dir() or is_archive(path))
    ]
    if not places:
        raise UserError(
            f"{location} matches no folder, zip or uncompressed tar, only files such as "
            f"{quoted(found[0])}; unpack them, or name the folder that holds the images"
        )
    return places
