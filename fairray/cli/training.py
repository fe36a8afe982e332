"""Commands that train."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

import fairray
from fairray.cli import display
from fairray.cli.options import AsJson, JobFile, Local, Out, Settings, examples

app = Typer()


@app.command(epilog=examples("demo"))
def demo(out: Out = None, local: Local = False) -> None:
    """Compare a fair model and its control, on simulated data."""
    with display.progress() as listener:
        listener.say("The demo's data is simulated: one clinic's notes miss most cases of a disease.")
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


@app.command(epilog=examples("study job.yaml", "study fair.yaml --control plain.yaml"))
def study(
    job: JobFile,
    control: Annotated[
        Path | None, Option(metavar="JOB", help="The control's job; by default this one at lambda 0.")
    ] = None,
    control_settings: Annotated[
        list[str] | None,
        Option("--control-set", metavar="KEY=VALUE", help="Change a key of the control alone."),
    ] = None,
    out: Out = None,
    local: Local = False,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Train a job and its control on several seeds, and judge it.

    --set changes both, except that it never changes the fairness section of a --control job.
    """
    candidate = fairray.load_job(job, settings or [])
    shared = [each for each in settings or [] if not (control and each.lstrip().startswith("fairness"))]
    unpenalised = [] if control else ["fairness.lambda=0"]
    baseline = fairray.load_job(control or job, [*shared, *unpenalised, *(control_settings or [])])
    with display.progress() as listener:
        comparison = fairray.study(candidate, out, control=baseline, local=local, listener=listener)
    (display.json if as_json else display.comparison)(comparison)


@app.command(epilog=examples("schema > job.schema.json"))
def schema() -> None:
    """Print a JSON Schema of job files, for editors."""
    display.json(fairray.job_schema())
