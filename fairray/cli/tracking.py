"""Commands that read and complete the records in MLflow."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

import fairray
from fairray.cli import display
from fairray.cli.options import AsJson, Store, examples

app = Typer()
runs = Typer(help="Read the records in MLflow.", no_args_is_help=True)
app.add_typer(runs, name="runs")

Experiment = Annotated[str | None, Option(help="Only this MLflow experiment.")]
Where = Annotated[str, Option("--filter", help="An MLflow filter, as in 'metrics.\"validation/auc\" > 0.7'.")]
Sort = Annotated[str | None, Option(metavar="COLUMN", help="Any parameter or metric, as in validation/auc.")]
Descending = Annotated[bool, Option("--descending", help="Sort with the largest first.")]


@runs.command("list", epilog=examples("runs list --sort validation/auc --descending"))
def list_runs(
    uri: Store = None,
    experiment: Experiment = None,
    where: Where = "",
    sort: Sort = None,
    descending: Descending = False,
    limit: Annotated[int | None, Option(min=1, help="Show the first few only.")] = None,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    table = fairray.list_runs(
        uri, experiment=experiment, where=where, sort=sort, descending=descending, limit=limit
    )
    rows = [row.dropna().to_dict() for _, row in table.iterrows()]
    if as_json:
        display.json(rows)
    else:
        display.runs(rows, sort)


@runs.command()
def show(
    run: Annotated[str, Argument(metavar="RUN", help="A run's folder or name, or the start of its id.")],
    uri: Store = None,
    as_json: AsJson = False,
) -> None:
    """Show all that is recorded of one run."""
    (display.json if as_json else display.record)(fairray.show_run(run, uri))


@runs.command()
def export(
    out: Annotated[
        Path | None, Argument(metavar="[FILE]", help="A new file; by default standard output.")
    ] = None,
    uri: Store = None,
    experiment: Experiment = None,
    where: Where = "",
    sort: Sort = None,
    descending: Descending = False,
    as_json: AsJson = False,
) -> None:
    """Write runs as CSV, with every parameter and metric."""
    table = fairray.list_runs(uri, experiment=experiment, where=where, sort=sort, descending=descending)
    display.export([row.dropna().to_dict() for _, row in table.iterrows()], out, as_json=as_json)


@runs.command()
def sync(
    folder: Annotated[str, Argument(metavar="DIR", help="An output folder.")], uri: Store = None
) -> None:
    """Send MLflow what it missed of a run, after an outage or a kill."""
    print(f"MLflow run {fairray.sync_run(folder, uri)} is up to date.")


@app.command()
def ui(uri: Store = None, port: Annotated[int, Option(min=1, max=65535)] = 5000) -> None:
    """Serve MLflow's UI on this machine."""
    raise Exit(fairray.serve_ui(uri, port))
