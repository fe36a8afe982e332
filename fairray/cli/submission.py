"""`submit`: each command takes the arguments of its namesake, and runs that on a cluster."""

import shlex
import sys
from typing import Annotated, Any

from typer import Context, Option, Typer

import fairray
from fairray.cli import display
from fairray.cli.cluster import Address, Follow, await_outcome
from fairray.cli.options import (
    AllRows,
    Control,
    ControlSettings,
    Device,
    Folds,
    FoldsBy,
    Group,
    Images,
    JobFile,
    ModelName,
    Out,
    Prompts,
    Settings,
    Workers,
    control_settings_of,
    examples,
    prompts_in,
)

app = Typer(
    help="Run a command on a cluster, and exit with its outcome. The job goes on if this command is ended.",
    no_args_is_help=True,
)
NoWait = Annotated[bool, Option("--no-wait", help="Print the job's id and return at once.")]
StatusAsJson = Annotated[bool, Option("--json", help="Print the job's status as JSON, and nothing else.")]


@app.command(epilog=examples("submit plan job.yaml --set comparison.folds=5"))
def plan(context: Context, job: JobFile, settings: Settings = None, address: Address = None) -> None:
    """Run `check --plan` on a cluster's workers, and print what it finds."""
    context.params["follow"] = True
    _submit(context, _load(job, settings))


@app.command(epilog=examples("submit train job.yaml --follow"))
def train(
    context: Context,
    job: JobFile,
    out: Out = None,
    settings: Settings = None,
    address: Address = None,
    follow: Follow = False,
    no_wait: NoWait = False,
    as_json: StatusAsJson = False,
) -> None:
    """Train one run on a cluster."""
    _submit(context, _load(job, settings), out)


@app.command(epilog=examples("submit tune job.yaml --out s3://runs/search --no-wait"))
def tune(
    context: Context,
    job: JobFile,
    out: Out = None,
    settings: Settings = None,
    address: Address = None,
    follow: Follow = False,
    no_wait: NoWait = False,
    as_json: StatusAsJson = False,
) -> None:
    """Search a job's settings on a cluster."""
    _submit(context, _load(job, settings), out)


@app.command(epilog=examples("submit study job.yaml --folds 5 --set cluster.workers=4"))
def study(
    context: Context,
    job: JobFile,
    control: Control = None,
    control_settings: ControlSettings = None,
    folds: Folds = None,
    folds_by: FoldsBy = None,
    out: Out = None,
    settings: Settings = None,
    address: Address = None,
    follow: Follow = False,
    no_wait: NoWait = False,
    as_json: StatusAsJson = False,
) -> None:
    """Train a job and its control on a cluster, and judge it."""
    baseline = _load(control or job, control_settings_of(control, settings, control_settings))
    _submit(context, _load(job, settings), out, control=baseline, folds=folds, folds_by=folds_by)


@app.command(epilog=examples("submit evaluate s3://runs/job-study other-site.yaml --all-rows"))
def evaluate(
    context: Context,
    model: ModelName,
    job: JobFile,
    all_rows: AllRows = False,
    out: Out = None,
    settings: Settings = None,
    address: Address = None,
    follow: Follow = False,
    no_wait: NoWait = False,
    as_json: StatusAsJson = False,
) -> None:
    """Score a job's data with a model, or with a study's two arms, on a cluster."""
    _submit(context, model, _load(job, settings), out, all_rows=all_rows)


@app.command(
    epilog=examples("submit predict s3://runs/job s3://scans/new --out s3://scans/new.csv --workers 4")
)
def predict(
    context: Context,
    model: ModelName,
    images: Images,
    out: Annotated[str, Option(metavar="FILE", help="A new file on the head node, or its URI.")],
    prompt: Prompts = None,
    group: Group = None,
    workers: Workers = 1,
    device: Device = "cpu",
    address: Address = None,
    follow: Follow = False,
    no_wait: NoWait = False,
    as_json: StatusAsJson = False,
) -> None:
    """Score images on a cluster, into a CSV file."""
    _submit(
        context, model, images, out, prompts=prompts_in(prompt), device=device, group=group, workers=workers
    )


def _load(job: JobFile, settings: Settings) -> "fairray.Job":
    from fairray.config import portable_job

    return portable_job(job, settings or [])


def _submit(context: Context, *arguments: Any, **options: Any) -> None:
    address, follow, no_wait, as_json = map(context.params.get, ("address", "follow", "no_wait", "as_json"))
    command: Any = context.info_name
    typed = shlex.join(["fairray", *sys.argv[1:]])
    identity = fairray.submit(command, *arguments, address=address, listed_as=typed, **options)
    if not as_json:
        print(identity, flush=True)
    if not no_wait:
        print(f"Submitted. It goes on without this command: fairray jobs status {identity}", file=sys.stderr)
        await_outcome(fairray.JobsClient(address), identity, follow=bool(follow), as_json=bool(as_json))
    elif as_json:
        display.json(fairray.JobsClient(address).status(identity))
