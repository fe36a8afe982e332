"""ODIR-5K's full_df.csv, whose rows each describe both eyes, with plain columns for the row's own image."""

from collections.abc import Sequence
from dataclasses import replace

from fairray.data.tables.table import InputTable

ODIR_TABLE = "full_df.csv"
KEYWORDS = {"left": "Left-Diagnostic Keywords", "right": "Right-Diagnostic Keywords"}
RENAMED = {"patient": "ID", "sex": "Patient Sex", "age": "Patient Age"}
SOURCES = ["filename", "labels", *KEYWORDS.values(), *RENAMED.values()]
ABNORMAL = {"['N']": "no"} | {f"['{letter}']": "yes" for letter in "DGCAHMO"}


def with_odir_columns(table: InputTable, lacking: Sequence[str]) -> InputTable:
    """Adds those that are `lacking`, if the table is ODIR's."""
    whole = table.with_unused()
    if table.path.name != ODIR_TABLE or not set(SOURCES) <= set(cells := whole.cells):
        return table
    side = cells["filename"].str.extract(r"_(left|right)\.", expand=False).fillna("")
    added = {name: cells[source] for name, source in RENAMED.items()} | {
        "image": "preprocessed_images/" + cells["filename"],
        "note": cells[KEYWORDS["left"]].where(side == "left", cells[KEYWORDS["right"]]),
        "abnormal": cells["labels"].map(ABNORMAL).fillna("").astype(cells["labels"].dtype),
    }
    if "note" in lacking:
        whole.refuse("filename", side == "", "it names neither eye; write it like 0_left.jpg")
    if "abnormal" in lacking:
        unknown = (added["abnormal"] == "") & (cells["labels"] != "")
        whole.refuse("labels", unknown, f"not among {', '.join(ABNORMAL)}; correct the cell")
    return replace(
        table, cells=table.cells.assign(**{name: added[name] for name in lacking if name in added})
    )
