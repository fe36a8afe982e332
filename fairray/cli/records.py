"""How `runs list` and `runs show` put MLflow's records to a reader."""

from collections import Counter
from pathlib import Path
from typing import Any

from fairray.cli.tables import print_facts, print_lines, print_rows
from fairray.evaluation.wording import points, short_name
from fairray.report.tables.table import Cell, Change
from fairray.results import Estimate
from fairray.tracking.layouts import brief, is_set

Row = dict[str, Any]


def print_list(rows: list[Row], sort: str | None, hidden: int) -> None:
    runs, extra = list(map(brief, rows)), [sort] if sort and sort not in ("name", "status", "started") else []
    names = Counter(run["name"] for run in runs)
    measures = [_measure(run) for run in runs]
    several = len(set(filter(None, measures))) > 1
    cells = [
        [
            run["id"][:8],
            f"{run['name']} ({_nearby(run['folder'])})"
            if names[run["name"]] > 1 and run["folder"]
            else run["name"],
            *(run["started"][:16].replace("T", " "), _outcome(run), run["judged_on"] or ""),
            *[measure] * several,
            *(_short(run["lambda"]), _figure(run, "gap"), _figure(run, "metric")),
            *(_short(row.get(column)) for column in extra),
        ]
        for row, run, measure in zip(rows, runs, measures, strict=True)
    ]
    words = ["id", "name", "started (UTC)", "outcome", "on", *["measures"] * several]
    figures = next((_titles(run) for run in runs if run["judged_on"] and not several), ("gap", "overall"))
    print_rows([*words, "lambda", *figures, *extra], cells)
    notes = ["Figures are in points; a pair goes from the control to the candidate."] * bool(runs)
    notes += [f"--all adds the {hidden:,} runs inside studies and searches."] * bool(hidden)
    print(*notes)


def print_record(row: Row) -> None:
    run = brief(row)
    print_lines(f"{run['name']}: {run['kind'] or 'run'}, {_outcome(run)}", "")
    if run["judged_on"]:
        header = ["control", "candidate", "change"] if _is_compared(run) else ["value"]
        figures = [
            [title, *_cells(run, figure)]
            for title, figure in zip(_titles(run), ("gap", "metric"), strict=True)
        ]
        floor = Estimate(run["gap_floor"])
        figures.insert(1, ["  its noise floor", *([None, floor, None] if _is_compared(run) else [floor])])
        print_rows([f"{run['judged_on']}, in points", *header], figures)
        print("Intervals are 95%.", end="\n\n")
    # A run's description holds its warnings; an unfinished study's may state an earlier verdict.
    if row["description"] and (run["judged_on"] or run["kind"] in ("run", "monitoring")):
        print_lines(*row["description"].split("\n\n"), "")
    print_facts(_facts(row))
    print_lines("", f"--all shows all {len(row):,} keys.")


def print_all(row: Row) -> None:
    print_rows(["key", "value"], [[key, str(value)] for key, value in row.items()])


def _facts(row: Row) -> Row:
    def stated(*keys: str) -> str:
        return ", ".join(f"{key.rpartition('.')[2]} {row[key]}" for key in keys if is_set(row, key))

    facts = {
        "Id": row["id"],
        "Started": row["started"],
        "User": row.get("user"),
        "Folder": row.get("folder"),
        "Part of": row["parent"],
        "Runs": len(row["children"]),
        "Data": row.get("data.manifest"),
        "Model": stated("model.name", "model.pretrained", "model.image_tower", "model.text_tower"),
        "Fairness": stated("fairness.method", "fairness.lambda", "fairness.epsilon", "fairness.max_loss"),
        "Training": stated("train.epochs", "train.batch_size", "train.learning_rate", "train.seed"),
        "Threshold": _short(row.get("validation/threshold", row.get("test/threshold"))),
        "Artifacts": ", ".join(row["artifacts"]),
    }
    return {key: value for key, value in facts.items() if value}


def _outcome(run: Row) -> str:
    if not run["verdict"]:
        return run["status"] + ", no winner" * (run["kind"] == "search" and run["status"] == "finished")
    return (
        run["verdict"] + " (one seed)" * (run["seeds"] == 1) + ", but fails elsewhere" * bool(run["failure"])
    )


def _is_compared(run: Row) -> bool:
    return bool(run["verdict"])


def _titles(run: Row) -> tuple[str, str]:
    return f"{short_name(run['gap_name'])} by {run['attribute']}", short_name(run["metric_name"])


def _measure(run: Row) -> str:
    return "; ".join(_titles(run)) if run["judged_on"] else ""


def _figure(run: Row, name: str) -> str:
    before = f"{points(run[f'{name}_control'])} to " * _is_compared(run)
    return before + points(run[name]) if run["judged_on"] else ""


def _cells(run: Row, name: str) -> list[Cell]:
    key = f"{name}_change" if _is_compared(run) else name
    interval = None if run[f"{key}_low"] is None else [run[f"{key}_low"], run[f"{key}_high"]]
    if not _is_compared(run):
        return [Estimate(run[key], interval)]
    return [Estimate(run[f"{name}_control"]), Estimate(run[name]), Change(run[key], interval)]


def _short(value: Any) -> str:
    try:
        return f"{float(value):.4g}"
    except (TypeError, ValueError):
        return "" if value is None else str(value)


def _nearby(folder: str) -> str:
    return str(Path(folder).relative_to(Path.cwd())) if Path(folder).is_relative_to(Path.cwd()) else folder
