"""Commands that look at the data and load no model."""

from typer import Typer

import fairray
from fairray.cli import display
from fairray.cli.options import AsJson, JobFile, Settings

app = Typer()


@app.command()
def check(job: JobFile, settings: Settings = None, as_json: AsJson = False) -> None:
    """Validate a job and its data, and count the rows. Loads no model."""
    loaded = fairray.load_job(job, settings or [])
    (display.json if as_json else display.counts)(fairray.check(loaded))
