"""Commands that prepare a job, and those that train it."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import fairray
from fairray.cli import display
from fairray.cli.options import (
    AsJson,
    Control,
    ControlSettings,
    Folds,
    FoldsBy,
    JobFile,
    Local,
    Out,
    Settings,
    Sheet,
    control_settings_of,
    examples,
)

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
    display.draft(out, fairray.init_job(table, out, sheet=sheet))


@app.command(epilog=examples("check job.yaml --set data.bad_images=skip", "check job.yaml --plan"))
def check(
    job: JobFile,
    settings: Settings = None,
    plan: Annotated[
        bool, Option("--plan", help="Time a few images and steps, and give the job's time, disk and memory.")
    ] = False,
    local: Local = False,
    as_json: AsJson = False,
) -> None:
    """Validate a job and its data, and count the rows. Only --plan loads the model."""
    from fairray.cli.plan import print_plan

    loaded = fairray.load_job(job, settings or [])
    with display.progress() as listener:
        found = (
            fairray.plan(loaded, local=local, listener=listener) if plan else fairray.check(loaded, listener)
        )
    (display.json if as_json else print_plan if plan else display.counts)(found)


@cache.command("list")
def list_cache(as_json: AsJson = False) -> None:
    """Show where the cache is, and how much it holds."""
    (display.json if as_json else display.cache)(fairray.list_cache())


@cache.command()
def clear(
    kinds: Annotated[list[str] | None, Argument(metavar="[KIND]...", help="By default, all.")] = None,
) -> None:
    """Remove what the cache holds. A run that is using it stops, and the same command resumes it."""
    display.cleared(fairray.clear_cache(kinds or []))


@app.command(epilog=examples("demo"))
def demo(out: Out = None, local: Local = False) -> None:
    """Compare a fair model and its control, on simulated data."""
    with display.progress() as listener:
        listener.say(
            "The demo's data is simulated: a plain model takes one clinic's camera for a sign of disease."
        )
        comparison = fairray.demo(out, local=local, listener=listener)
    display.comparison(comparison)


@app.command(epilog=examples("train job.yaml", "train job.yaml --set fairness.lambda=0 --out runs/control"))
def train(job: JobFile, out: Out = None, local: Local = False, settings: Settings = None) -> None:
    """Train one run. The same command resumes it."""
    loaded = fairray.load_job(job, settings or [])
    with display.progress() as listener:
        folder = fairray.train(loaded, out, local=local, listener=listener)
    display.run(folder)


@app.command(epilog=examples("tune job.yaml --set search.trials=20"))
def tune(job: JobFile, out: Out = None, settings: Settings = None) -> None:
    """Search lambda and epsilon, and judge the winner. The job can name other keys to search."""
    loaded = fairray.load_job(job, settings or [])
    with display.progress() as listener:
        result = fairray.tune(loaded, out, listener=listener)
    display.search(result)


@app.command(
    epilog=examples(
        "study job.yaml --folds 5",
        "study job.yaml --folds-by hospital",
        "study fair.yaml --control plain.yaml",
        "study job.yaml --set comparison.arms.balanced.train.sampling=balanced",
    )
)
def study(
    job: JobFile,
    control: Control = None,
    control_settings: ControlSettings = None,
    folds: Folds = None,
    folds_by: FoldsBy = None,
    out: Out = None,
    local: Local = False,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Train a job and its control on several seeds, and judge it.

    Baselines under comparison.arms are judged against the same control, in one table.
    --set changes all, except that it never changes the fairness section of a --control job.
    """
    candidate = fairray.load_job(job, settings or [])
    baseline = fairray.load_job(control or job, control_settings_of(control, settings, control_settings))
    with display.progress() as listener:
        comparison = fairray.study(
            candidate, out, control=baseline, folds=folds, folds_by=folds_by, local=local, listener=listener
        )
    (display.json if as_json else display.comparison)(comparison)


@app.command(epilog=examples("schema > job.schema.json"))
def schema() -> None:
    """Print a JSON Schema of job files, for editors."""
    display.json(fairray.job_schema())
