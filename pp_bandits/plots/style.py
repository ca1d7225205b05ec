"""The house style, and saving in it."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ParamSpec

import matplotlib as mpl
from matplotlib import font_manager
from matplotlib.figure import Figure

from pp_bandits.io.files import PathLike, atomic
from pp_bandits.plots.palette import Look

P = ParamSpec("P")
LIMIT: Look = {"color": "black", "linewidth": 0.9}
_OTHER_SCRIPTS = ("Noto Serif CJK SC", "Noto Sans CJK SC", "Arial Unicode MS", "Microsoft YaHei")


@functools.cache
def _settings() -> Any:
    others = [name for name in _OTHER_SCRIPTS if name in font_manager.get_font_names()]
    return {
        "font.family": ["DejaVu Serif", "DejaVu Sans", *others],
        "font.size": 8.5,
        "axes.titlesize": 8.5,
        "figure.titlesize": 9.5,
        "figure.labelsize": 8.5,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "grid.linestyle": "--",
        "grid.color": "#DDDDDD",
        "grid.linewidth": 0.5,
        "lines.linewidth": 1.4,
        "legend.frameon": False,
        "legend.handlelength": 3,
        "legend.columnspacing": 1.5,
        "lines.markersize": 3.5,
        "text.usetex": False,
        "pdf.fonttype": 42,
    }


def percent(share: float, _position: float | None) -> str:
    return f"{100 * share:.4g}%"


def house_style() -> AbstractContextManager[None]:
    """A context in which matplotlib draws in the plots' style, for figures of your own.

    The style is serif type at 8.5 points, no top or right spine, a light dashed grid and embedded
    TrueType fonts. The settings in force before come back when the context ends.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> with pb.plots.house_style():
        ...     axes = Figure().subplots()
        >>> axes.spines["top"].get_visible()
        False
    """
    return mpl.rc_context(_settings())


def styled(draw: Callable[P, Figure]) -> Callable[P, Figure]:
    """Draw in the house style, unless on a user's axes, whose style is the user's."""

    @functools.wraps(draw)
    def in_style(*args: P.args, **kwargs: P.kwargs) -> Figure:
        with house_style() if kwargs.get("ax") is None else mpl.rc_context({"text.usetex": False}):
            return draw(*args, **kwargs)

    return in_style


def save(figure: Figure, stem: PathLike) -> None:
    """Write a figure as PDF, with embedded TrueType fonts, and as PNG, each atomically.

    Args:
        figure: Any matplotlib figure.
        stem: The path without a suffix: `"out/regret"` gives `out/regret.pdf` and `out/regret.png`.
    """
    engine = figure.get_layout_engine()
    with house_style():
        with atomic(Path(f"{stem}.png")) as scratch:
            figure.savefig(scratch, format="png", dpi=150)
        # The layout is solved now, and solving it again would take as long as drawing.
        figure.set_layout_engine("none")
        figure.set_layout_engine(None)
        try:
            with atomic(Path(f"{stem}.pdf")) as scratch:
                figure.savefig(scratch, format="pdf", dpi=300, metadata={"CreationDate": None})
        finally:
            figure.set_layout_engine(engine)
