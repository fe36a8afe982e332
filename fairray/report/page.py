"""Renders a template into one file. A new kind of report extends base.html and calls `write_page`."""

import json
import re
from collections.abc import Iterable
from functools import cache, partial
from inspect import isfunction
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from fairray import __version__
from fairray.config import dump_job
from fairray.evaluation import wording
from fairray.evaluation.tasks import task_of
from fairray.evaluation.verdict import GOOD, guards
from fairray.report.overview import remarks_on, shared_caveats
from fairray.report.tables.data import cohort_table, flow_table
from fairray.report.tables.results import verdict_of
from fairray.report.tables.table import printed
from fairray.results import RunSummary
from fairray.storage.files import write_text


def write_page(template: str, path: Path, **context: Any) -> Path:
    write_text(path, render(template, **context))
    return path


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(**context)


def macros(template: str, **context: Any) -> Any:
    """The template's macros, as functions that give text."""
    return _environment().get_template(template).make_module(context)


def software(summaries: Iterable[RunSummary]) -> list[str]:
    return list(
        dict.fromkeys(f"{name} {number}" for run in summaries for name, number in run.versions.items())
    )


def markdown(text: str) -> str:
    """Users' text, on one line and with nothing in it that Markdown or HTML would act on."""
    return re.sub(r"([\\`*_\[\]<>|#&$~!:@])", r"\\\1", " ".join(str(text).split()))


def without_row_numbers(warning: str) -> str:
    """For a reader who lacks the table: the rows that end a warning are only counted."""
    if not (found := re.fullmatch(r"(?s)(.*) \(rows? ([\d, -]+?)(?: and ([\d,]+) more)?\)\.", warning)):
        return warning
    ranges = [[int(end) for end in span.split("-")] for span in found[2].split(", ")]
    count = sum(span[-1] - span[0] + 1 for span in ranges) + int((found[3] or "0").replace(",", ""))
    stated = f"{count:,}" in re.findall(r"\d+(?:,\d{3})*", found[1])
    return f"{found[1]}." if stated else f"{found[1]} ({count:,} row{'s' * (count > 1)})."


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("fairray.report"),
        autoescape=select_autoescape(disabled_extensions=["md"], default=True),
        extensions=["jinja2.ext.do"],
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"version": __version__, "good_verdicts": GOOD}
    helpers: list[Any] = [task_of, guards, remarks_on, shared_caveats, verdict_of]
    helpers += [cohort_table, flow_table, printed]
    helpers += [markdown, software, without_row_numbers, *filter(isfunction, vars(wording).values())]
    environment.filters |= {helper.__name__: helper for helper in helpers}
    environment.filters |= {
        "job_text": partial(dump_job, to_show=True),
        "json": partial(json.dumps, ensure_ascii=False),
    }
    return environment
