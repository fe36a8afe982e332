"""A job file and the files that it includes, as one tree."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fairray.config.plain_yaml import read_yaml
from fairray.config.public_data import PREFIX
from fairray.config.schema import FORMAT_VERSION
from fairray.errors import UserError

INCLUDE = "include"
MAX_FILES = 50
BUILT_IN = {PREFIX + path.stem: path for path in sorted(Path(__file__).with_name("builtin").glob("*.yaml"))}
# By a key's section and name, or its name alone at the top: the file that gave it.
Origins = dict[tuple[str, ...], Path]


def job_files(path: Path) -> dict[Path, dict[str, Any]]:
    """Each file's keys, after those of the files that it includes, so the job's own come last."""
    files: dict[Path, dict[str, Any]] = {}
    for count, (file, tree) in enumerate(_with_includes(path, ())):
        if count >= MAX_FILES:
            raise UserError(f"{path}: a job may be made of {MAX_FILES} files; include fewer")
        # A shared base would otherwise undo the changes of the first file that includes it.
        if not any(map(file.samefile, files)):
            files[file] = tree
    return files


def merged(files: dict[Path, dict[str, Any]]) -> tuple[dict[str, Any], Origins]:
    """Within a section, a later key replaces an earlier one whole: merged prompts would keep old classes."""
    tree: dict[str, Any] = {}
    origins: Origins = {}
    for file, own in files.items():
        for section, value in own.items():
            if isinstance(value, dict) and isinstance(tree.get(section), dict):
                tree[section] = tree[section] | value
            else:
                tree[section] = value
                origins = {key: origin for key, origin in origins.items() if key[0] != section}
            keys = [(section, key) for key in value] if isinstance(value, dict) else [(section,)]
            origins |= dict.fromkeys(keys, file)
    return tree, origins


def origin_of(location: Sequence[Any], origins: Origins) -> Path | None:
    """The user's file that gave all that is at `location`, if one did."""
    files = {
        file for key, file in origins.items() if all(a == b for a, b in zip(key, location, strict=False))
    }
    return files.pop() if len(files) == 1 and files.isdisjoint(BUILT_IN.values()) else None


def _with_includes(path: Path, above: tuple[Path, ...]) -> Iterator[tuple[Path, dict[str, Any]]]:
    tree = read_yaml(path)
    if not isinstance(tree, dict):
        needs = "of sections, as a job is" if above else "with at least a `data` section"
        raise UserError(f"{path}: {'an included' if above else 'a job'} file is a YAML mapping {needs}")
    version = str(tree.get("format_version", FORMAT_VERSION))
    if version.isdigit() and int(version) > FORMAT_VERSION:
        raise UserError(f"{path}: format version {version} comes from a newer fairray; upgrade to read it")
    tree = {key: value for key, value in tree.items() if value is not None}
    if above:
        # Two jobs of one name would write to one folder.
        tree.pop("name", None)
    names, chain = tree.pop(INCLUDE, []), (*above, path)
    for name in names if isinstance(names, list) else [names]:
        included = _included(name, path)
        if any(included.samefile(each) for each in chain):
            circle = " includes ".join(map(str, (*chain, included)))
            raise UserError(f"{path}: the includes form a circle: {circle}; remove one")
        if len(chain) >= MAX_FILES:
            raise UserError(f"{chain[0]}: a job may be made of {MAX_FILES} files; include fewer")
        yield from _with_includes(included, chain)
    yield path, tree


def _included(name: Any, by: Path) -> Path:
    if not (name and isinstance(name, str)) or "://" in name:
        raise UserError(
            f"{by}: include takes a file's path or a data set, or a list of them, as in "
            f"include: [{PREFIX}ham10000, model.yaml], with no space after {PREFIX}"
        )
    if name.startswith(PREFIX):
        if name not in BUILT_IN:
            raise UserError(f"{by}: include names {name}; choose one of {', '.join(BUILT_IN)}")
        return BUILT_IN[name]
    # Unlike Path's, these two never raise.
    path = by.parent / os.path.expanduser(name)  # noqa: PTH111
    if not os.path.isfile(path):  # noqa: PTH113
        fix = f"did you mean {PREFIX}{name}?" if PREFIX + name in BUILT_IN else "a path starts from this file"
        raise UserError(f"{by}: include names {name}, but there is no file {path}; {fix}")
    return path
