"""The command line: each command is a thin call to a public function, imported once it runs."""

import logging
import signal
import sys
from typing import Annotated

import typer

import fairray
from fairray.cli import cluster, evaluation, handover, submission, tracking, training
from fairray.cli.encoding import use_utf8
from fairray.cli.options import examples
from fairray.cluster.environment import set_up_process
from fairray.errors import RunError, UserError, shown
from fairray.storage.files import enough_space
from fairray.storage.private_log import private_log, public_stderr

app = typer.Typer(
    help="Fine-tune CLIP fairly on Ray, and show whether the gap fell.",
    epilog=examples("demo", "init table.csv", "check job.yaml", "study job.yaml", "train --help"),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (each for of in (training, evaluation, handover) for each in of.app.registered_commands):
    command.callback = command.callback and private_log()(command.callback)
for commands in (training.app, evaluation.app, handover.app, cluster.app, tracking.app):
    app.add_typer(commands)
app.add_typer(submission.app, name="submit")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fairray {fairray.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    use_utf8()
    set_up_process()
    logging.getLogger("fairray").handlers = [_LineHandler()]
    logging.getLogger("fairray").setLevel(logging.INFO)
    logging.getLogger("fairray").propagate = False
    # A scheduler's SIGTERM gets the same clean stop as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with enough_space():
            app(prog_name="fairray")
    except (UserError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)


class _LineHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: a progress bar replaces the stream while it is shown.
        stream = public_stderr() or sys.stderr
        print("Warning: " * (record.levelno > logging.INFO) + shown(record.getMessage()), file=stream)
