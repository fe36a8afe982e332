"""Job files: reading, overriding, resolving paths, and writing back."""

import copy
import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args
from urllib.parse import unquote, urlparse

import yaml
from pydantic import BaseModel, ValidationError

from fairray.config.data import MAX_FOLDS, Choice, Data, TextFiles
from fairray.config.includes import INCLUDE, Origins, job_files, merged, origin_of, put, without_stale_weights
from fairray.config.plain_yaml import as_stored, parse_yaml
from fairray.config.public_data import PARTS, VARIABLE, in_data_folder
from fairray.config.schema import FREE_KEYS, Job
from fairray.errors import UserError

BUILT_IN_DATA = ("builtin:demo", "builtin:shortcut")
NO_PATHS = ("", *BUILT_IN_DATA, *PARTS)
WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".npz")
DATA_LOCATIONS = ("data.manifest", "data.images", "data.join.table", "data.reports")
SHAPE_A_RUN = (
    "data.",
    "model.",
    "fairness.",
    "train.",
    "cluster.",
    "evaluation.select",
    "evaluation.threshold",
    "requirements.",
)
# For a key that has several forms, pydantic would give an error for each.
CHOICES = {
    "model.train_image": "choose all, projection, none, or a number of last blocks",
    "model.train_text": "choose all, projection, none, or a number of last blocks",
    "train.micro_batch_size": "choose a number of rows from 1, or auto",
    "comparison.folds": f"choose a number from 2 to {MAX_FOLDS}, or site",
    "comparison.attribute": "give an attribute's name, or a list of them",
    "data.images": "give a folder, an archive or a pattern, or a list of them",
    "evaluation.threshold": "give a number from 0 to 1, or one for each of some findings; or in a number's "
    "place a rate to reach, as in sensitivity=0.9 or specificity=0.95",
}
TEXT_KINDS: dict[str, type[BaseModel]] = {"choice": Choice, "files": TextFiles}
Overrides = Mapping[str, Any] | Iterable[str]
JobSource = Job | str | Path


def load_job(path: str | Path, overrides: Overrides = ()) -> Job:
    """Read a job file. `overrides` are `key.path=value` strings, or a mapping from key path to value.

    Paths in a file are relative to it, and those in `overrides` to the working directory. The files of an
    included data set are sought in the folder that FAIRRAY_DATA names.
    """
    return as_job(portable_job(path, overrides))


def portable_job(path: str | Path, overrides: Overrides = ()) -> Job:
    """Whole, but with FAIRRAY_DATA left to the machine that runs it."""
    path = Path(path)
    files = job_files(path)
    for file, own in files.items():
        _anchor_paths(own, file.absolute().parent)
    tree, origins = merged(files)
    tree.setdefault("name", path.stem)
    # A checkout's own jobs read the data that its tests do.
    if (folder := path.resolve().parent).name == "jobs" and not os.environ.get(VARIABLE):
        for key in DATA_LOCATIONS:
            _edit(tree, key.split("."), partial(in_data_folder, otherwise=folder / "../../shared/data"))
    return _build(tree, overrides, str(path), origins)


def as_job(job: JobSource) -> Job:
    if not isinstance(job, Job):
        return load_job(job)
    if PARTS.keys().isdisjoint(job.data.locations):
        return job
    found = job.model_dump(include={"data": {"manifest", "images", "join", "reports"}})
    for key in DATA_LOCATIONS:
        _edit(found, key.split("."), in_data_folder)
    return _rebuilt(job, flatten(found))


def override_job(job: JobSource, overrides: Overrides) -> Job:
    """A validated copy of `job` with some keys changed, as by `--set`: dependent defaults follow."""
    return _rebuilt(as_job(job), overrides if isinstance(overrides, Mapping) else list(overrides))


def dump_stated_keys(job: Job) -> str:
    """The job as YAML without its defaults, which must still follow a study's arms and a model."""
    stated = job.model_dump(exclude_unset=True)
    with suppress(ValidationError):
        if Job.model_validate(stated) == job:
            return yaml.safe_dump(stated, sort_keys=False, allow_unicode=True)
    return dump_job(job)


def _rebuilt(job: Job, overrides: Overrides) -> Job:
    stated = job.model_dump(exclude_unset=True)
    # Where a program has edited the job in place, or an override leans on a default, every key stays.
    with suppress(UserError, ValidationError):
        if Job.model_validate(stated) == job:
            return _build(stated, overrides, job.name)
    return _build(job.model_dump(), overrides, job.name)


def settings_that_matter(job: Job) -> dict[str, Any]:
    """By key path, all that can change a result. Whether the data is the same is judged from the data."""
    keys = {key: value for key, value in flatten(job.model_dump()).items() if not key.startswith(FREE_KEYS)}
    # A search's choices are numbers where a program or a default gave them, and text once they are stored.
    keys |= {key: as_stored(value) for key, value in keys.items() if key.startswith("search.space.")}
    # Mappings compare equal in any order, but the order of the prompts numbers the classes.
    keys["data.prompts"] = job.data.classes
    # An unstated subject is none, and the data's fingerprint tells which rows were skipped or merged.
    keys["data.subject"], keys["data.copies"], keys["data.merge"] = job.data.subject, None, None
    return keys | ({"cluster.workers": job.cluster.workers} if job.fairness.scope == "shard" else {})


def job_differences(first: Job, second: Job) -> dict[str, tuple[Any, Any]]:
    """The settings that can change a result and differ between two jobs, other than the seed."""
    ours, theirs = settings_that_matter(first), settings_that_matter(second)
    return {
        key: (ours.get(key), theirs.get(key))
        for key in ours | theirs
        if ours.get(key) != theirs.get(key) and key.startswith(SHAPE_A_RUN) and key != "train.seed"
    }


def dump_job(job: Job, *, to_show: bool = False) -> str:
    """The job as YAML, with every default stated and no password for MLflow; `to_show`, none at all."""
    tree = job.model_dump()
    for key in ("tracking.uri", *DATA_LOCATIONS * to_show):
        _edit(tree, key.split("."), without_password)
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True, default_flow_style=None, width=110)


def without_password(uri: str) -> str:
    return re.sub(r"://[^/]*@", "://", uri)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one mapping from key path to value."""
    flat = {}
    for key, value in tree.items():
        nested = isinstance(value, Mapping) and value
        flat.update(flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value})
    return flat


def _build(tree: dict[str, Any], overrides: Overrides, source: str, origins: Origins | None = None) -> Job:
    origins = dict(origins or {})
    pairs = list(overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides))
    changes = {key.removeprefix("model."): value for key, value in pairs if key.startswith("model.")}
    if isinstance(model := tree.get("model"), dict):
        own = origins.get(("model", "pretrained"), Path(source)) == Path(source)
        tree["model"] = without_stale_weights(model, changes, keep_tag=own)
    for key, value in pairs:
        _assign(tree, key, copy.deepcopy(value))
        origins[tuple(key.split(".")[:2])] = Path(source)
    _anchor_paths(tree, Path.cwd())
    try:
        return Job.model_validate(tree)
    except ValidationError as error:
        lines = []
        for problem in error.errors():
            origin = origin_of(problem["loc"], origins)
            place = source if origin in (None, Path(source)) else f"{origin}, which {source} includes"
            lines.append(f"{place}: {_describe(problem)}")
        raise UserError("\n".join(dict.fromkeys(lines))) from None


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise UserError(f"--set {text}: write key.path=value, as in --set fairness.lambda=0")
    key = key.strip()
    # To YAML, a template that starts with a brace would be a mapping.
    is_template = key in ("data.image", "data.text") and "{" in value and value[0] not in "'\""
    is_template &= not (key == "data.image" and value.startswith("["))
    return key, value if is_template else parse_yaml(value, f"--set {key}")


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    if key == INCLUDE:
        raise UserError(f"--set {key}: only a job's file can include another; write it there")
    # The keys of a search space, and of an arm, are key paths themselves.
    depth = 2 if key.startswith("search.space.") else 3 if key.startswith("comparison.arms.") else -1
    *parents, last = key.split(".", depth)
    for parent in parents:
        if tree.get(parent) is None:
            tree[parent] = {}
        if not isinstance(tree[parent], dict):
            raise UserError(f"--set {key}: {parent} is not a mapping in this job; set {parent} as a whole")
        tree = tree[parent]
    put(tree, (*parents, last), value)


def _anchor_paths(tree: dict[str, Any], base: Path) -> None:
    def absolute(text: str) -> str:
        if text.startswith("file://"):
            text = unquote(urlparse(text).path)
        return text if "://" in text else os.path.realpath(base / Path(text).expanduser())

    def anchor(key: str, prefix: str = "", suffixes: tuple[str, ...] = ("",)) -> None:
        def anchored(value: str) -> str:
            is_path = value.startswith(prefix) and value.endswith(suffixes) and value not in NO_PATHS
            return prefix + absolute(value.removeprefix(prefix)) if is_path else value

        _edit(tree, key.split("."), anchored)

    # Either may be a folder or an id on the hub. As in transformers, a folder that exists comes first.
    model = tree["model"] if isinstance(tree.get("model"), dict) else {}
    for key, prefix in (("text_tower", ""), ("name", "local-dir:")):
        if model.get(key) and not model.get("pretrained"):
            with suppress(OSError, RuntimeError, ValueError):
                if Path(folder := absolute(str(model[key]))).is_dir():
                    model[key] = prefix + folder

    for key in DATA_LOCATIONS:
        anchor(key)
    anchor("model.name", prefix="local-dir:")
    anchor("model.pretrained", suffixes=WEIGHT_SUFFIXES)
    anchor("tracking.uri", prefix="sqlite:///")
    _anchor_arms(tree, base)


def _anchor_arms(tree: dict[str, Any], base: Path) -> None:
    """An arm's model is found as the job's is."""
    arms = tree["comparison"].get("arms") if isinstance(tree.get("comparison"), dict) else None
    for arm in arms.values() if isinstance(arms, dict) else ():
        if isinstance(arm, dict):
            keys = [key for key in ("name", "pretrained", "text_tower") if f"model.{key}" in arm]
            model = {key: arm[f"model.{key}"] for key in keys}
            _anchor_paths({"model": model}, base)
            arm.update({f"model.{key}": value for key, value in model.items()})


def _edit(node: Any, path: list[str], change: Callable[[str], Any]) -> Any:
    """Change the text at a key path, in place, and in every item of the lists on the way."""
    if isinstance(node, list | tuple):
        return [_edit(item, path, change) for item in node]
    if not path:
        return change(str(node)) if isinstance(node, str | Path) else node
    if isinstance(node, dict) and path[0] in node:
        node[path[0]] = _edit(node[path[0]], path[1:], change)
    return node


def _describe(problem: Mapping[str, Any]) -> str:
    location = [str(part) for part in problem["loc"]]
    if choices := CHOICES.get(key := ".".join(location[:2])):
        return f"{key}: {choices}"
    # After data.image, pydantic would name each form that the key may have.
    if key == "data.image" and problem["type"] != "value_error":
        return f'{key}: give a column, a template such as "{{id}}.png", or a list of them'
    key = ".".join(location)
    if key == "data.attributes" and problem["type"] != "value_error":
        return f"{key}: name the columns whose groups you compare, as in attributes: [sex, race]"
    if problem["type"] in ("too_short", "string_too_short"):
        return f"{key} is empty; fill it in"
    if problem["type"] == "too_long":
        return f"{key} has more than {problem['ctx']['max_length']} entries; remove some"
    if problem["type"] == "extra_forbidden":
        known = _keys_beside(location)
        close = difflib.get_close_matches(location[-1], known, n=1)
        return f"unknown key {key}; " + (f"did you mean {close[0]}?" if close else f"use one of {known}")
    if problem["type"] == "missing":
        return f"{key} is missing; add it"
    if problem["type"] == "value_error":
        return ": ".join(filter(None, [key, str(problem["ctx"]["error"])]))
    expected = "a mapping of keys" if problem["type"] == "model_type" else problem["msg"]
    return f"{key} is {problem['input']!r}; {expected.replace('Input should', 'it should')}"


def _keys_beside(location: list[str]) -> list[str]:
    section: type[BaseModel] = Job
    for part in location[:-1]:
        if field := section.model_fields.get(part):
            options = (field.annotation, *get_args(field.annotation))
            section = next((o for o in options if isinstance(o, type) and issubclass(o, BaseModel)), section)
        elif section is Data and part in TEXT_KINDS:
            section = TEXT_KINDS[part]
    keys = [field.alias or name for name, field in section.model_fields.items()]
    return keys + [INCLUDE] * (len(location) == 1)
