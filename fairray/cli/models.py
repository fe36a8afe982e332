"""Commands that put a finished model to work."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import fairray
from fairray.cli import display
from fairray.cli.options import AsJson, ModelName, Store, examples
from fairray.errors import UserError

app = Typer()


@app.command(epilog=examples("predict runs/odir scans/ one-more.dcm --out scores.csv"))
def predict(
    model: ModelName,
    images: Annotated[list[Path], Argument(metavar="IMAGE...", help="Files, or folders of them.")],
    prompt: Annotated[
        list[str] | None, Option(metavar="CLASS=TEXT", help="In place of the model's own; the positive last.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A new file; by default standard output.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score images, as CSV. It needs no labels and no demographics."""
    prompts: dict[str, list[str]] = {}
    for given in prompt or []:
        name, _, text = given.partition("=")
        if not (name and text):
            raise UserError(f"--prompt {given!r} should be CLASS=TEXT")
        prompts.setdefault(name, []).append(text)
    if out and (out.exists() or not out.parent.is_dir()):
        raise UserError(f"cannot write {out}: it exists, or its folder does not; choose another name")
    table = fairray.predict(model, images, prompts=prompts)
    display.export(table.astype(object).where(table.notna(), None).to_dict("records"), out, as_json=as_json)
    if len(unread := table.dropna(subset="problem")):
        first = unread.iloc[0]
        raise UserError(
            f"{len(unread):,} of {len(table):,} files have no score, such as {first.image}: {first.problem}"
        )


@app.command(epilog=examples("register runs/odir fundus"))
def register(
    run: Annotated[str, Argument(metavar="RUN", help="A finished run's folder.")],
    name: Annotated[str, Argument(metavar="NAME", help="The model's name in MLflow's registry.")],
    uri: Store = None,
) -> None:
    """Copy a run's model to MLflow's registry, as a new version."""
    print(fairray.register(run, name, uri))
