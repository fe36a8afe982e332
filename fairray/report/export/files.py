"""Writes an export's files, all of them or none."""

import logging
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from fairray.errors import UserError
from fairray.report.export.latex import document_text, table_text
from fairray.report.export.paper import Paper, paper_from
from fairray.report.export.source import Source, read_source
from fairray.report.export.word import write_word
from fairray.report.fonts import unshown
from fairray.storage.files import PARTIAL, enough_space, write_text
from fairray.storage.folder import RunFolder

PLOT_FORMATS, DPI = ("png", "pdf", "svg"), 300


def write_export(folder: RunFolder, out: Path, public: Callable[[Source], Source]) -> None:
    """An earlier export may have been edited, so none is replaced. `public` leaves out small groups."""
    if not RunFolder(out).is_empty():
        raise UserError(f"{out} is not an empty folder; choose a new one for the export")
    try:
        paper = paper_from(public(read_source(folder)))
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} is missing; restore it from a copy") from None
    try:
        with enough_space():
            out.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=PARTIAL, dir=out) as scratch:
                _write(paper, Path(scratch))
                for entry in sorted(Path(scratch).iterdir()):
                    entry.rename(out / entry.name)
    except OSError as error:
        raise UserError(f"cannot write to {out}: {error.strerror}; choose another folder") from None
    if lacking := unshown("".join(table.csv() for table in paper.tables.values())):
        logging.getLogger("fairray").warning(
            f"No font here has {lacking[:20]!r}, so the PDF and PNG plots show boxes, and LuaLaTeX nothing. "
            "Install one, delete matplotlib's font cache, and export again."
        )


def _write(paper: Paper, out: Path) -> None:
    for name, table in paper.tables.items():
        # The byte order mark makes Excel read UTF-8.
        write_text(out / "tables" / f"{name}.csv", "\ufeff" + table.csv())
        write_text(out / "tables" / f"{name}.tex", table_text(name, table))
    for name, plot in paper.plots.items():
        plot.save(*(out / "plots" / f"{name}.{kind}" for kind in PLOT_FORMATS), dpi=DPI)
    sections = ("\n\n".join([heading, *paragraphs]) for heading, paragraphs in paper.sections.items())
    write_text(out / "methods.txt", "\n\n\n".join(sections) + "\n")
    write_text(out / "report.tex", document_text(paper))
    write_word(paper, out / "plots", out / "report.docx")
