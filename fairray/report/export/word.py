"""The Word file, whose tables are Word's own, so that they can be edited and pasted."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import docx
from docx.enum.style import WD_STYLE_TYPE
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.oxml import OxmlElement
from docx.oxml.ns import qn
from docx.shared import Cm, Emu, Pt, RGBColor

from fairray.report.export.paper import Paper
from fairray.report.fonts import without_controls
from fairray.report.tables.table import Block, Table, typeset

WIDTH, TALLEST = Cm(17), Cm(22)
SMALL = "Table Text"


def write_word(paper: Paper, plots: Path, path: Path) -> None:
    """`plots` holds each figure's PNG."""
    document = _blank(without_controls(paper.title))
    tables, leading = list(enumerate(paper.tables.values(), start=1)), len(paper.leading)
    for section, (heading, paragraphs) in enumerate(paper.sections.items()):
        document.add_heading(heading)
        for place, text in enumerate(paragraphs):
            document.add_paragraph(without_controls(text))
            for number, table in tables[:leading] if (section, place) == (0, 0) else ():
                _add_captioned(document, number, table, on_a_new_page=False)
    for number, table in tables[leading:]:
        _add_captioned(document, number, table, on_a_new_page=number == leading + 1)
    for number, (name, plot) in enumerate(paper.plots.items(), start=1):
        paragraph = document.add_paragraph()
        paragraph.paragraph_format.keep_with_next = True
        paragraph.paragraph_format.page_break_before = number == 1
        picture = paragraph.add_run().add_picture(str(plots / f"{name}.png"), width=WIDTH)
        if picture.height > TALLEST:
            picture.width, picture.height = Emu(WIDTH * TALLEST // picture.height), TALLEST
        document.add_paragraph(f"Figure {number}. {without_controls(plot.caption)}", "Caption")
    document.save(str(path))


def _add_captioned(document: Any, number: int, table: Table, *, on_a_new_page: bool) -> None:
    for place, block in enumerate(table.blocks()):
        title = "Continued" if place else without_controls(table.title)
        caption = document.add_paragraph(f"Table {number}. {title}", "Caption").paragraph_format
        caption.keep_with_next, caption.page_break_before = True, on_a_new_page and not place
        _add_table(document, block)
    document.add_paragraph(without_controls(table.note), SMALL)


def _blank(title: str) -> Any:
    document = docx.Document()
    page, properties, styles = document.sections[0], document.core_properties, document.styles
    page.page_width, page.page_height = Cm(21), Cm(29.7)
    page.left_margin = page.right_margin = page.top_margin = page.bottom_margin = Cm(2)
    properties.title, properties.author, properties.comments = title, "", ""
    for name in ("Title", "Heading 1", "Caption"):
        styles[name].font.color.rgb = RGBColor(0, 0, 0)
    styles["Normal"].font.size, styles["Caption"].paragraph_format.space_before = Pt(10), Pt(14)
    small = styles.add_style(SMALL, WD_STYLE_TYPE.PARAGRAPH)
    small.base_style, small.font.size = styles["Normal"], Pt(8)
    spacing = small.paragraph_format
    spacing.space_before, spacing.space_after, spacing.line_spacing = Pt(1), Pt(1), 1.0
    document.add_heading(title, 0)
    return document


def _add_table(document: Any, block: Block) -> None:
    table, style = document.add_table(0, len(block.columns)), document.styles[SMALL].style_id
    table.autofit = False
    for column, width in zip(table.columns, block.widths, strict=True):
        column.width = Emu(int(WIDTH * width))
    for place, line in enumerate([block.columns, *block.lines]):
        row, heads = table.add_row(), place == 0 or isinstance(line, str)
        row._tr.get_or_add_trPr().extend(map(OxmlElement, ["w:cantSplit", *["w:tblHeader"] * (place == 0)]))
        if isinstance(line, str):
            # `merge` would search the whole table each time.
            first, *others = row._tr.tc_lst
            first.grid_span, first.width = len(block.columns), WIDTH
            for other in others:
                row._tr.remove(other)
        texts = [line] if isinstance(line, str) else map(typeset, line)
        for cell, text, numeric in zip(row.cells, texts, block.numeric, strict=False):
            paragraph = cell.paragraphs[0]
            # By name, the style would be looked up for each cell.
            paragraph._p.style = style
            paragraph.add_run(without_controls(text)).bold = heads or None
            paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT if numeric else None
            paragraph.paragraph_format.keep_with_next = heads or None
            if place in (0, len(block.lines)):
                _rule(cell, ["top"] * (place == 0) + ["bottom"])


def _rule(cell: Any, sides: Sequence[str]) -> None:
    borders = OxmlElement("w:tcBorders")
    borders.extend(OxmlElement(f"w:{side}", {qn("w:val"): "single", qn("w:sz"): "6"}) for side in sides)
    cell._tc.get_or_add_tcPr().append(borders)
