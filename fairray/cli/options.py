"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from fairray.errors import UserError

JobFile = Annotated[Path, Argument(metavar="JOB", help="The job file.")]
ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A study, run or model folder, ORG/NAME, or NAME:TAG.")
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a key, as in --set fairness.lambda=0."),
]
Out = Annotated[
    str | None,
    Option(metavar="DIR", help="The output folder, or an s3:// or gs:// URI; by default in ./runs."),
]
Local = Annotated[bool, Option("--local", help="Work in this process, without Ray.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else, to standard output.")]
Sheet = Annotated[str | None, Option(metavar="NAME", help="The sheet, if a workbook has several.")]
Store = Annotated[
    str | None,
    Option("--uri", help="The MLflow store; by default MLFLOW_TRACKING_URI, else ./runs/mlflow.db."),
]
Control = Annotated[
    Path | None, Option(metavar="JOB", help="The control's job; by default this one at lambda 0.")
]
ControlSettings = Annotated[
    list[str] | None, Option("--control-set", metavar="KEY=VALUE", help="Change a key of the control alone.")
]
Folds = Annotated[int | None, Option(metavar="N", help="Test every row once, in N folds.")]
FoldsBy = Annotated[str | None, Option(metavar="COLUMN", help="Leave out one site at a time.")]
AllRows = Annotated[bool, Option("--all-rows", help="Treat every row as a test row.")]
Images = Annotated[
    list[str], Argument(metavar="IMAGE...", help="Files, folders, archives or patterns, or their URIs.")
]
Prompts = Annotated[
    list[str] | None, Option(metavar="CLASS=TEXT", help="In place of the model's own; the positive last.")
]
Group = Annotated[
    str | None, Option(metavar="NAME", help="The images' group, for a model with thresholds by group.")
]
Workers = Annotated[int, Option(min=1, metavar="N", help="Ray workers to spread the images over.")]
Device = Annotated[Literal["cpu", "cuda"], Option(metavar="cpu|cuda", help="Each worker's.")]


def prompts_in(given: Prompts) -> dict[str, list[str]]:
    prompts: dict[str, list[str]] = {}
    for pair in given or []:
        name, _, text = pair.partition("=")
        if not (name and text):
            raise UserError(f"--prompt {pair!r} should be CLASS=TEXT")
        prompts.setdefault(name, []).append(text)
    return prompts


def control_settings_of(control: Control, settings: Settings, own: ControlSettings) -> list[str]:
    """What is set in the job of a study's control, which is the candidate's file if `control` is None."""
    from fairray.config.schema import CONTROL

    shared = [each for each in settings or [] if not (control and each.lstrip().startswith("fairness"))]
    unpenalised = [] if control else [f"{key}={value}" for key, value in CONTROL.items()]
    return [*shared, *unpenalised, *(own or [])]


def examples(*commands: str) -> str:
    """The end of a command's help. After a backspace, lines are not wrapped."""
    return "\b\nExamples:\n" + "\n".join(f"  fairray {command}" for command in commands)
