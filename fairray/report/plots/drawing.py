"""What all plots share: colours, style, and the way from matplotlib into a page."""

from __future__ import annotations

import functools
import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from markupsafe import Markup

from fairray.storage.files import atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Arguments = ParamSpec("Arguments")

# From Okabe and Ito's palette for colour-blind readers. No plot rests on colour alone.
BLUE, ORANGE = "#0072B2", "#D55E00"
INK, GREY, PALE = "#1c2530", "#66707a", "#dfe3e8"
WIDTH_INCHES = 8.0
STYLE: dict[str, Any] = {
    # The browser draws the text, so that it can be searched and any script is shaped properly.
    "svg.fonttype": "none",
    "svg.hashsalt": "fairray",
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

    def handle(self, line: bool = True) -> Any:
        from matplotlib.lines import Line2D

        style = {"linestyle": self.line} if line else {"linestyle": "none", "marker": self.marker}
        return Line2D([], [], color=self.colour, label=self.name, **style)  # type: ignore[arg-type]


CONTROL, CANDIDATE = Look("Control", ORANGE, "s", "--"), Look("Candidate")
BEFORE, AFTER = Look("Before training", ORANGE, "s", "--"), Look("This model")


def svg(draw: Callable[Concatenate[Figure, Arguments], None]) -> Callable[Arguments, Markup]:
    """Turn a function that draws on a Figure, its first argument, into one that returns inline SVG."""

    @functools.wraps(draw)
    def render(*arguments: Arguments.args, **options: Arguments.kwargs) -> Markup:
        text = io.StringIO()
        with _styled_figure() as figure:
            draw(figure, *arguments, **options)
            figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        image = text.getvalue()
        # matplotlib has escaped the text. The names of its groups would repeat from plot to plot.
        return Markup(re.sub(r'<g id="[\w.]+"', "<g", image[image.index("<svg") :]))

    return render


def save_png(path: Path, draw: Callable[..., None], *arguments: Any) -> None:
    with _styled_figure() as figure, atomically(path) as scratch:
        draw(figure, *arguments)
        figure.savefig(scratch, dpi=150)


@contextmanager
def _styled_figure() -> Iterator[Figure]:
    import matplotlib.style
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        # In a page, only the layout uses matplotlib's font.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield Figure(figsize=(WIDTH_INCHES, 3), layout="constrained")


def panels(figure: Figure, count: int, columns: int, height_inches: float, **options: Any) -> list[Axes]:
    """`count` axes, in rows of `columns`, each row so high."""
    rows = -(-count // columns)
    figure.set_figheight(rows * height_inches + 0.5)
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for spare in axes[count:]:
        spare.remove()
    return axes[:count]


def legend(figure: Figure, handles: list[Any]) -> None:
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles))


def label(name: str, width: int = 24) -> str:
    """A name on two lines at most; the tables hold it in full."""
    return "\n".join(textwrap.wrap(name, width, max_lines=2, placeholder="…"))


def name_rows(axes: Axes, names: list[str]) -> None:
    """Label the vertical positions 0, 1, ... from the top."""
    axes.set_yticks(range(len(names)), [label(name) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
