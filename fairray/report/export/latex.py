"""LaTeX in which users' text stays text. It compiles with pdfLaTeX, and with LuaLaTeX for other scripts."""

import re
import unicodedata
from collections.abc import Iterator

from fairray.report.export.paper import Paper
from fairray.report.fonts import fonts_for, without_controls
from fairray.report.tables.table import NO_BREAK, Block, Table, typeset

ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#{}"},
    # After the \\ that ends a row, TeX would read these characters as its options.
    **{character: f"{{{character}}}" for character in "[]*"},
    "_": r"\_\allowbreak{}",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    '"': r"\textquotedbl{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "≤": r"\ensuremath{\leq}",
    "≥": r"\ensuremath{\geq}",
    "≠": r"\ensuremath{\neq}",
    "\N{MINUS SIGN}": r"\ensuremath{-}",
    NO_BREAK: "~",
}
PREAMBLE = r"""\documentclass[10pt,a4paper]{article}
\usepackage[margin=2cm]{geometry}
\usepackage{iftex,array,booktabs,longtable,graphicx,float}
\setlength{\parindent}{0pt}
\setlength{\parskip}{0.6em}
\setlength{\emergencystretch}{3em}"""


def escaped(text: str) -> str:
    text = unicodedata.normalize("NFC", without_controls(text))
    text = "".join(ESCAPES.get(character, character) for character in text)
    # TeX would join two of these into a dash or a quotation mark.
    return re.sub(r"([-,'])(?=\1)", r"\1\\kern0pt{}", text)


def table_text(name: str, table: Table) -> str:
    lines = [r"% Needs \usepackage{array,booktabs,longtable}.", r"\begingroup\footnotesize"]
    lines.append(r"\setlength{\tabcolsep}{3pt}\setlength{\LTcapwidth}{\linewidth}\setlength{\LTpost}{0pt}")
    for place, block in enumerate(table.blocks()):
        caption = rf"\caption[]{{{escaped(table.title)}}}\label{{tab:{name}}}"
        if place:
            # Every longtable takes a number.
            lines.append(r"\addtocounter{table}{-1}")
            caption = r"\caption[]{Continued}"
        lines += _longtable(block, caption)
    return "\n".join([*lines, rf"\noindent {escaped(table.note)}\par", r"\endgroup", ""])


def _longtable(block: Block, caption: str) -> Iterator[str]:
    columns = (
        rf">{{\ragged{'left' if numeric else 'right'}\arraybackslash}}"
        rf"p{{\dimexpr{width - 0.0005:.3f}\linewidth-2\tabcolsep}}"
        for width, numeric in zip(block.widths, block.numeric, strict=True)
    )
    head = r"\toprule " + " & ".join(map(escaped, block.columns)) + r" \\ \midrule"
    yield rf"\begin{{longtable}}{{{''.join(columns)}}}"
    yield from (caption + r" \\", head, r"\endfirsthead", head, r"\endhead", r"\bottomrule", r"\endfoot")
    for line in block.lines:
        if isinstance(line, str):
            across = rf"\multicolumn{{{len(block.columns)}}}{{p{{\dimexpr0.99\linewidth-2\tabcolsep}}}}"
            yield rf"{across}{{\rule{{0pt}}{{1.3em}}\bfseries {escaped(line)}}} \\*"
        else:
            yield " & ".join(escaped(typeset(cell)) for cell in line) + r" \\"
    yield r"\end{longtable}"


def document_text(paper: Paper) -> str:
    """It reads tables/NAME.tex and plots/NAME.pdf."""
    lines = [r"\begin{document}", rf"{{\LARGE {escaped(paper.title)}\par}}"]
    inputs, leading = [rf"\input{{tables/{name}}}" for name in paper.tables], len(paper.leading)
    for section, (heading, paragraphs) in enumerate(paper.sections.items()):
        texts = [rf"{escaped(text)}\par" for text in paragraphs]
        lines += [rf"\section*{{{heading}}}", *texts[:1], *inputs[:leading] * (section == 0), *texts[1:]]
    lines += [r"\clearpage", *inputs[leading:], r"\clearpage"]
    for name, plot in paper.plots.items():
        lines += [
            r"\begin{figure}[H]\centering",
            rf"\includegraphics[width=\linewidth,height=0.85\textheight,keepaspectratio]{{plots/{name}.pdf}}",
            rf"\caption[]{{{escaped(plot.caption)}}}",
            r"\end{figure}",
        ]
    text = "".join([*lines, *map(table_text, paper.tables, paper.tables.values())])
    unusual = "".join(sorted(character for character in set(text) if not character.isascii()))
    return "\n".join([PREAMBLE, *_fonts(unusual), *lines, r"\end{document}", ""])


def _fonts(characters: str) -> Iterator[str]:
    yield r"\ifluatex"
    yield r"\usepackage{fontspec}\directlua{others = {}}"
    yield "% For letters that Latin Modern lacks. Add a line for any font of your own."
    for name in filter(re.compile(r"[A-Za-z0-9 -]+").fullmatch, fonts_for(characters)):
        yield rf'\IfFontExistsTF{{{name}}}{{\directlua{{table.insert(others, "{name}:mode=harf;")}}}}{{}}'
    yield r'\directlua{luaotfload.add_fallback("others", others)}'
    yield r"\setmainfont{Latin Modern Roman}[RawFeature={fallback=others}]"
    yield r"\else\ifpdftex"
    yield r"\usepackage[T1]{fontenc}\usepackage{lmodern}"
    yield "% A letter that pdfLaTeX lacks is printed as its code. LuaLaTeX prints the letter."
    for character in characters:
        code = f"{ord(character):04X}"
        yield (
            rf"\ifcsname u8:\detokenize{{{character}}}\endcsname\else"
            rf"\DeclareUnicodeCharacter{{{code}}}{{{{[}}U+{code}{{]}}\allowbreak}}\fi"
        )
    yield r"\fi\fi"
