"""Bar charts of simulated runs: the arms chosen, and a trial's outcomes."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.container import BarContainer
from matplotlib.figure import Figure

from pp_bandits.analyse import metrics
from pp_bandits.core.arrays import Floats
from pp_bandits.core.records import ENDINGS, FUTILITY
from pp_bandits.plots.curves import one_point, setting
from pp_bandits.plots.digits import counted, last_place, rounded
from pp_bandits.plots.palette import Look, Looks, arm_looks, looks, unmarked, words
from pp_bandits.plots.sheet import LETTERS_AN_INCH, Panels, Sheet, literal, with_interval
from pp_bandits.plots.style import LIMIT, styled

MOST_BARS = 50
MOST_NUMBERED = 16
HATCHES = ("", "////", "....", "xxxx", "\\\\\\\\")


def _draw_bars(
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
    handles = _draw_bars(axes, shares, "arm_name", arms, policies, bands)
    axes.set(ylabel=with_interval("Share of choices", bands), ylim=(0, 1))
    legend = list(zip(arms, handles, strict=True))
    return sheet.finish(title, setting=setting(runs), legend=legend, legend_title="Arm")


@styled
def trial(
    runs: xr.Dataset,
    *,
    title: str | None = "Operating characteristics",
    bands: bool = True,
    ax: Panels | None = None,
) -> Figure:
    """Plot each trial design's endings, size, allocation, and the error of its estimate.

    Args:
        runs: The result of `pb.simulate` with a `pb.Trial` among the policies,
            `(policy, seed, step)`.
        title: The heading, over a line that gives the arms, runs and steps. None leaves out both.
        bands: Whether to draw the 95% intervals of the means over trials.
        ax: Four Axes to draw on, or three for the first three panels. By default, a new figure in
            the house style.

    Returns:
        The figure.
    """
    runs = one_point(runs)
    summary = metrics.trial(runs)
    arms = list(map(str, runs["arm_name"].values))
    hatched = zip(looks(runs["policy"].values).items(), itertools.cycle(HATCHES))
    designs = {name: look | {"hatch": hatch} for (name, look), hatch in hatched}
    most = int(runs["step"][-1])

    names = ["Endings", "Size", "Allocation"]
    has_fourth_panel = ax is None or np.size(np.array(ax, object)) == 4
    if "estimate_error" in runs and has_fourth_panel:
        names.append("The chosen arm's estimate")
    sheet = Sheet(ax, len(names), columns=2, height=5)
    of_endings, of_sizes, of_arms, *of_errors = sheet.panels

    _draw_shares(of_endings, summary, designs, _endings(runs), "trials", bands)
    shares = {f"share of {arm}": arm for arm in arms}
    handles = _draw_shares(of_arms, summary, designs, shares, "patients", bands)
    of_arms.set_xlabel("Arm")
    _draw_sizes(of_sizes, runs, looks(designs), most)
    for axes in of_errors:
        errors = summary.sel(quantity=["bias", "rmse"])
        _draw_bars(axes, errors, "policy", designs, ["Bias", "RMSE"], bands)
        axes.axhline(0, **LIMIT)
        axes.set_ylabel("Error of its mean reward")

    about = f"{len(arms)} arms, {counted(runs.sizes['seed'], 'trial')} of at most {most:,} patients"
    if bands:
        about += "; 95% intervals"
    legend = list(zip(map(words, designs), handles, strict=True)) if len(designs) > 1 else []
    return sheet.finish(title, setting=about, names=names, legend=legend)


def _endings(runs: xr.Dataset) -> dict[str, str]:
    """The quantities about how these trials ended, and each one's label."""
    labels = {"winner": "Any winner", "right winner": "Best arm wins"}
    if "control_beaten" in runs:
        labels["control beaten"] = "Control beaten"
    for ending in ENDINGS[FUTILITY:]:
        if "ending" in runs and (runs["ending"] == ending).any():
            labels[ending] = ending.capitalize()
    return labels


def _draw_shares(
    axes: Axes, summary: xr.Dataset, designs: Looks, labels: dict[str, str], whole: str, bands: bool
) -> list[BarContainer]:
    shown = summary.sel(quantity=list(labels))
    handles = _draw_bars(axes, shown, "policy", designs, list(labels.values()), bands)
    axes.set(ylabel=f"Share of {whole}", ylim=(0, 1.1))
    # An error rate of 2% is a sliver, and the number that a protocol quotes.
    if len(designs) * len(labels) <= 10:
        for at, bars in enumerate(handles):
            design = shown.isel(policy=at)
            pairs = zip(design["mean"].values, design["se"].values, strict=True)
            texts = [rounded(mean, last_place(mean, se) + int(se > 0)) for mean, se in pairs]
            axes.bar_label(bars, texts, fontsize="x-small", padding=2)
    return handles


def _draw_sizes(axes: Axes, runs: xr.Dataset, styles: Looks, most: int) -> None:
    for name, look in styles.items():
        sizes = np.sort(runs["size"].sel(policy=name).dropna("seed").values)
        steps = np.unique(np.hstack([0, sizes, most]))
        stopped = np.searchsorted(sizes, steps, "right") / max(1, len(sizes))
        axes.step(steps, stopped, where="post", **unmarked(look))
    axes.set(xlabel="Patients", ylabel="Share of trials ended", ylim=(0, 1.1))
