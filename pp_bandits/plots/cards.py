"""A scorecard as a grid, shaded by where each method is safe."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from pp_bandits.analyse.card import LIMITS
from pp_bandits.analyse.metrics import with_dims
from pp_bandits.core.numerals import counted
from pp_bandits.plots.palette import Look
from pp_bandits.plots.sheet import Panels, Sheet, literal
from pp_bandits.plots.style import styled

SAFE = "No clear error"
SLIGHT = "Clear, but within the limit"
UNSAFE = "Clear, and over the limit"
ABSENT = "Refused, failed or NaN"
FILLS: dict[str, Look] = {
    SAFE: {"facecolor": "#E3F1F7", "edgecolor": "white"},
    SLIGHT: {"facecolor": "#FDD49E", "edgecolor": "white"},
    UNSAFE: {"facecolor": "#B30000", "edgecolor": "white"},
    ABSENT: {"facecolor": "white", "edgecolor": "#CCCCCC", "hatch": "////", "linewidth": 0},
}
HEADINGS = {
    "regret ratio": "Regret over exact",
    "worst shift": "Worst shift, in sds",
    "width error": "Worst error of an sd",
    "choices changed": "Choices changed",
}
_SHARES = ("width error", "choices changed")


@styled
def scorecard(
    card: xr.Dataset,
    *,
    title: str | None = "Where each method is safe",
    ax: Panels | None = None,
) -> Figure:
    """Plot a scorecard: a grid of methods by problems for each kind of error.

    An error is clear if it is over four standard errors above the exact posterior's own, and above
    the noise of a sampler's few draws.

    Args:
        card: The result of `pb.scorecard`, `(problem, method, quantity)`.
        title: The heading, over a line that gives the runs. None leaves out both.
        ax: Four Axes to draw on. By default, a new figure in the house style.

    Returns:
        The figure.
    """
    if not isinstance(card, xr.Dataset) or "caught" not in card:
        raise ValueError("plots.scorecard takes the result of pb.scorecard")
    card = with_dims(card, "problem", "method").transpose("method", "problem", ...)
    height = 2.1 + 0.42 * card.sizes["method"]
    width = max(6.8, 1.8 + 0.72 * card.sizes["problem"])
    sheet = Sheet(ax, len(LIMITS), columns=2, height=height, width=width, sharey=True)
    names = []
    for axes, (quantity, limit) in zip(sheet.panels, LIMITS.items(), strict=True):
        _draw_grid(axes, card.sel(quantity=quantity), quantity)
        names.append(f"{HEADINGS[quantity]}; limit {_in_digits(quantity, limit)}")
    runs = counted(int(card.attrs["seeds"]), "run")
    about = f"Thompson: at least {runs}, and {card.attrs['judged']} of them against NUTS"
    legend = [(meaning, Patch(**fill)) for meaning, fill in FILLS.items()]
    return sheet.finish(title, setting=about, names=names, legend=legend)


def _draw_grid(axes: Axes, card: xr.Dataset, quantity: str) -> None:
    for (row, column), value in np.ndenumerate(card["mean"].values):
        meaning = _meaning(value, bool(card["caught"][row, column]), LIMITS[quantity])
        axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, **FILLS[meaning]))
        if meaning != ABSENT:
            ink = "white" if meaning == UNSAFE else "black"
            text = _in_digits(quantity, value)
            axes.text(column, row, text, color=ink, ha="center", va="center", fontsize="x-small")
    problems = [literal(name, 16) for name in card["problem"].values]
    methods = [literal(name, 24) for name in card["method"].values]
    axes.set_xticks(range(len(problems)), problems, rotation=35, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(methods)), methods)
    axes.set(xlim=(-0.5, len(problems) - 0.5), ylim=(len(methods) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.grid(visible=False)


def _meaning(value: float, is_clear: bool, limit: float) -> str:
    if np.isnan(value):
        return ABSENT
    if not is_clear:
        return SAFE
    return UNSAFE if value > limit else SLIGHT


def _in_digits(quantity: str, value: float) -> str:
    if quantity in _SHARES:
        return f"{value:.0%}"
    return f"{value:.2f}" if value < 10 else f"{value:.0f}"
