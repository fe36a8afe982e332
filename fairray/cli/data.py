"""Commands that look at the data and load no model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import fairray
from fairray.cli import display, findings
from fairray.cli.options import AsJson, JobFile, Settings, Sheet, examples

app = Typer()
cache = Typer(help="See and clear the prepared images and features.", no_args_is_help=True)
app.add_typer(cache, name="cache")


@app.command(epilog=examples("init patients.xlsx --out job.yaml"))
def init(
    table: Annotated[Path, Argument(metavar="TABLE", help="A table, or a folder of shards or of FairVLMed.")],
    out: Annotated[Path, Option(metavar="FILE", help="The job file to write.")] = Path("job.yaml"),
    sheet: Sheet = None,
) -> None:
    """Write a commented job file from a table's columns."""
    findings.draft(out, fairray.init_job(table, out, sheet=sheet))


@app.command(epilog=examples("check job.yaml --set data.bad_images=skip"))
def check(job: JobFile, settings: Settings = None, as_json: AsJson = False) -> None:
    """Validate a job and its data, and count the rows. Loads no model."""
    loaded = fairray.load_job(job, settings or [])
    with display.progress() as listener:
        found = fairray.check(loaded, listener)
    (display.json if as_json else findings.counts)(found)


@cache.command("list")
def list_cache(as_json: AsJson = False) -> None:
    """Show where the cache is, and how much it holds."""
    (display.json if as_json else findings.cache)(fairray.list_cache())


@cache.command()
def clear(
    kinds: Annotated[list[str] | None, Argument(metavar="[KIND]...", help="By default, all.")] = None,
) -> None:
    """Remove what the cache holds. A run that is using it stops, and the same command resumes it."""
    findings.cleared(fairray.clear_cache(kinds or []))
