"""What programs and job files can rely on, as plain data, and what a later release has lost of it."""

import dataclasses
import inspect
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
import typer

import fairray
from fairray.cli import app
from fairray.config import flatten

SMALLEST_JOB = {"data": {"manifest": "manifest.csv", "attributes": ["sex"]}, "search": {}}
REQUIRED = "(required)"
LIMITS = {"minimum": min, "exclusiveMinimum": min, "maximum": max, "exclusiveMaximum": max}


def interface():
    schema = fairray.Job.model_json_schema(by_alias=True)
    sections = {"Job": schema, **schema["$defs"]}
    return {
        "signatures": dict(pair for name in fairray.__all__ for pair in _signatures(name)),
        "commands": dict(_commands(typer.main.get_command(app), "fairray")),
        "defaults": flatten(fairray.Job.model_validate(SMALLEST_JOB).model_dump(mode="json")),
        "accepted": {
            f"{name}.{key}": sorted(_accepted(values))
            for name, section in sections.items()
            for key, values in section["properties"].items()
        },
    }


def returned():
    """What the public functions give, in the folder of a sample."""
    table = pd.read_parquet("finished/predictions.parquet")
    return {
        "check": fairray.check(fairray.load_job("job.yaml")),
        "audit": fairray.audit(
            "finished/predictions.parquet", label="label", score="score", attributes=["site"], resamples=100
        ),
        "compare": fairray.compare("study/control", "study/candidate"),
        "study": fairray.study(fairray.RunFolder(Path("study")).job(), "study", local=True),
        "predict": dict(fairray.predict("finished", table.image[:2])),
        "list_runs": dict(fairray.list_runs()),
        "show_run": fairray.show_run("finished"),
        "list_cache": fairray.list_cache(),
    }


def key_paths(value, prefix=""):
    if isinstance(value, Mapping):
        return sorted(
            {path for key in value for path in key_paths(value[key], f"{prefix}/{key}")} or {prefix}
        )
    if isinstance(value, list):
        return sorted({prefix, *(path for item in value for path in key_paths(item, prefix))})
    return [prefix]


def losses(released, now):
    """A line for each way in which a program or a job file written for `released` could break."""
    for section in ("signatures", "commands", "defaults", "accepted"):
        for name, before in released[section].items():
            if name not in now[section]:
                yield f"{name} is gone"
            elif not _KEEPS[section](before, now[section][name]):
                yield f"{name} was {before}, and is {now[section][name]}"


def _keeps_arguments(before, after):
    """Each is a line: how it is passed, its name, and its default."""
    by_position = [[each for each in side if each.startswith("positional")] for side in (before, after)]
    return (
        set(before) <= set(after)
        and by_position[0] == by_position[1][: len(by_position[0])]
        and not any(each.endswith(REQUIRED) for each in set(after) - set(before))
    )


def _keeps_values(before, after):
    """A limit may be widened or dropped, and a type or a choice added."""
    (old_limits, old), (new_limits, new) = map(_limits_and_others, (before, after))
    return old <= new and all(
        name in old_limits and LIMITS[name](limit, old_limits[name]) == limit
        for name, limit in new_limits.items()
    )


def _limits_and_others(lines):
    pairs = [line.split(" ", 1) for line in lines]
    limits = {name: float(value) for name, value in pairs if name in LIMITS}
    return limits, {value for name, value in pairs if name not in LIMITS}


_KEEPS = {
    "signatures": _keeps_arguments,
    "commands": _keeps_arguments,
    "defaults": lambda before, after: before == after,
    "accepted": _keeps_values,
}


def _signatures(name):
    public = getattr(fairray, name)
    is_error = inspect.isclass(public) and issubclass(public, BaseException)
    yield name, [f"base {base.__name__}" for base in public.__mro__] if is_error else _arguments(public)
    if inspect.isclass(public):
        fields = dataclasses.fields(public) if dataclasses.is_dataclass(public) else ()
        yield from ((f"{name}.{field.name}", []) for field in fields)
        for owner in (base for base in public.__mro__ if base.__module__.startswith("fairray")):
            for key, member in vars(owner).items():
                if not key.startswith("_") or key == "__call__":
                    yield f"{name}.{key}", _arguments(member) if inspect.isfunction(member) else []


def _arguments(function):
    lines = []
    for each in inspect.signature(function).parameters.values():
        is_optional = each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        # A job's own constructor would repeat the section of defaults.
        default = "" if function is fairray.Job else repr(each.default)
        lines.append(f"{each.kind.description} {each.name} {default if is_optional else REQUIRED}".strip())
    return lines


def _commands(command, name):
    lines = []
    for each in command.params:
        default = REQUIRED if each.required else str(each.default)
        count = (
            "many" if each.multiple or each.nargs == -1 else "none" if getattr(each, "is_flag", 0) else "one"
        )
        flags = ["positional"] if each.param_type_name == "argument" else [*each.opts, *each.secondary_opts]
        lines += [f"{flag} takes {count} {default}" for flag in flags]
    yield name, lines
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{name} {word}")


def _accepted(schema):
    found = {f"{key} {schema[key]}" for key in ("type", "$ref", *LIMITS) if key in schema}
    found |= {f"choice {value}" for value in schema.get("enum", ())}
    return found.union(*map(_accepted, (*schema.get("anyOf", ()), *schema.get("oneOf", ()))))
