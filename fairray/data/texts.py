"""Each row's text: from its cells, from a file of its own, or where it has none, from its label's prompts."""

import re
from pathlib import Path

import numpy as np

from fairray.config.data import DEFAULT_TEXT, Data, TextFiles
from fairray.data.groups import MISSING_NAME, Groups
from fairray.data.images.files import NO_SUCH_IMAGE, normalized
from fairray.data.images.picture import BadImage
from fairray.data.images.store import ImageStore
from fairray.data.sources import located
from fairray.data.tables.columns import fill_template, read_texts, template_columns
from fairray.data.tables.grid import LONG_CELL, MAX_CELL_BYTES
from fairray.data.tables.spelling import fold
from fairray.data.tables.table import InputTable
from fairray.data.tables.text import decoded

WITHOUT_A_LABEL = "an image"
_HEADING = re.compile(r"^[ \t]*([^\W\d_][^:\n.]{0,40}):", re.MULTILINE)


def text_columns(data: Data) -> list[str]:
    source = data.text.file if isinstance(data.text, TextFiles) else data.text
    return template_columns(source) if source else []


def may_lack_notes(data: Data) -> bool:
    return data.labelled and data.text in (None, DEFAULT_TEXT)


def read_notes(table: InputTable, data: Data, beside: Path) -> np.ndarray | None:
    """Blank where a row has none, and None if the job has none at all."""
    if data.text is None:
        return None
    if isinstance(data.text, TextFiles):
        return _from_files(table, data.text, data.reports, beside)
    if data.text == DEFAULT_TEXT and DEFAULT_TEXT not in table.cells:
        table.warnings.append(
            f"There is no column {DEFAULT_TEXT}, so captions come from the prompts; set data.text to the "
            "notes' column, or to null."
        )
        return None
    return read_texts(table, data.text).replace(MISSING_NAME, "").to_numpy(dtype=object)


def captions(
    data: Data, labels: Groups | None, findings: dict[str, Groups], digests: np.ndarray
) -> np.ndarray:
    """One of the label's prompts, drawn by the image; or the first of each finding that is there."""
    prompts = [data.class_prompts[name] for name in data.classes]
    if labels:
        choices = [*prompts, [WITHOUT_A_LABEL]]
        pairs = zip(labels.codes.tolist(), digests.tolist(), strict=True)
        return np.array([choices[code][digest % len(choices[code])] for code, digest in pairs], dtype=object)

    def caption(codes: bytes) -> str:
        said = {
            side: [prompts[2 * n + side][0] for n, code in enumerate(codes) if code == side]
            for side in (0, 1)
        }
        return ", ".join(said[1] or said[0]) or WITHOUT_A_LABEL

    codes = np.stack([each.codes.astype(np.int8) for each in findings.values()], axis=1)
    patterns, of_row = np.unique(codes.view(f"V{len(findings)}")[:, 0], return_inverse=True)
    return np.array([caption(pattern.tobytes()) for pattern in patterns], dtype=object)[of_row]


def _from_files(table: InputTable, source: TextFiles, reports: str | None, beside: Path) -> np.ndarray:
    names = table.cells[source.file] = fill_template(source.file, table.cells)
    of_row, distinct = names.factorize()
    # An archive has the empty name.
    store = ImageStore(located(reports, {"", *map(normalized, distinct)}.__contains__) if reports else beside)
    texts, faults = (np.full(len(distinct), "", dtype=object) for _ in range(2))
    for index, name in enumerate(distinct):
        try:
            content = store.read(name)
        except BadImage as error:
            faults[index] = str(error)
            continue
        if len(content) > MAX_CELL_BYTES:
            faults[index] = f"as a text, {LONG_CELL}; shorten it"
        elif (reading := decoded(content)) is None or "\0" in str(reading):
            faults[index] = "the file is no plain text; save it as UTF-8"
        else:
            texts[index] = " ".join(_sections(str(reading), source.sections).split())
    # A few absent reports are missing values, but if all are absent, the job looks in the wrong place.
    if (faults == NO_SUCH_IMAGE).all():
        faults[:] = f"no such file in {store}; check data.reports and data.text"
    for fault in set(faults) - {"", NO_SUCH_IMAGE}:
        table.refuse(source.file, (faults == fault)[of_row], fault)
    table.warn((faults == NO_SUCH_IMAGE)[of_row], "The file of data.text is absent for some rows")
    return texts[of_row]


def _sections(report: str, wanted: list[str]) -> str:
    """A section runs from its heading to the next that is wanted, or in capitals, or follows a blank line."""
    names = [fold(name) for name in wanted]
    headings = [
        found
        for found in _HEADING.finditer(report if wanted else "")
        if fold(found[1]) in names
        or found[1].isupper()
        or re.search(r"\n\s*\n$", report[: found.start()][-80:])
    ]
    ends = [*(found.start() for found in headings[1:]), len(report)]
    bodies = [(fold(found[1]), report[found.end() : end]) for found, end in zip(headings, ends, strict=False)]
    return " ".join(body for name in names for title, body in bodies if title == name).strip() or report
