"""Commands that follow a cluster's jobs, and the service that makes one of this machine."""

import shlex
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

from typer import Argument, Option, Typer

import fairray
from fairray.cli import display
from fairray.cli.options import AsJson
from fairray.cli.tables import print_facts, print_rows, printable

if TYPE_CHECKING:
    from fairray.cluster.ray_jobs import JobsClient

app = Typer()
jobs = Typer(help="Follow and stop the jobs of a cluster.", no_args_is_help=True)
service = Typer(help="Run Ray's Jobs server and MLflow on this machine.", no_args_is_help=True)
app.add_typer(jobs, name="jobs")
app.add_typer(service, name="service")

Address = Annotated[str | None, Option(metavar="URL", help="The Jobs server; by default RAY_ADDRESS.")]
JobId = Annotated[str, Argument(metavar="ID", help="As `submit` and `jobs list` print it.")]
Follow = Annotated[bool, Option("--follow", "-f", help="Show the log until the job ends.")]
Folder = Annotated[Path, Option("--dir", help="Holds the service's secrets, runs and records.")]


@jobs.command("list")
def list_jobs(address: Address = None, as_json: AsJson = False) -> None:
    """List the cluster's jobs, newest first."""
    found = fairray.JobsClient(address).list()
    if as_json:
        display.json(found)
    else:
        columns = ("id", "user", "status", "started", "command")
        print_rows(columns, [[job[key] or "" for key in columns] for job in found])


@jobs.command()
def status(identity: JobId, address: Address = None, as_json: AsJson = False) -> None:
    """Show a job's state and its MLflow run."""
    (display.json if as_json else _show)(fairray.JobsClient(address).status(identity))


@jobs.command()
def logs(identity: JobId, address: Address = None, follow: Follow = False) -> None:
    """Print a job's log. With --follow, exit with its outcome."""
    client = fairray.JobsClient(address)
    if follow:
        await_outcome(client, identity, follow=True)
    else:
        _write_log(client.logs(identity))


@jobs.command()
def stop(identity: JobId, address: Address = None) -> None:
    """Stop a job. Submitting it again resumes it from its last checkpoint."""
    _show(fairray.JobsClient(address).stop(identity))


@service.command("start")
def start_service(
    folder: Folder = Path("fairray-service"),
    port: Annotated[int, Option(min=1, max=65535, help="The Jobs server's port.")] = 8265,
    mlflow_port: Annotated[int, Option(min=1, max=65535, help="MLflow's port; its user is admin.")] = 5000,
    cores: Annotated[int | None, Option(min=1, help="For workers; by default all.")] = None,
) -> None:
    """Start the service in the background: on loopback, behind a token and a password."""
    settings = fairray.start_service(folder, port=port, mlflow_port=mlflow_port, cores=cores)
    print(f"Ray Jobs: {settings['RAY_ADDRESS']}\nMLflow:   {settings['MLFLOW_TRACKING_URI']}")
    print(f"To use them, with their token and password: . {shlex.quote(str(folder.absolute() / 'env'))}")


@service.command("stop")
def stop_service(folder: Folder = Path("fairray-service")) -> None:
    """Stop the service's jobs and its own processes. Its runs and records stay."""
    print("The service has stopped." if fairray.stop_service(folder) else "The service was not running.")


def await_outcome(client: "JobsClient", identity: str, *, follow: bool, as_json: bool = False) -> None:
    from fairray.cluster.ray_jobs import require_success

    outcome = client.wait(
        identity, partial(_write_log, file=sys.stderr if as_json else None) if follow else None
    )
    require_success(outcome)
    (display.json if as_json else _show)(outcome)


def _show(record: dict[str, Any]) -> None:
    print_facts({key.replace("_", " "): value for key, value in record.items()})


def _write_log(text: str, file: TextIO | None = None) -> None:
    print("\n".join(map(printable, text.split("\n"))), end="", file=file, flush=True)
