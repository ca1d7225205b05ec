"""Bars in groups, and the chart of the arms chosen."""

import math
from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.container import BarContainer
from matplotlib.figure import Figure

from pp_bandits.analyse import metrics
from pp_bandits.core.arrays import Floats
from pp_bandits.plots.curves import one_point, setting
from pp_bandits.plots.palette import Look, Looks, arm_looks, words
from pp_bandits.plots.sheet import LETTERS_AN_INCH, Sheet, from_zero, literal, with_interval
from pp_bandits.plots.style import styled

MOST_BARS = 50
MOST_NUMBERED = 16


def draw_bars(
    axes: Axes, summary: xr.Dataset, series: str, styles: Looks, groups: Sequence[str], bands: bool
) -> list[BarContainer]:
    """A bar for each entry of the dimension `series`, in a group for each entry of the other."""
    places = np.arange(len(groups))
    width = 0.8 / len(styles)
    handles = []
    whiskers = {"linewidth": 0.8, "capsize": min(2, 20 * width / len(groups)), "capthick": 0.8}
    for at, look in enumerate(styles.values()):
        heights = summary.isel({series: at})
        centres = places - 0.4 + (at + 0.5) * width
        errors = (heights["upper"] - heights["mean"]).fillna(0) if bands else None
        fill: Look = {"color": look["color"], "hatch": look.get("hatch"), "edgecolor": "white"}
        bar = axes.bar(
            centres, heights["mean"], width, yerr=errors, error_kw=whiskers, lw=0, **fill
        )
        handles.append(bar)
    _name_groups(axes, groups)
    axes.set_xlim(-0.6, len(groups) - 0.4)
    axes.grid(axis="x", visible=False)
    return handles


def _draw_grid(axes: Axes, shares: Floats, policies: Sequence[str], arms: Sequence[str]) -> None:
    # Of very many arms, each share is small, and "nearest" would skip some columns.
    top = np.nanmax(shares, initial=0) or 1
    image = axes.imshow(shares, "Greys", clim=(0, top), aspect="auto", interpolation="antialiased")
    axes.figure.colorbar(image, ax=axes, label="Share of choices")
    for (row, column), share in np.ndenumerate(shares if len(arms) <= MOST_NUMBERED else []):
        ink = "white" if share > 0.55 * top else "black"
        text = f"{share:.2f}" if np.isfinite(share) else ""
        axes.text(column, row, text, color=ink, ha="center", va="center", fontsize="x-small")
    axes.set_yticks(range(len(policies)), [literal(name, 28) for name in policies])
    _name_groups(axes, arms, every=math.ceil(len(arms) / 25))
    axes.set_xlabel("Arm")
    axes.grid(visible=False)


def _name_groups(axes: Axes, groups: Sequence[str], every: int = 1) -> None:
    places = range(0, len(groups), every)
    names = groups[::every]
    room = max(1, int(LETTERS_AN_INCH * axes.bbox.width / axes.figure.dpi / len(names)))
    crowded = any(len(word) > room for name in names for word in name.split())
    slanted: Look = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axes.set_xticks(places, [literal(name, 24 if crowded else room) for name in names], **slanted)


@styled
def arm_shares(
    runs: xr.Dataset,
    *,
    where: xr.DataArray | None = None,
    title: str | None = "Arms chosen",
    bands: bool = True,
    ax: Axes | None = None,
) -> Figure:
    """Plot each arm's share of each policy's choices.

    Past 50 bars, it is a shaded grid of the mean shares.

    Args:
        runs: The result of `pb.simulate`, `(policy, seed, step)`.
        where: Which steps count: booleans over any of `(policy, seed, step)`. By default, all.
        title: The heading, over a line that gives the arms, runs and steps. None leaves out both.
        bands: Whether to draw the 95% intervals of the means over runs.
        ax: One Axes to draw on. By default, a new figure in the house style.

    Returns:
        The figure.
    """
    runs = one_point(runs)
    arms = arm_looks(runs["arm_name"].values)
    policies = list(map(words, runs["policy"].values))
    shares = metrics.arm_shares(runs, where=where)
    if len(arms) * len(policies) > MOST_BARS:
        sheet = Sheet(ax, height=max(2.2, 0.8 + 0.24 * len(policies)))
        _draw_grid(sheet.panels[0], shares["mean"].values, policies, list(arms))
        return sheet.finish(title, setting=setting(runs))
    sheet = Sheet(ax, height=3)
    (axes,) = sheet.panels
    handles = draw_bars(axes, shares, "arm_name", arms, policies, bands)
    axes.set(ylabel=with_interval("Share of choices", bands))
    from_zero(axes, "y", 1)
    legend = list(zip(arms, handles, strict=True))
    return sheet.finish(title, setting=setting(runs), legend=legend, legend_title="Arm")
