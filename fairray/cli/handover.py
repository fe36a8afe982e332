"""Commands that put a finished model into other hands, and keep watch over it there."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

import fairray
from fairray.cli import display
from fairray.cli.options import AsJson, JobFile, Out, Settings, examples

app = Typer()
# 1 is a command that failed, and 2 a mistake in its input.
ALARM_STATUS = 3
OwnModel = Annotated[str, Argument(metavar="MODEL", help="A study, run or model folder.")]


@app.command(epilog=examples("mistakes runs/odir-study"))
def mistakes(
    folder: Annotated[str, Argument(metavar="FOLDER", help="A finished run, study or evaluation.")],
    settings: Settings = None,
) -> None:
    """Show the worst misses and false alarms by group, and the decisions that the fair model changed.

    The page holds patients' images. It is written to the folder's private/, and goes nowhere else.
    """
    with display.progress() as listener:
        page = fairray.show_mistakes(folder, overrides=settings or [], listener=listener)
    print(f"Wrote {page}. It shows patients' images.")


@app.command(epilog=examples("export runs/odir-study --format onnx --out fundus.onnx"))
def export(
    model: OwnModel,
    format: Annotated[str, Option(help="Only onnx.")] = "onnx",
    out: Annotated[Path, Option(metavar="FILE", help="A new file.")] = Path("model.onnx"),
) -> None:
    """Write a model as one file, from pixels to scores and decisions, that needs only onnxruntime."""
    file = fairray.export(model, out, format=format)
    print(f"Wrote {file}. Its description, and the model's card, say how to call it.")


@app.command(
    epilog=examples(
        "monitor runs/odir-study march/", "monitor runs/odir-study march.csv --set data.images=march/"
    )
)
def monitor(
    model: OwnModel,
    new: Annotated[
        str,
        Argument(metavar="NEW", help="A folder or archive of images, a table like the study's, or a job."),
    ],
    out: Out = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Compare new images with those that a model was fitted on. The exit status is 3 after an alarm.

    A table may lack the label, the groups and the subject. With labels, the requirements are checked too.
    """
    with display.progress() as listener:
        found = fairray.monitor(model, new, out, overrides=settings or [], listener=listener)
    (display.json if as_json else display.monitoring)(found)
    if found.alarm:
        raise Exit(ALARM_STATUS)


@app.command(epilog=examples("adapt runs/odir-study other-site.yaml --rows 200 --out runs/adapted"))
def adapt(
    model: OwnModel,
    job: JobFile,
    rows: Annotated[
        int | None,
        Option(
            help="The labelled rows to fit on, as whole subjects; by default all but the job's test split."
        ),
    ] = None,
    out: Out = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Fit a model's head again at a new site, and judge it beside the old one on that site's other rows.

    The towers stay as they are. The output folder then stands for the adapted model.
    """
    loaded = fairray.load_job(job, settings or [])
    with display.progress() as listener:
        result = fairray.adapt(model, loaded, out, rows=rows, listener=listener)
    (display.json if as_json else display.comparison)(result)
