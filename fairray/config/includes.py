"""A job file and the files that it includes, as one tree."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from fairray.config.plain_yaml import read_yaml
from fairray.config.public_data import PREFIX
from fairray.config.schema import FORMAT_VERSION
from fairray.errors import UserError

INCLUDE = "include"
MAX_FILES = 50
BUILT_IN = {PREFIX + path.stem: path for path in sorted(Path(__file__).with_name("builtin").glob("*.yaml"))}
# Elsewhere null removes an included key.
MEANINGFUL_NULLS = (("data", "subject"), ("data", "text"))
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
    tree: dict[str, Any] = {}
    origins: Origins = {}
    for file, own in files.items():
        for section, value in own.items():
            if isinstance(value, dict) and isinstance(tree.get(section), dict):
                if section == "model":
                    tree[section] = without_stale_weights(tree[section], value)
                for key in value:
                    put(tree[section], (section, key), value[key])
            else:
                put(tree, (section,), value)
                origins = {key: origin for key, origin in origins.items() if key[0] != section}
            keys = [(section, key) for key in value] if isinstance(value, dict) else [(section,)]
            origins |= dict.fromkeys(keys, file)
    return tree, origins


def put(mapping: dict[str, Any], path: tuple[str, ...], value: Any) -> None:
    """Give the last key of `path` a later value, as a whole: merged prompts would keep old classes."""
    earlier, in_filters = mapping.get(key := path[-1]), path[:2] == ("data", "where")
    if value is None and path not in MEANINGFUL_NULLS and (len(path) < 3 or in_filters):
        mapping.pop(key, None)
    elif not (in_filters and earlier and value):
        mapping[key] = value
    # Filters add up, or the rows that an included job leaves out would come back.
    elif len(path) < 4:
        mapping[key], value = (of if isinstance(of, dict) else {"keep": of} for of in (earlier, value))
        for name in value:
            put(mapping[key], (*path, name), value[name])
    else:
        lists = (of if isinstance(of, list) else [of] for of in (earlier, value))
        mapping[key] = list(chain(*lists)) if key == "exclude" else value


def without_stale_weights(model: dict[str, Any], later: dict[str, Any], *, keep_tag: bool = False) -> dict:
    """The `model` section without the keys that belong to another model than `later` names.

    With `keep_tag`, a tag such as `openai` stays for a new open_clip name, which needs one.
    """
    name = later.get("name")
    stale = {"name", "pretrained"} if later.get("image_tower") or later.get("text_tower") else set()
    if name and name != model.get("name"):
        are_words = not any(re.search(r"[/:]", str(each)) for each in (name, model.get("pretrained")))
        stays = keep_tag and are_words and not Path(str(name)).is_dir()
        stale = {"image_tower", "text_tower", *([] if stays else ["pretrained"])}
    return {key: value for key, value in model.items() if key not in stale}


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
    version = str(tree.get("format_version"))
    if version.isdigit() and int(version) > FORMAT_VERSION:
        raise UserError(f"{path}: format version {version} comes from a newer fairray; upgrade to read it")
    if above:
        # Two jobs of one name would write to one folder.
        tree.pop("name", None)
    names, trail = tree.pop(INCLUDE, None) or [], (*above, path)
    for name in names if isinstance(names, list) else [names]:
        included = _included(name, path)
        if any(included.samefile(each) for each in trail):
            circle = " includes ".join(map(str, (*trail, included)))
            raise UserError(f"{path}: the includes form a circle: {circle}; remove one")
        if len(trail) >= MAX_FILES:
            raise UserError(f"{trail[0]}: a job may be made of {MAX_FILES} files; include fewer")
        yield from _with_includes(included, trail)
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
