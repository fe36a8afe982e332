"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

JobFile = Annotated[Path, Argument(metavar="JOB", help="The job file.")]
ModelName = Annotated[str, Argument(metavar="MODEL", help="A run or model folder, ORG/NAME, or NAME:TAG.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a key, as in --set fairness.lambda=0."),
]
Out = Annotated[
    str | None,
    Option(metavar="DIR", help="The output folder, or an s3:// or gs:// URI; by default in ./runs."),
]
Local = Annotated[bool, Option("--local", help="Train in this process, without Ray.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else, to standard output.")]
Sheet = Annotated[str | None, Option(metavar="NAME", help="The sheet, if a workbook has several.")]
Store = Annotated[
    str | None,
    Option("--uri", help="The MLflow store; by default MLFLOW_TRACKING_URI, else ./runs/mlflow.db."),
]


def examples(*commands: str) -> str:
    """The end of a command's help. After a backspace, lines are not wrapped."""
    return "\b\nExamples:\n" + "\n".join(f"  fairray {command}" for command in commands)
