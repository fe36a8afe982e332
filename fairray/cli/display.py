"""What commands print when they are done."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fairray.cli.tables import console, estimate, points, printable, table, trial_table
from fairray.errors import UserError
from fairray.files import to_json
from fairray.spreadsheet import to_csv

if TYPE_CHECKING:
    from fairray.folder import RunFolder
    from fairray.run.listener import Listener
    from fairray.search.conclusion import SearchResult

Record = dict[str, Any]
LABELS = {
    "auc": "AUC",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "balanced_accuracy": "balanced accuracy",
    "worst_auc": "worst group's AUC",
    "es_auc": "ES-AUC",
    "eodds": "EOdds",
    "dpd": "DPD",
    "auc_gap": "AUC gap",
    "recall": "recall",
    "recall_at_1": "recall at 1",
    "worst_recall": "worst group's recall",
    "recall_gap": "recall gap",
}


@contextmanager
def progress() -> Iterator["Listener"]:
    from fairray.cli.progress import shown_progress

    with shown_progress() as listener:
        yield listener


def json(value: Any) -> None:
    print(to_json(value))


def audit(figures: Record) -> None:
    labelled = bool(figures["classes"])
    columns = ("auc", "sensitivity", "specificity") if labelled else ("recall", "recall_at_1")
    gaps = ("eodds", "dpd", "es_auc") if labelled else ("recall_gap",)
    for attribute, record in figures["attributes"].items():
        groups = [*record["groups"].items(), ("(all rows)", figures)]
        rows = [
            [name, group["count"], estimate(group, columns[0]), *(points(group.get(c)) for c in columns[1:])]
            for name, group in groups
        ]
        if record["missing"]:
            rows.insert(-1, ["(missing)", record["missing"]])
        _lines("")
        console().print(table([attribute, "rows", *(LABELS[column] for column in columns)], rows))
        _lines(*(_gap_line(record, gap) for gap in gaps))
    threshold = "" if figures["threshold"] is None else f" Threshold: {figures['threshold']:.4g}."
    _lines("", f"Figures are in points of 100, with 95% intervals; n/a cannot be estimated.{threshold}")


def run(folder: "RunFolder") -> None:
    summary, (split, figures) = folder.summary(), list(folder.metrics().items())[-1]
    epoch = summary["selected_epoch"]
    chosen = f"epoch {epoch}, chosen on validation" if epoch else "the model as it was given"
    _lines(
        "", f"{summary['name']}: {chosen}, on the {split} split" + " of simulated data" * summary["simulated"]
    )
    audit(figures)
    _lines(*(f"Warning: {text}" for text in summary["warnings"]), "")
    places = {
        "Report": folder.report_file,
        "Model": folder.model_folder,
        "Predictions": folder.predictions_file,
    }
    _lines(
        *(
            f"{name + ':':13}{folder.location_of(path)}"
            for name, path in (places | {"Metrics": folder.metrics_file}).items()
        )
    )
    if folder.tracking_file.exists():
        from fairray.tracking.mirror import recorded_at

        _lines("{:13}run {run_id} in {uri}".format("MLflow:", **recorded_at(folder)))


def comparison(result: Record) -> None:
    arms = (result["control"], result["candidate"], result["change"])

    def row(name: str, records: tuple[Record, ...], key: str) -> list[str]:
        return [
            name,
            points(records[0].get(key)),
            points(records[1].get(key)),
            estimate(records[2], key, "+"),
        ]

    labelled = bool(result["classes"])
    floors = [points((arm.get("gap_floor") or {}).get("mean")) for arm in arms[:2]]
    rows = [
        row(f"{LABELS[result['gap']]} by {result['attribute']}", arms, "gap"),
        ["  its noise floor", *floors],
    ]
    overall = ("auc", "balanced_accuracy", "worst_auc") if labelled else ("recall", "worst_recall")
    rows += [row(LABELS[key], arms, key) for key in overall]
    for key in ("auc", "sensitivity") if labelled else ("recall",):
        for group in result["counts"]:
            rows.append(
                row(f"{LABELS[key]}: {group}", tuple(arm["groups"].get(group, {}) for arm in arms), key)
            )
    _lines("")
    console().print(
        table([f"{result['split']} split, in points", "control", "fair", "change (95% interval)"], rows)
    )
    _lines(
        "",
        f"Verdict: {result['verdict']}. {result['reason']}",
        *(f"Note: {text}" for text in result["caveats"]),
    )
    _lines("", *(f"{key.title()}: {result[key]}" for key in ("report", "model") if key in result))


def search(result: "SearchResult") -> None:
    _lines("", "Trials, on the validation split, in points")
    console().print(trial_table(result.trials))
    _lines("", result.description)
    if result.comparison:
        comparison(result.comparison)
    folder = result.folder
    for name, path in (
        ("The trials' report", folder.report_file),
        ("Their table", folder.trials_file),
        ("Best job", folder.best_job_file),
    ):
        _lines(f"{name}: {folder.location_of(path)}")


def runs(rows: list[Record], sort: str | None) -> None:
    def gap(row: Record) -> str:
        from fairray.tracking.keys import safe_name

        return points(
            row.get(
                f"validation/{safe_name(row.get('comparison.attribute', ''))}/{row.get('comparison.gap')}"
            )
        )

    extra = [sort] if sort and sort not in ("name", "status", "started") else []
    cells = [
        [
            *(row["id"][:8], row["name"], row["status"], row["started"][:16].replace("T", " ")),
            *(_short(row.get("fairness.lambda")), points(row.get("validation/auc")), gap(row)),
            *(_short(row.get(column)) for column in extra),
        ]
        for row in rows
    ]
    header = ["id", "name", "status", "started (UTC)", "lambda", "validation AUC", "validation gap", *extra]
    console().print(table(header, cells, text_columns=4))


def record(row: Record) -> None:
    console().print(table(["key", "value"], row.items(), text_columns=2))


def export(rows: list[Record], file: Path | None, *, as_json: bool) -> None:
    text = to_json(rows) + "\n" if as_json else to_csv(rows)
    if file is None:
        print(text, end="")
        return
    try:
        # The byte order mark makes Excel read UTF-8.
        with file.open("x", encoding="utf-8" if as_json else "utf-8-sig") as opened:
            opened.write(text)
    except OSError as error:
        raise UserError(f"cannot write {file}: {error.strerror}; choose another name") from None


def _gap_line(record: Record, key: str) -> str:
    if record.get(key) is None:
        return f"  {LABELS[key]}: {record.get(f'{key}_reason', 'n/a')}"
    line = f"  {LABELS[key]} {estimate(record, key)}"
    if floor := record.get(f"{key}_floor"):
        line += f"; equal groups would show {points(floor['mean'])}, and up to {points(floor['p95'])}"
    if left_out := record.get(f"{key}_left_out"):
        line += f"; not covered in full: {', '.join(left_out)}"
    return line


def _short(value: Any) -> str:
    try:
        return f"{float(value):.4g}"
    except (TypeError, ValueError):
        return "" if value is None else str(value)


def _lines(*lines: str) -> None:
    for line in lines:
        print(printable(line))
