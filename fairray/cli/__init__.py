"""The command line: each command is a thin call to a public function, imported once it runs."""

import logging
import signal
import sys

import typer

from fairray.cli import data, judging, records, training
from fairray.errors import RunError, UserError

app = typer.Typer(
    help="Fine-tune CLIP fairly on Ray, and show whether the gap fell. Start with: fairray demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (data.app, training.app, judging.app, records.app):
    app.add_typer(commands)


def main() -> None:
    logging.getLogger("fairray").handlers = [_WarningHandler()]
    # A scheduler's SIGTERM gets the same clean stop as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="fairray")
    except (UserError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: a progress bar replaces the stream while it is shown.
        print(f"Warning: {record.getMessage()}", file=sys.stderr)
