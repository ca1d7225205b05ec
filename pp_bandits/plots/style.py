"""The journal style, and one look for each policy everywhere."""

import functools
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ParamSpec

import matplotlib as mpl
from matplotlib import font_manager
from matplotlib.figure import Figure

from pp_bandits.io.files import PathLike, atomic

P = ParamSpec("P")
WIDTH = 6.8
_LOOKS = {
    "greedy": ("#888888", ":"),
    "epsilon": ("#D6604D", "--"),
    "decaying": ("#762A83", (0, (3, 1, 1, 1, 1, 1))),
    "ucb": ("#2166AC", "-."),
    "thompson": ("#4DAC26", "-"),
    "ordinal": ("#E08214", (0, (7, 1.5))),
    "oracle": ("#000000", (0, (1, 1))),
    "fixed": ("#8C510A", (0, (2, 3))),
    "clinical": ("#01665E", (0, (5, 3))),
    "pharmacogenetic": ("#C51B7D", (0, (6, 1, 1, 1))),
    "logistic": ("#4DAC26", "-"),
    "laplace": ("#4DAC26", "-"),
    "ep": ("#2166AC", "-."),
    "variational": ("#E08214", ":"),
    "nested": ("#01665E", "-."),
    "nestedlaplace": ("#01665E", "-."),
    "nuts": ("#542788", "--"),
}
_SPARE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#444444")
_OTHER_SCRIPTS = ("Noto Serif CJK SC", "Noto Sans CJK SC", "Arial Unicode MS", "Microsoft YaHei")


@functools.cache
def _settings() -> Any:
    installed = set(font_manager.get_font_names())
    return {
        "font.family": [
            "DejaVu Serif",
            "DejaVu Sans",
            *(f for f in _OTHER_SCRIPTS if f in installed),
        ],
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
        "text.usetex": False,
        "pdf.fonttype": 42,
    }


def styled(draw: Callable[P, Figure]) -> Callable[P, Figure]:
    @functools.wraps(draw)
    def in_style(*args: P.args, **kwargs: P.kwargs) -> Figure:
        with mpl.rc_context(_settings()):
            return draw(*args, **kwargs)

    return in_style


def new_figure(title: str, height: float = 3.8, width: float = WIDTH) -> Figure:
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(literal(title))
    return figure


def literal(text: Any) -> str:
    """Users' text, which matplotlib would read as mathematics between dollar signs."""
    return str(text).replace("$", r"\$")


def looks(names: Iterable[Any]) -> dict[str, dict[str, Any]]:
    """A colour, and a line style that survives greyscale, for each name."""
    spare = zip(itertools.cycle(_SPARE), itertools.cycle(("-", "--", "-.", ":")))
    pairs = {str(name): _LOOKS.get(str(name).lower()) or next(spare) for name in names}
    return {name: {"color": colour, "linestyle": line} for name, (colour, line) in pairs.items()}


def legend(
    figure: Figure, handles: dict[str, Any], loc: Any = "outside right center", **options: Any
) -> None:
    figure.legend(list(handles.values()), list(map(literal, handles)), loc=loc, **options)


def save(figure: Figure, stem: PathLike) -> None:
    """Write `stem.pdf`, with embedded TrueType fonts, and `stem.png`, each atomically."""
    with mpl.rc_context(_settings()):
        with atomic(Path(f"{stem}.png")) as scratch:
            figure.savefig(scratch, format="png", dpi=150)
        # The layout is solved now, and solving it again would take as long as drawing.
        figure.set_layout_engine("none")
        figure.set_layout_engine(None)
        with atomic(Path(f"{stem}.pdf")) as scratch:
            figure.savefig(scratch, format="pdf", metadata={"CreationDate": None})
