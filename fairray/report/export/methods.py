"""A paper's methods, its reporting checklist and its references. The words are in the templates."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from fairray.config import BUILT_IN_DATA, job_differences
from fairray.data.images.patterns import is_pattern
from fairray.data.tables.fairvlmed import SUMMARY
from fairray.evaluation.trade_off import strengths_of
from fairray.evaluation.wording import listing
from fairray.report.export.settings import shown
from fairray.report.export.source import Source
from fairray.report.page import macros, render
from fairray.report.tables.table import Table
from fairray.report.thresholds import how_chosen

# Shards and Harvard-FairVLMed's folders may bring their own splits, and a run does not record if they did.
TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".parquet", ".xlsx"}
CHECKLIST_NOTE = (
    "Items are numbered as in TRIPOD+AI (Collins et al., 2024) and the 2024 update of CLAIM (Tejani et al., "
    "2024), and put in our own words. The authors must answer all the other items of both, such as those on "
    "the data's source, the reference standard, the sample size, ethics and funding."
)


def methods(source: Source) -> list[str]:
    parts = _methods(source)
    paragraphs = parts.data(), parts.model(), parts.analysis(), parts.software()
    return [" ".join(text.split()) for text in paragraphs if text.strip()]


def checklist(source: Source, tables: Sequence[str]) -> Table:
    """`tables` are the names of the export's others, in their order."""

    def places(*names: str) -> str:
        numbers = [number for number, name in enumerate(tables, start=1) if name in names]
        return f"Table{'s' * (len(numbers) > 1)} {listing(numbers)}." if numbers else "Nothing."

    items = render("checklist.md", source=source, places=places, division=_methods(source).division().strip())
    rows = [[" ".join(cell.split()) for cell in item.split("|")] for item in items.split("\n\n")]
    columns = ["Guideline", "Item", "It asks for", "Given here", "You must supply"]
    return Table(
        "Reporting items, and what the authors must still supply", columns, rows, [CHECKLIST_NOTE], 1
    )


def references(text: str) -> list[str]:
    """The works that `text` cites."""
    works = yaml.safe_load(files("fairray.report.export").joinpath("references.yaml").read_text("utf-8"))
    return [reference for cited, reference in works.items() if cited in text]


def _methods(source: Source) -> Any:
    manifest = Path(source.job.data.manifest)
    is_table = TABLE_SUFFIXES & {*manifest.suffixes} and manifest.name != SUMMARY and not is_pattern(manifest)
    return macros(
        "methods.md",
        source=source,
        brings_no_splits=is_table or source.job.data.manifest in BUILT_IN_DATA,
        strengths=[f"{strength:g}" for strength in (0, *strengths_of(source.job.fairness))],
        shown=shown,
        how_chosen=how_chosen,
        job_differences=job_differences,
    )
