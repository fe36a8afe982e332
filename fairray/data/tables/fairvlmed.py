"""Harvard-FairVLMed as it is downloaded: a folder of npz files for each split, and tables beside them.

`data.manifest` is the folder that holds `Training`, `Validation` and `Test`; or, as on Hugging Face, `ReadMe`
and `Dataset`, whose `dataset.zip` need not be unpacked. Its split is kept. Columns come from
`data_summary.csv`, else from the npz files and the summarised notes.

The [authors'
code](https://github.com/Harvard-Ophthalmology-AI-Lab/FairCLIP/blob/91b05b6/FairCLIP/src/modules.py) trains on
rows whose race, gender, ethnicity or language is unknown, but drops them from validation and test. With those
four attributes, `missing: skip` scores the same rows but trains on fewer, and `missing: overall` trains on
the same rows but scores more.
"""

import io
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path, PurePosixPath

import pandas as pd
import pyarrow as pa
from numpy.lib.npyio import NpzFile

from fairray.data.images.files import File, files_in
from fairray.data.images.picture import BadImage
from fairray.data.problems import Problems
from fairray.data.tables.grid import Grid
from fairray.data.tables.header import Wanted, matches
from fairray.data.tables.spelling import canonical, split_named_in
from fairray.data.tables.table import InputTable, chosen_columns, read_table
from fairray.errors import UserError, quoted

SUMMARY = "data_summary.csv"
NOTES = ("gpt-4_summarized_notes.csv", "gpt4_summarized_notes.csv")
# What the npz files' codes stand for, in the summary's words; -1 is unknown.
WORDS = {
    "glaucoma": ("no", "yes"),
    "gender": ("female", "male"),
    "race": ("asian", "black", "white"),
    "ethnicity": ("non-hispanic", "hispanic"),
    "language": ("english", "spanish", "other"),
    "maritalstatus": ("married or partnered", "single", "divorced", "widowed", "legally separated"),
}
IN_NPZ = (*WORDS, "age", "note", "note_extra")


def npz_place(root: Path) -> Path | None:
    """The folder or zip of the splits' folders, if `root` has this layout."""
    for folder in (root, root / "Dataset", *sorted(root.glob("Dataset/*/"))):
        if any(_split_of(file.parent.name) for file in folder.glob("*/data_*.npz")):
            return folder
    return next(root.glob("Dataset/dataset.zip"), None)


def _split_of(folder: str) -> str | None:
    return split_named_in(folder) if folder.isalpha() else None


def _npz_files(place: Path) -> dict[tuple[str, str], File]:
    """By their names and splits."""
    found: dict[tuple[str, str], File] = {}
    folders: dict[str, PurePosixPath] = {}
    for file in files_in(place):
        path = PurePosixPath(file.name)
        is_near = place.is_file() or len(path.parts) == 2
        if is_near and path.match("data_*.npz") and (split := _split_of(path.parent.name)):
            if folders.setdefault(split, path.parent) != path.parent:
                raise UserError(
                    f"{place}: both {folders[split]} and {path.parent} are the {split} split; keep one"
                )
            found[path.name, split] = file
    if not found:
        raise UserError(f"{place} has no npz files in Training, Validation or Test; unpack it into those")
    return found


def read_fairvlmed(root: Path, place: Path, wanted: Wanted, problems: Problems) -> InputTable:
    """The summary's rows, with what it lacks from the npz files; without a summary, a row for each file."""
    files, beside = _npz_files(place), (root, root / "ReadMe")
    if path := next((folder / SUMMARY for folder in beside if (folder / SUMMARY).is_file()), None):
        rows = _summary(path, list(files), problems)
    else:
        path, rows = root, pd.DataFrame(sorted(files), range(1, len(files) + 1), ["filename", "split"])
    folders = {split: file.name.removesuffix(name) for (name, split), file in files.items()}
    rows["image"] = rows.split.map(lambda split: folders.get(split, f"{split}/")) + rows.filename

    def is_lacking(column: str) -> bool:
        return not matches(column, list(rows)) and (not wanted.names or bool(matches(column, wanted.names)))

    if keys := list(filter(is_lacking, IN_NPZ)):
        found = map(files.get, zip(rows.filename, rows.split, strict=True))
        rows = rows.join(pd.DataFrame([_values(file, keys, problems) for file in found], rows.index))
    notes = [folder / name for folder in beside for name in NOTES if (folder / name).is_file()]
    if is_lacking("gpt4_summary") and notes:
        rows["gpt4_summary"] = rows.filename.map(_summaries(notes[0]))
    grid = Grid(pa.Table.from_pandas(rows, preserve_index=False), rows.index.to_numpy())
    return chosen_columns(path, grid, wanted, problems)


def _summary(path: Path, files: list[tuple[str, str]], problems: Problems) -> pd.DataFrame:
    table = read_table(path, ["filename", "use"], problems=problems)
    rows = table.with_unused().cells.assign(split=[split_named_in(use) or use for use in table.cells.use])
    present = rows.filename.isin([name for name, _ in files])
    misplaced = present & ~pd.MultiIndex.from_frame(rows[["filename", "split"]]).isin(files)
    table.refuse("filename", misplaced, "the file lies in the folder of another split than use says; move it")
    if unlisted := sorted(dict(files).keys() - set(rows.filename)):
        problems.add(
            f"{path} has no row for {len(unlisted):,} of the npz files, such as {quoted(unlisted[0])}; "
            "add the rows, or move the files away"
        )
    return rows


def _summaries(path: Path) -> pd.Series:
    cells = read_table(path).cells
    if cells.shape[1] < 3 or not cells.iloc[:, 0].is_unique:
        raise UserError(
            f"{path}: the first column should name each file once, and the third hold its summary"
        )
    return cells.iloc[:, 2].set_axis(cells.iloc[:, 0])


def _values(path: File | None, keys: list[str], problems: Problems) -> dict[str, str]:
    values = dict.fromkeys(keys, "")
    if not path:
        return values
    # A damaged file's row stays, with blank cells, and checking its image names the fault.
    with (
        suppress(BadImage, OSError, EOFError, zipfile.BadZipFile, zlib.error),
        NpzFile(io.BytesIO(path.read())) as arrays,
    ):
        for key in (key for key in keys if key in arrays):
            try:
                value = arrays[key].item()
            except ValueError:
                problems.add(
                    f"{quoted(path)}: {key} is not one number or short text; objects are never loaded"
                )
            else:
                values[key] = _in_words(path, key, value, problems)
    return values


def _in_words(path: File, key: str, value: object, problems: Problems) -> str:
    text = (
        value.decode() if isinstance(value, bytes) else str(int(value) if isinstance(value, bool) else value)
    )
    if key not in WORDS or isinstance(value, str | bytes):
        return text
    words = {"-1": "unknown"} | {str(code): word for code, word in enumerate(WORDS[key])}
    if canonical(text) not in words:
        problems.add(
            f"{quoted(path)}: {key} is {quoted(text)}, which is none of FairVLMed's codes {list(words)}"
        )
    return words.get(canonical(text), "")
