"""The command line: each command is a thin call to a public function, imported once it runs."""

import logging
import signal
import sys

import typer

from fairray.cli import cluster, data, judging, records, training
from fairray.errors import RunError, UserError
from fairray.runtime.environment import restore_home

app = typer.Typer(
    help="Fine-tune CLIP fairly on Ray, and show whether the gap fell. Start with: fairray demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (data.app, training.app, judging.app, cluster.app, records.app):
    app.add_typer(commands)


def main() -> None:
    restore_home()
    logging.getLogger("fairray").handlers = [_LineHandler()]
    logging.getLogger("fairray").setLevel(logging.INFO)
    logging.getLogger("fairray").propagate = False
    # A scheduler's SIGTERM gets the same clean stop as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="fairray")
    except (UserError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)


class _LineHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: a progress bar replaces the stream while it is shown.
        print("Warning: " * (record.levelno > logging.INFO) + record.getMessage(), file=sys.stderr)
