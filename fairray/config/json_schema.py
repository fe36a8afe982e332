"""A JSON Schema of job files, for editors. The rules between keys are checked on loading only."""

from typing import Any

from fairray.config.includes import BUILT_IN, INCLUDE
from fairray.config.schema import Job

Schema = dict[str, Any]
# To an editor's YAML, `no` and `1` are no strings; to fairray they are text.
TEXT: Schema = {"type": ["string", "number", "boolean"]}
NAMES: Schema = {"anyOf": [TEXT, {"type": "array", "items": TEXT, "minItems": 1}]}
# Keys that may be one name, or a list of names.
SHORT_LISTS = {
    "Data": ("attributes", "findings"),
    "Fairness": ("attributes",),
    "ComparisonSettings": ("findings",),
    "Finding": ("positive", "negative"),
    "Filter": ("keep", "exclude"),
    "Join": ("keys",),
}


def job_schema() -> Schema:
    """The schema, with the short forms that job files may use."""
    schema = _lenient(Job.model_json_schema(by_alias=True))
    sections = schema["$defs"]
    _allow(sections, "Column", TEXT)
    _allow(sections["Data"]["properties"], "join", {"$ref": "#/$defs/Join"})
    for section, keys in SHORT_LISTS.items():
        for key in keys:
            _allow(sections[section]["properties"], key, NAMES)
    _allow(sections, "Finding", {"type": [*TEXT["type"], "null"]})
    _allow(sections, "Filter", NAMES)
    _allow(sections, "Range", {"type": "array", "minItems": 1})
    _allow(sections["Train"]["properties"], "augment", {"type": "boolean"})
    _allow(sections["Data"]["properties"]["prompts"], "additionalProperties", TEXT)
    _allow(sections["Column"]["anyOf"][0]["properties"]["map"]["anyOf"][0], "additionalProperties", TEXT)
    _allow_includes(schema)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "fairray job"}


def _allow_includes(schema: Schema) -> None:
    """What a job requires may then be in another file."""
    file = {"type": "string", "minLength": 1, "examples": list(BUILT_IN)}
    schema["properties"][INCLUDE] = {
        "description": "Job files, or data sets such as builtin:ham10000, that this file builds on.",
        "anyOf": [file, {"type": "array", "items": file}, {"type": "null"}],
    }
    schema["if"] = {"required": [INCLUDE]}
    schema["else"] = {
        "required": schema.pop("required"),
        "properties": {"data": {"required": schema["$defs"]["Data"].pop("required")}},
    }


def _allow(owner: Schema, key: str, short_form: Schema) -> None:
    owner[key] = {"anyOf": [owner[key], short_form]}


def _lenient(node: Any) -> Any:
    if isinstance(node, list):
        return [_lenient(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _lenient(value) for key, value in node.items()}
    return node | TEXT if node.get("type") == "string" else node
