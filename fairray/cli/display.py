"""What commands print when they are done."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from fairray.cli.tables import print_facts, print_lines, print_rows, print_tables
from fairray.config.environment import ray_job_id
from fairray.errors import UserError
from fairray.evaluation.wording import describe_rows, listing, points
from fairray.report.spreadsheet import to_csv
from fairray.results import Audit, Comparison, Monitoring
from fairray.storage.files import atomically, require_new, to_json

if TYPE_CHECKING:
    from fairray.experiments.listener import Listener
    from fairray.experiments.search.conduct import SearchResult
    from fairray.storage.folder import RunFolder

Row = dict[str, Any]
JOIN_FAULTS = {
    "unmatched": "Keys that it lacks",
    "repeated": "Keys that it repeats, with the same values",
    "conflicting": "Keys that it repeats, with other values",
}


def progress() -> AbstractContextManager["Listener"]:
    from fairray.cli.progress import shown_progress

    return shown_progress()


def json(value: Any) -> None:
    print(to_json(value))


def _overview(result: Audit | Comparison) -> None:
    from fairray.report.overview import conclusions, main_tables, opening

    lines, tables = opening(result)
    if lines:
        print_lines("", *lines)
        print_tables(*tables)
        print_lines("", *conclusions(result))
    print_tables(*main_tables(result))
    if not lines:
        print_lines("", *conclusions(result))


def audit(result: Audit) -> None:
    _overview(result)
    if result.splits:
        print_lines("For another of the run's splits, give --where split=NAME.")


def comparison(result: Comparison) -> None:
    if ray_job_id() and any(of.too_few for of in (result, *(result.other_attributes or ()))):
        print_lines("", f"Verdict: {result.verdict}. Some groups are small, so this log has no figures.")
    else:
        _overview(result)
    places = (
        f"{name}: {place}" for name, place in (("Report", result.report), ("Model", result.model)) if place
    )
    print_lines("", *places, *filter(None, [result.model_rows]))


def monitoring(found: Monitoring) -> None:
    from fairray.report.tables.monitoring import monitoring_tables

    # The groups' figures stay in the folder if others read this log.
    if not ray_job_id():
        print_tables(*monitoring_tables(found).values())
        print_lines("", describe_rows(found), *found.notes, *found.reasons)
    print_lines("", "Alarm." if found.alarm else "No alarm.", f"Report: {found.report}")


def run(folder: "RunFolder") -> None:
    from fairray.evaluation.failure import run_failure
    from fairray.experiments.public import PublicFolder
    from fairray.tracking.mirror import recorded_at

    if ray_job_id():
        # Others read this log.
        folder = PublicFolder.of(folder)
        if not folder.has_figures:
            print_lines("", "There are too few subjects for this log to show a figure.")
            _places(folder, Report=folder.report_file, Model=folder.model_folder)
            return
    summary, failure, (*_, (split, metrics)) = folder.summary(), run_failure(folder), folder.metrics().items()
    made = [f"epoch {summary.selected_epoch}, chosen on validation"] * bool(summary.selected_epoch)
    if strengths := [f"{strength:g}" for strength in summary.strengths]:
        made.append(f"the last layer refitted at strength {listing(strengths)}")
    model = (", then ".join(made) or "the model as it was given") + ", on simulated data" * bool(
        summary.simulated
    )
    print_lines("", *filter(None, [failure]), f"{summary.name}: {model}")
    _overview(metrics.replace(split=split))
    print_lines(*(f"Warning: {text}" for text in summary.warnings if text != failure), "")
    _places(folder, Report=folder.report_file, Model=folder.model_folder)
    _places(folder, Predictions=folder.predictions_file, Metrics=folder.metrics_file)
    if recorded := recorded_at(folder):
        print_facts({"MLflow": "run {run_id} in {uri}".format(**recorded)})


def search(result: "SearchResult") -> None:
    from fairray.report.tables.results import trials_table

    print_tables(trials_table(result.trials))
    print_lines("", result.description)
    if result.comparison:
        comparison(result.comparison)
    folder = result.folder
    _places(folder, Search=folder.report_file, Trials=folder.trials_file, Best=folder.best_job_file)


def _places(folder: "RunFolder", **files: Path) -> None:
    print_facts({name: folder.location_of(path) for name, path in files.items()})


def export(rows: list[Row], file: Path | None, *, as_json: bool) -> None:
    text = to_json(rows) + "\n" if as_json else to_csv(rows)
    if file is None:
        print(text, end="")
        return
    try:
        require_new(file)
        with atomically(file) as scratch:
            # The byte order mark makes Excel read UTF-8.
            scratch.write_text(text, encoding="utf-8" if as_json else "utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot write {file}: {error.strerror}; make room, or choose another name") from None


def draft(path: Path, to_do: list[str]) -> None:
    print_lines(
        f"Wrote {path}.",
        *(f"To do: {task}" for task in to_do),
        f"Read its guesses, then run: fairray check {path}",
    )


def counts(found: Row) -> None:
    from fairray.report.tables.data import cohort_table

    print_tables(cohort_table(found))
    print_lines(*_remarks(found), *_detectable_gaps(found), _detectable_change(found))
    print_lines(*(f"Warning: {text}" for text in found["warnings"]))


def cache(found: Row) -> None:
    print_lines(f"{found['folder']}, up to {decimal(found['limit'])}")
    rows = [
        [name, kind["holds"], kind["entries"], decimal(kind["bytes"])]
        for name, kind in found["kinds"].items()
    ]
    print_rows(["kind", "holds", "entries", "size"], rows)


def cleared(found: Row) -> None:
    busy = f" Entries that are being written were left: {found['busy']}." if found["busy"] else ""
    print(f"Freed {decimal(found['bytes'])}.{busy}")


def _remarks(found: Row) -> Iterator[str]:
    if reasons := found["skipped"]["reasons"]:
        listed = ", ".join(f"{count:,} for a {reason}" for reason, count in reasons.items())
        yield f"Skipped, of the manifest's {found['manifest_rows']:,} rows: {listed}."
    for join in found["joins"]:
        yield f"Joined {join['table']}: {join['rows']:,} rows, of which {join['unused_rows']:,} match none."
        for kind, words in JOIN_FAULTS.items():
            if (keys := join[kind])["keys"]:
                more = keys["keys"] - len(keys["first_keys"])
                named = "; ".join(keys["first_keys"]) + f"; and {more:,} more" * bool(more)
                yield f"  {words}, in {keys['rows']:,} of the manifest's rows: {named}."
    if found["captions"]:
        yield f"{found['captions']:,} rows have no note, and are captioned from the prompts."
    yield (
        "Pixels: " + "; ".join(f"{rule} in {count:,} rows" for rule, count in found["scalings"].items()) + "."
    )
    yield (
        f"{found['distinct_texts']:,} distinct texts. {found['rows_with_a_repeated_text']:,} rows share "
        f"theirs with another; {found['test_rows_with_a_training_text']:,} test rows, with a training row."
    )
    if long := found["rows_with_over_75_words"]:
        yield f"At least {long:,} texts are too long for CLIP's 77 tokens; see data.long_texts."


def _detectable_gaps(found: Row) -> Iterator[str]:
    yield "The smallest gap that this test split would detect four times in five, in points:"
    for attribute, gaps in found["detectable_gaps"].items():
        line = gaps.get("reason") or f"{points(gaps['any_groups'])} between any two groups"
        if gaps["largest_groups"] != gaps["any_groups"]:
            line += f"; {points(gaps['largest_groups'])} between the two largest"
        yield f"  {attribute}: {line}"


def _detectable_change(found: Row) -> str:
    change = found["detectable_change"]
    if not change["folds"]:
        return (
            f"No study can show a fall in the gap by {change['attribute']}; merge its groups or add subjects."
        )
    split = f"under {points(change['split'])} points" if change["split"] else "of any size"
    advice = {"split": "The split may be enough.", "folds": "Use folds: fairray study JOB --folds 5"}
    return (
        f"A study would seldom show a fall in a rate's gap by {change['attribute']} {split} on this split, "
        f"or under {points(change['folds'])} with folds; to be likely, it takes twice that. "
        + advice[change["recommended"]]
    )
