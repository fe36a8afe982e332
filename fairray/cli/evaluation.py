"""Commands that judge predictions and finished models, and put a model to work."""

import csv
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option, Typer

import fairray
from fairray.cli import display
from fairray.cli.options import (
    AllRows,
    AsJson,
    Device,
    Group,
    Images,
    JobFile,
    Local,
    ModelName,
    Out,
    Prompts,
    Settings,
    Sheet,
    Store,
    Workers,
    examples,
    prompts_in,
)
from fairray.config.environment import ray_job_id
from fairray.errors import UserError, quoted
from fairray.storage.locations import new_file

app = Typer()
RUNS_HELP = "A run's folder, several joined by commas, a folder that holds a run for each seed, or a table."
Subject = Annotated[str | None, Option(metavar="COLUMN", help="Rows that are resampled together.")]
Positive = Annotated[str | None, Option(metavar="CLASS", help="What a high score stands for.")]
Bins = Annotated[list[str] | None, Option(metavar="COLUMN=EDGES", help="As in age=50,60,70.")]
Where = Annotated[list[str] | None, Option(metavar="COLUMN=VALUE", help="As in split=test.")]
Findings = Annotated[
    list[str] | None,
    Option(
        "--finding",
        metavar="NAME[=THRESHOLD]",
        help="One of several. --label and --score then name its columns, as in 'p_{finding}'.",
    ),
]
Maps = Annotated[
    list[str] | None,
    Option("--map", metavar="COLUMN:GROUP=VALUES", help="As in 'race:Asian=Chinese,Korean'."),
]
Missing = Annotated[
    list[str] | None, Option("--missing", metavar="VALUE", help="A further cell that means missing.")
]
Uncertain = Annotated[str | None, Option(metavar="AS", help="A label of -1: negative, positive or left_out.")]
Unmentioned = Annotated[str | None, Option(metavar="AS", help="A blank label, likewise.")]


@app.command(
    epilog=examples(
        "compare runs/control runs/fair",
        "compare runs/odir-study/control runs/odir-study/candidate",
        "compare old.csv new.csv --key scan --label ill --score risk --attribute sex",
    )
)
def compare(
    context: Context,
    control: Annotated[str, Argument(metavar="CONTROL", help=RUNS_HELP)],
    fair: Annotated[str, Argument(metavar="FAIR", help="The candidate, likewise.")],
    split: Annotated[str, Option(help="test, or validation while you iterate.")] = "test",
    out: Out = None,
    as_json: AsJson = False,
    key: Annotated[str | None, Option(metavar="COLUMN", help="For tables: what matches their rows.")] = None,
    label: Annotated[str | None, Option(metavar="COLUMN", help="The true class.")] = None,
    score: Annotated[str | None, Option(metavar="COLUMN", help="The score, as for audit.")] = None,
    attribute: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="The groups. Repeat it to judge several.")
    ] = None,
    subject: Subject = None,
    threshold: Annotated[
        list[str] | None, Option(help="As for audit. Give a number twice for one each.")
    ] = None,
    positive: Positive = None,
    bins: Bins = None,
    where: Where = None,
    sheet: Sheet = None,
    findings: Findings = None,
    maps: Maps = None,
    missing_values: Missing = None,
    uncertain: Uncertain = None,
    unmentioned: Unmentioned = None,
    gap: Annotated[str | None, Option(help="eodds (the default), dpd or auc_gap.")] = None,
    margin: Annotated[float | None, Option(help="What may be lost overall; by default 0.02.")] = None,
    group_margin: Annotated[
        float | None, Option(help="What a group's AUC may lose; by default 0.01.")
    ] = None,
    miss_cost: Annotated[float | None, Option(help="The false alarms that are as bad as one miss.")] = None,
    require: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="As in sensitivity=0.9 or gap=0.05.")
    ] = None,
    site: Annotated[str | None, Option(metavar="COLUMN", help="Also give figures within each site.")] = None,
    case_mix: Annotated[str | None, Option(metavar="COLUMN", help="Such as the diagnosis.")] = None,
) -> None:
    """Give the verdict on finished runs, or on two tables of any models' scores.

    The options from --key on are for tables: runs are judged on the terms that their jobs stated.
    """
    if len(threshold or []) > 2:
        raise UserError(
            "give --threshold once for both models, or twice: the control's, then the candidate's"
        )
    terms = "attribute", "gap", "margin", "group_margin", "miss_cost", "site", "case_mix"
    given = _reading(context) | _given(context, "key", *terms)
    if require:
        given["requirements"] = _pairs(require)
    if threshold or findings:
        given["threshold"] = tuple(
            _thresholds(findings, threshold[end] if threshold else None) for end in (0, -1)
        )
    if not given:
        arms = ([arm] if Path(arm).exists() else arm.split(",") for arm in (control, fair))
        result = fairray.compare(*arms, split=split, out=out)
    elif not (key and label and score and attribute) or out or split != "test":
        raise UserError(
            "two tables are compared with --key, --label, --score and --attribute, and without --out and "
            "--split; runs take none of the tables' options"
        )
    else:
        with display.progress() as listener:
            result = fairray.compare_tables(control, fair, **given, listener=listener)
    (display.json if as_json else display.comparison)(result)


@app.command(
    context_settings={"allow_extra_args": True},
    epilog=examples(
        "audit scores.csv --label ill --score risk --attribute sex site",
        "audit runs/odir --label label --score score --attribute 'age & sex'",
        "audit scores.csv --finding Edema --finding Mass=0.2 --label '{finding}' --score p --attribute sex",
    ),
)
def audit(
    context: Context,
    table: Annotated[Path, Argument(metavar="TABLE", help="A table with a row for each prediction.")],
    label: Annotated[str, Option(metavar="COLUMN", help="The true class.")],
    score: Annotated[
        str, Option(metavar="COLUMN", help="The score; for 3+ classes, the columns COLUMN_CLASS.")
    ],
    attribute: Annotated[
        list[str], Option(metavar="COLUMN...", help="Groups; 'age & sex' is an intersection.")
    ],
    subject: Subject = None,
    threshold: Annotated[
        str | None,
        Option(
            help="Scores above it are selected; by default a run's own, or 0.5. "
            "sensitivity=0.9 or specificity=0.9 fits it on the validation rows."
        ),
    ] = None,
    positive: Positive = None,
    bins: Bins = None,
    where: Where = None,
    sheet: Sheet = None,
    findings: Findings = None,
    maps: Maps = None,
    missing_values: Missing = None,
    uncertain: Uncertain = None,
    unmentioned: Unmentioned = None,
    resamples: Annotated[int, Option(min=0, max=100_000, help="For intervals and noise floors.")] = 1000,
    as_json: AsJson = False,
) -> None:
    """Measure the gaps in any model's predictions. Each gets an interval and a noise floor.

    A run's folder is read with that run's threshold, positive class, subjects and order of groups.
    """
    attributes, thresholds = [*attribute, *context.args], _thresholds(findings, threshold)
    result = fairray.audit(
        table, attributes=attributes, threshold=thresholds, resamples=resamples, **_reading(context)
    )
    (display.json if as_json else display.audit)(result)


@app.command(
    epilog=examples("evaluate runs/odir other-site.yaml --all-rows", "evaluate ViT-B-32:openai job.yaml")
)
def evaluate(
    model: ModelName,
    job: JobFile,
    all_rows: AllRows = False,
    out: Out = None,
    settings: Settings = None,
    as_json: AsJson = False,
    local: Local = False,
) -> None:
    """Score a job's data with a model, without training. Given a study, judge its two arms there.

    If the job has the model's classes, the model keeps its head and its threshold, unless the job states
    another threshold.
    """
    loaded = fairray.load_job(job, settings or [])
    with display.progress() as listener:
        folder = fairray.evaluate(model, loaded, out, all_rows=all_rows, local=local, listener=listener)
    if folder.comparison_file.exists():
        (display.json if as_json else display.comparison)(folder.comparison())
    elif as_json:
        display.json(folder.metrics())
    else:
        display.run(folder)


@app.command(epilog=examples("report runs/odir-study --export paper"))
def report(
    folder: Annotated[str, Argument(metavar="FOLDER", help="A finished run, study, search or evaluation.")],
    export: Annotated[str, Option(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Write tables, plots and methods for a paper: as CSV, LaTeX, Word, PDF, SVG and PNG."""
    out = fairray.export_report(folder, export)
    print(f"Wrote {out}: report.docx, report.tex, methods.txt, tables/ and plots/.")
    print("The last table, tables/checklist.csv, says what you must still supply.")


def _given(context: Context, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := context.params[name]) not in (None, (), [])}


def _reading(context: Context) -> dict[str, Any]:
    """The options on how to read a table, which `audit` and `compare` share, as Python takes them."""
    parsers: dict[str, Any] = {
        "bins": _edges,
        "where": _pairs,
        "findings": _names,
        "maps": _maps,
        "missing_values": list,
    }
    parsed = {name: parsers[name](value) for name, value in _given(context, *parsers).items()}
    return parsed | _given(
        context, "label", "score", "subject", "positive", "sheet", "uncertain", "unmentioned"
    )


def _edges(bins: list[str]) -> dict[str, list[float]]:
    try:
        return {column: list(map(float, text.split(","))) for column, text in _pairs(bins).items()}
    except ValueError:
        raise UserError("--bins takes a column and numbers, as in --bins age=50,60,70") from None


def _maps(given: list[str]) -> dict[str, dict[str, list[str]]]:
    maps: dict[str, dict[str, list[str]]] = {}
    for text in given:
        if not (found := re.fullmatch(r"(.+?):(.+?)=(.+)", text)):
            raise UserError(f"--map {text!r} should be COLUMN:GROUP=VALUE,VALUE")
        maps.setdefault(found[1], {}).setdefault(found[2], []).extend(next(csv.reader([found[3]])))
    return maps


def _names(findings: list[str] | None) -> list[str]:
    return [text.partition("=")[0] for text in findings or []]


def _threshold(text: str) -> float | str:
    return text if "=" in text else float(text)


def _thresholds(findings: list[str] | None, given: str | None) -> float | str | dict[str, float | str] | None:
    try:
        usual = None if given is None else _threshold(given)
    except ValueError:
        raise UserError("--threshold takes a number, or a rate to reach, as in sensitivity=0.9") from None
    try:
        own = {
            name: _threshold(text) for name, text in _pairs([f for f in findings or [] if "=" in f]).items()
        }
    except ValueError:
        raise UserError("--finding takes a name, or a name and its threshold, as in Edema=0.2") from None
    return ({} if usual is None else dict.fromkeys(_names(findings), usual)) | own if own else usual


def _pairs(given: list[str]) -> dict[str, str]:
    if lacking := [text for text in given if "=" not in text]:
        raise UserError(f"{lacking[0]!r} should be COLUMN=VALUE")
    return dict(text.split("=", 1) for text in given)


@app.command(epilog=examples("predict runs/odir scans/ one-more.dcm --out scores.csv"))
def predict(
    model: ModelName,
    images: Images,
    prompt: Prompts = None,
    group: Group = None,
    out: Annotated[
        str | None, Option(metavar="FILE", help="A new file, or its URI; by default standard output.")
    ] = None,
    workers: Workers = 1,
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Score images, as CSV. It needs no labels, and no demographics but for thresholds by group.

    The threshold goes to standard error. An image unlike the model's own is predicted as (unfamiliar). A file
    that cannot be read keeps its row, with the reason under problem, and the exit status is then 2. With
    --prompt, a refitted head is not used, nothing is flagged, and the threshold is 0.5.
    """
    if ray_job_id() and not out:
        raise UserError("others read a Ray job's log, so the scores need a file; give --out")
    with new_file(out) if out else nullcontext() as file:
        with display.progress() as listener:
            table = fairray.predict(
                model,
                images,
                prompts=prompts_in(prompt),
                device=device,
                group=group,
                workers=workers,
                listener=listener,
            )
        display.export(
            table.astype(object).where(table.notna(), None).to_dict("records"), file, as_json=as_json
        )
    if len(unread := table.dropna(subset="problem")):
        first = unread.iloc[0]
        example = f"{quoted(first.image)}: {first.problem}"
        raise UserError(f"{len(unread):,} of {len(table):,} files have no score, such as {example}")


@app.command(epilog=examples("register runs/odir fundus"))
def register(
    run: Annotated[str, Argument(metavar="RUN", help="A finished run's or study's folder.")],
    name: Annotated[str, Argument(metavar="NAME", help="The model's name in MLflow's registry.")],
    uri: Store = None,
) -> None:
    """Copy a run's or a study's model to MLflow's registry, as a new version."""
    print(fairray.register(run, name, uri))
