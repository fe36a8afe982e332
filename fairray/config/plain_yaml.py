"""YAML whose scalars stay text, so that the schema alone decides what `no`, `010` or `1e-5` means."""

import json
from pathlib import Path
from typing import Any

import yaml

from fairray.errors import UserError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 50_000


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: cannot read the job file: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path}: a job file may hold {MAX_BYTES // 1024} kB; is this the right file?")
    return parse_yaml(content, str(path))


def as_stored(value: Any) -> Any:
    """What a value is once it has been written and read again."""
    return parse_yaml(yaml.safe_dump(value), "a job")


def parse_yaml(content: str | bytes, source: str) -> Any:
    values = 0

    def convert(node: yaml.Node, depth: int) -> Any:
        nonlocal values
        values += 1
        if depth > MAX_DEPTH or values > MAX_VALUES:
            raise RecursionError
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, depth + 1) for item in node.value]
        mapping = {}
        for key, value in node.value:
            place = f"{source}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{place}: a key must be plain text; put templates in quotes")
            if key.value in mapping:
                raise UserError(f"{place}: {key.value} is given twice; keep one")
            # A section whose keys are all commented out is not the word null, which removes an included one.
            if depth or not (
                value.value == "" and value.tag.endswith(":null") and isinstance(content, bytes)
            ):
                mapping[key.value] = convert(value, depth + 1)
        return mapping

    try:
        text = content if isinstance(content, str) else content.decode(json.detect_encoding(content))
        # Text that was copied from a web page has these for spaces.
        root = yaml.compose(text.replace("\N{NO-BREAK SPACE}", " "), Loader=yaml.SafeLoader)
        return None if root is None else convert(root, 0)
    except RecursionError:
        raise UserError(f"{source}: over {MAX_DEPTH} levels deep or {MAX_VALUES:,} values long") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "Indent with spaces, and put text that holds { } : or # in quotes"
        raise UserError(f"{source}{line}: not valid YAML: {error.problem}. {hint}") from None
    except (yaml.YAMLError, UnicodeError):
        raise UserError(f"{source}: not UTF-8 text; save it with the encoding UTF-8") from None
