"""What all plots share: colours, style, and the way from matplotlib into a page or a file."""

import base64
import io
import logging
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.text import Text

from fairray.report.fonts import fonts_for, without_controls
from fairray.storage.files import atomically

Arguments = ParamSpec("Arguments")

# From Okabe and Ito's palette for colour-blind readers. No plot rests on colour alone.
BLUE, ORANGE = "#0072B2", "#D55E00"
INK, GREY, PALE = "#1c2530", "#66707a", "#dfe3e8"
WIDTH_INCHES = 8.0
NO_VALUE: dict[str, Any] = {"s": "not estimable", "color": GREY, "style": "italic"}
STYLE: dict[str, Any] = {
    # The browser draws the text, so that it can be searched and any script is shaped properly.
    "svg.fonttype": "none",
    "svg.hashsalt": "fairray",
    # TrueType, since journals refuse Type 3 fonts.
    "pdf.fonttype": 42,
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 8.5,
    "text.color": INK,
    "axes.titlesize": 9,
    "axes.titleweight": "bold",
    "axes.labelcolor": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "xtick.color": INK,
    "ytick.color": INK,
    "figure.constrained_layout.wspace": 0.06,
    "figure.constrained_layout.hspace": 0.06,
    "grid.color": "#eceef1",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
}


@dataclass(frozen=True)
class Look:
    """How one model is drawn: its shape and line tell it apart in grey print too."""

    name: str
    colour: str = BLUE
    marker: str = "o"
    line: str = "-"

    def handle(self, line: bool = True) -> Line2D:
        style = {"linestyle": self.line} if line else {"linestyle": "none", "marker": self.marker}
        return Line2D([], [], color=self.colour, label=self.name, **style)  # type: ignore[arg-type]


CONTROL, CANDIDATE = Look("Control", ORANGE, "s", "--"), Look("Candidate")
BEFORE, AFTER = Look("Before training", ORANGE, "s", "--"), Look("This model")


class Plot:
    """It is drawn when it is needed: as inline SVG where a template puts it, or into files."""

    def __init__(
        self,
        caption: str,
        draw: Callable[Concatenate[Figure, Arguments], None],
        *arguments: Arguments.args,
        **options: Arguments.kwargs,
    ) -> None:
        self.caption, self._draw = caption, lambda figure: draw(figure, *arguments, **options)

    def as_address(self) -> str:
        """A notebook that is not trusted loses inline SVG, but keeps an image."""
        return f"data:image/svg+xml;base64,{base64.b64encode(self.__html__().encode()).decode()}"

    def __html__(self) -> Markup:
        text = io.StringIO()
        with self._drawn() as figure:
            figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        image = text.getvalue()
        # matplotlib has escaped the text. The names of its groups would repeat from plot to plot.
        return Markup(re.sub(r'<g id="[\w.]+"', "<g", image[image.index("<svg") :]))

    def save(self, *paths: Path, dpi: int) -> None:
        """Each in the format of its suffix."""
        with self._drawn() as figure:
            for path in paths:
                with atomically(path) as scratch:
                    figure.savefig(scratch, dpi=dpi)

    @contextmanager
    def _drawn(self) -> Iterator[Figure]:
        with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
            # In a page the browser draws the text, so a glyph that matplotlib lacks does no harm.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            self._draw(
                figure := Figure(figsize=(WIDTH_INCHES, 3), layout=(layout := ConstrainedLayoutEngine()))
            )
            texts = figure.findobj(Text)
            if others := fonts_for("".join(text.get_text() for text in texts))[1:]:
                # matplotlib would remark on each font that has no bold.
                logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)
                for text in texts:
                    text.set_fontfamily([*text.get_fontfamily(), *others])
            # With an engine left in place, saving would draw everything twice for each format.
            layout.execute(figure)
            figure.set_layout_engine(None)
            yield figure


def panels(figure: Figure, count: int, columns: int, height_inches: float, **options: Any) -> list[Axes]:
    """`count` axes, in rows of `columns`, each row so high."""
    rows = -(-count // columns)
    figure.set_figheight(rows * height_inches + 0.5)
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for spare in axes[count:]:
        spare.remove()
    return axes[:count]


def legend(figure: Figure, handles: list[Any] | Axes) -> None:
    """Given axes, it names what is labelled there, each label once."""
    if isinstance(handles, Axes):
        handles = list(
            {handle.get_label(): handle for handle in handles.get_legend_handles_labels()[0]}.values()
        )
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles))


def label(name: str, width: int = 24) -> str:
    """A name on two lines at most; the tables hold it in full."""
    return "\n".join(textwrap.wrap(without_controls(name), width, max_lines=2, placeholder="…"))


def name_rows(axes: Axes, names: list[str]) -> None:
    """Label the vertical positions 0, 1, ... from the top."""
    axes.set_yticks(range(len(names)), [label(name) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
