"""The colours and style that all figures share, and how a figure is embedded in a page."""

import base64
import functools
import io
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from arobust.report.paths import without_paths

P = ParamSpec("P")

WIDTH = 11  # inches, for a figure that spans the page
BLUE, ORANGE, GREEN, PURPLE, GRAY = "#2563b0", "#d9730d", "#2a9272", "#8a55b5", "#98a0ab"
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GRAY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.wspace": 0.05,
    "grid.color": "#e6e8ec",
    "font.size": 9,
    "legend.frameon": False,
    "lines.markersize": 3,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "text.parse_math": False,  # a name with dollar signs is not a formula
    "text.usetex": False,
    "svg.hashsalt": "arobust",  # the same results give the same bytes
}


def embedded(draw: Callable[P, Figure | None]) -> Callable[P, str | None]:
    """Wraps a function that draws a figure, so that it returns an SVG data URL for an `<img>`. None stays None."""

    @functools.wraps(draw)
    def as_source(*arguments: P.args, **keywords: P.kwargs) -> str | None:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables show such names in full
            if (figure := draw(*arguments, **keywords)) is None:
                return None
            figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
        return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

    return as_source


def panels_of(figure: Figure, count: int, most_across: int, **options: Any) -> list[Axes]:
    """Adds `count` panels in as few lines as hold them. The figure, which is one line high, grows to fit."""
    down = -(-count // most_across)
    figure.set_figheight(figure.get_figheight() * (0.15 + 0.85 * down))
    grid = list(figure.subplots(down, -(-count // down), squeeze=False, **options).ravel())
    for axes in grid[count:]:
        axes.remove()
    return grid[:count]


def as_percent(axes: Axes, axis: str = "y") -> None:
    getattr(axes, f"{axis}axis").set_major_formatter(lambda share, _: f"{100 * share:.4g}%")


def shorten(label: str, most: int = 34) -> str:
    """Cuts the middle out of a label that is longer than `most` characters, and blanks what cannot be printed."""
    label = "".join(character if character.isprintable() else " " for character in without_paths(label))
    return label if len(label) <= most else f"{label[: most // 2 - 1]}…{label[-most // 2 :]}"
