"""Writes docs/reference/ from the job's schema, the commands' help, docstrings and constants.

python -m docs.generate
"""

import ast
import inspect
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer.main

import fairray
from fairray.cli import app
from fairray.config import plain_yaml
from fairray.config.arms import MAX_ARMS
from fairray.config.data import MAX_FINDINGS, MAX_GROUPS
from fairray.config.includes import BUILT_IN, MAX_FILES
from fairray.config.schema import FREE_KEYS, Job
from fairray.config.tables import MAX_JOINS
from fairray.data.expansion import ALWAYS_UNPACKED_BYTES, MAX_EXPANSION
from fairray.data.images.files import MAX_FILE_BYTES
from fairray.data.images.picture import MAX_ASPECT, MAX_PIXELS
from fairray.data.tables.grid import MAX_CELL_BYTES, MAX_COLUMNS
from fairray.data.tables.missing import MISSING_WORDS
from fairray.data.tables.text import MAX_LINE

FOLDER = Path(__file__).parent / "reference"
NOTICE = "<!-- Written from the code by docs/generate.py. Change the code, and run that again. -->"
TYPES = {"string": "text", "integer": "whole number", "number": "number", "boolean": "true or false"}
BOUNDS = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "to", "exclusiveMaximum": "below"}
# An option that so many commands share is described once.
SHARED_BY = 3
MB = 2**20

Schema = dict[str, Any]
JOB_SCHEMA = Job.model_json_schema(by_alias=True)


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    first, *others = (
        "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) + " |"
        for row in (header, *rows)
    )
    return "\n".join([first, "|---" * len(list(header)) + "|", *others])


def listing(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def described(title: str, module: str) -> str:
    """A module's docstring, less its summary line."""
    source = (Path(fairray.__file__).parent / module).read_text(encoding="utf-8")
    _, text = str(ast.get_docstring(ast.parse(source))).split("\n\n", 1)
    return f"## {title}\n\n{text}"


def kind_of(key: Schema) -> str:
    if "$ref" in key:
        name = JOB_SCHEMA["$defs"][key["$ref"].rpartition("/")[2]]["title"]
        return f"[{name}](#{name.lower()})"
    if options := key.get("anyOf") or key.get("oneOf"):
        return "; or ".join(dict.fromkeys(kind_of(each) for each in options if each.get("type") != "null"))
    if "enum" in key or "const" in key:
        return listing(key.get("enum") or [key["const"]])
    if key.get("type") == "array":
        items = key.get("items")
        return "two numbers" if "prefixItems" in key else f"list of {kind_of(items)}" if items else "list"
    if key.get("type") == "object":
        values = key["additionalProperties"]
        if values is True:
            return "mapping"
        return f"mapping to ({kind})" if "; or " in (kind := kind_of(values)) else f"mapping to {kind}"
    bounds = (f"{word} {key[bound]:,.10g}" for bound, word in BOUNDS.items() if bound in key)
    return " ".join([TYPES[key["type"]], *bounds])


def job_keys() -> Iterator[str]:
    yield "# The job's keys"
    yield (
        "A job is one YAML file, in which unknown keys are errors. Paths are relative to the file, or are "
        "`s3://` or `gs://` URIs; those given to `--set` are relative to the working directory. "
        "A list of one may be written as that one, and `no`, `yes` and `007` stay the text that you wrote. "
        f"[`include`](../data.md#public-data-sets) lays the file over others, or over {listing(BUILT_IN)}; "
        "each key of a section replaces theirs whole, but `where` adds to theirs and `null` removes a key."
    )
    yield (
        "Between two commands on one folder, only these may change, and the rows must stay the same: "
        f"{listing(key.rstrip('.') for key in FREE_KEYS)}."
    )
    # Each section is followed by the mappings that it holds.
    waiting, done = [("Job", JOB_SCHEMA)], set()
    while waiting:
        name, section = waiting.pop(0)
        if name in done:
            continue
        done.add(name)
        yield f"## {section['title']}"
        if name != "Job" and "description" in section:
            yield section["description"]
        rows = []
        for key, about in section["properties"].items():
            default = "" if about.get("default") is None else f"`{json.dumps(about['default'])}`"
            default = "required" if key in section.get("required", ()) else default.replace('"', "")
            rows.append([f"`{key}`", kind_of(about), default, about["description"]])
        yield table(["key", "type", "default", "meaning"], rows)
        held = re.findall(r"#/\$defs/(\w+)", json.dumps(section["properties"]))
        waiting[:0] = [(each, JOB_SCHEMA["$defs"][each]) for each in held]


def every_command(group: Any, path: str = "fairray") -> Iterator[tuple[str, Any]]:
    if not hasattr(group, "commands"):
        yield path, group
    for name, command in getattr(group, "commands", {}).items():
        yield from every_command(command, f"{path} {name}")


def option_row(option: Any) -> tuple[str, str, str]:
    is_argument = option.param_type_name == "argument"
    words = [] if is_argument else [", ".join(option.opts)]
    if is_argument or not option.is_flag:
        words.append(option.metavar or "VALUE")
    default = "required" if option.required else f"`{option.default}`" if option.default else ""
    return f"`{' '.join(words)}`", default, option.help


def commands() -> Iterator[str]:
    every = dict(every_command(typer.main.get_command(app)))
    rows = {name: list(map(option_row, command.params)) for name, command in every.items()}
    counts = Counter(row for own in rows.values() for row in own if row[0].startswith("`-"))
    shared, header = [row for row in counts if counts[row] >= SHARED_BY], ["argument", "default", "meaning"]
    yield "# Commands"
    yield (
        "The exit status is 2 after a mistake in the input, 1 after a run that failed, and 3 after an alarm. "
        "`--help` after a command adds examples. Several commands share these options:"
    )
    yield table(header, shared)
    for name, command in every.items():
        yield f"## {name}"
        yield inspect.cleandoc(command.help)
        if own := [row for row in rows[name] if row not in shared]:
            yield table(header, own)
        if others := [row[0] for row in rows[name] if row in shared]:
            yield f"It takes {', '.join(others)}."


def python() -> Iterator[str]:
    yield "# Python"
    yield (
        "These are imported from `fairray`, and keep working in later releases; anything else may change. "
        "`help(fairray.NAME)` gives the arguments. A function that takes a job also takes its path. "
        "Results are immutable. Their attributes are [the keys of their JSON](outputs.md#json), "
        "which `to_dict()` gives."
    )
    summaries = {name: inspect.cleandoc(getattr(fairray, name).__doc__) for name in fairray.__all__}
    yield table(["name", "is"], [[f"`{name}`", text.split("\n\n")[0]] for name, text in summaries.items()])


def inputs() -> Iterator[str]:
    yield "# What fairray reads"
    yield described("Tables", "data/tables/table.py")
    yield described("Values", "data/tables/spelling.py")
    yield described("Missing values", "data/tables/missing.py")
    yield f"A blank and these are missing too, in any case: {listing(sorted(MISSING_WORDS - {'', '-1'}))}."
    yield described("Shards", "data/tables/shards.py")
    yield described("Harvard-FairVLMed", "data/tables/fairvlmed.py")
    yield described("Images", "data/images/decoding.py")
    yield described("DICOM", "data/images/dicom.py")
    yield described("Pretrained models", "model/loading.py")
    yield "## Limits"
    limits = {
        "an image": f"{MAX_PIXELS:,} pixels, {MAX_FILE_BYTES // MB} MB, sides of {MAX_ASPECT} to 1",
        "a table": f"{MAX_COLUMNS:,} columns, {MAX_CELL_BYTES // MB} MB a cell, {MAX_LINE // MB} MB a line",
        "a table, unpacked": f"{MAX_EXPANSION} times its file, or {ALWAYS_UNPACKED_BYTES // MB} MB if more",
        "an attribute": f"{MAX_GROUPS} groups",
        "a job": f"{MAX_JOINS} joins, {MAX_FINDINGS} findings, {MAX_ARMS} arms, {MAX_FILES} files",
        "a job file": f"{plain_yaml.MAX_BYTES // 1024} kB, {plain_yaml.MAX_DEPTH} levels, "
        f"{plain_yaml.MAX_VALUES:,} values",
    }
    yield table(["what", "at most"], limits.items())


def outputs() -> Iterator[str]:
    yield "# What fairray writes"
    yield described("A run's folder", "storage/folder.py")
    yield described("A model's folder", "model/usage.py")
    yield described("JSON", "results.py")
    yield described("MLflow", "tracking/keys.py")


def statistics() -> Iterator[str]:
    yield "# Statistics"
    yield described("The verdict's rule", "evaluation/verdict.py")
    yield described("Requirements", "evaluation/requirements.py")
    yield described("Case mix", "evaluation/confounding.py")
    yield described("Metrics", "evaluation/metrics.py")
    yield described("Intervals", "evaluation/bootstrap.py")
    yield described("Noise floors", "evaluation/floors.py")
    yield described("Unfamiliar images", "evaluation/familiarity.py")
    yield described("Monitoring", "evaluation/drift.py")
    yield described("Adaptation", "training/adaptation.py")


def pages() -> dict[str, str]:
    parts = {"job": job_keys} | {
        each.__name__: each for each in (commands, python, inputs, outputs, statistics)
    }
    return {f"{name}.md": "\n\n".join([NOTICE, *write()]) + "\n" for name, write in parts.items()}


if __name__ == "__main__":
    for file, page in pages().items():
        (FOLDER / file).write_text(page, encoding="utf-8")
