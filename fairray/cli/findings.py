"""What `init`, `check` and `cache` print."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from fairray.cli.tables import console, points, printable, table

Record = dict[str, Any]


def draft(path: Path, to_do: list[str]) -> None:
    lines = [f"Wrote {path}.", *(f"To do: {each}" for each in to_do)]
    print(*map(printable, lines), f"Read its guesses, then run: fairray check {path}", sep="\n")


def counts(found: Record) -> None:
    parts = {"used" if found["skipped"]["rows"] else "all": found, **found["splits"]}
    if found["skipped"]["rows"]:
        parts["skipped"] = found["skipped"]
    rows = [[name, "", *(part[name] for part in parts.values())] for name in ("rows", "subjects")]
    columns = [("label", [part["labels"] for part in parts.values()])]
    columns += [(name, [part["attributes"][name] for part in parts.values()]) for name in found["attributes"]]
    for title, by_part in columns:
        names = dict.fromkeys(name for each in by_part for name in each)
        rows += [[title, name, *(each.get(name, 0) for each in by_part)] for name in names]
    console().print(table(["", "", *parts], rows, text_columns=2))
    warnings = (f"Warning: {text}" for text in found["warnings"])
    print("", *map(printable, [*_remarks(found), *_detectable_gaps(found), *warnings]), sep="\n")


def cache(found: Record) -> None:
    rows = [[name, of["holds"], of["entries"], decimal(of["bytes"])] for name, of in found["kinds"].items()]
    print(printable(found["folder"]))
    console().print(table(["kind", "holds", "entries", "size"], rows, text_columns=2))


def cleared(found: Record) -> None:
    busy = f" Entries that are being written were left: {found['busy']}." if found["busy"] else ""
    print(f"Freed {decimal(found['bytes'])}.{busy}")


def _remarks(found: Record) -> Iterator[str]:
    if reasons := found["skipped"]["reasons"]:
        listed = ", ".join(f"{count:,} for a {reason}" for reason, count in reasons.items())
        yield f"Skipped, of the manifest's {found['manifest_rows']:,} rows: {listed}."
    yield (
        "Pixels: " + "; ".join(f"{rule} in {count:,} rows" for rule, count in found["scalings"].items()) + "."
    )
    yield (
        f"{found['distinct_texts']:,} distinct texts. {found['rows_with_a_repeated_text']:,} rows share "
        f"theirs with another; {found['test_rows_with_a_training_text']:,} test rows, with a training row."
    )
    if long := found["rows_with_over_75_words"]:
        yield f"At least {long:,} texts are too long for CLIP's 77 tokens; see data.long_texts."


def _detectable_gaps(found: Record) -> Iterator[str]:
    yield "The smallest gap that this test split would detect four times in five, in points:"
    for attribute, gaps in found["detectable_gaps"].items():
        line = gaps.get("reason") or f"{points(gaps['any_groups'])} between any two groups"
        if gaps["largest_groups"] != gaps["any_groups"]:
            line += f"; {points(gaps['largest_groups'])} between the two largest"
        yield f"  {attribute}: {line}"
