"""Figures of a trial's design, and of what a log says of its arms."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from pp_bandits.analyse import metrics
from pp_bandits.plots.curves import heading, one_point
from pp_bandits.plots.style import legend, literal, looks, new_figure, styled


@styled
def trial(runs: xr.Dataset, *, title: str = "Operating characteristics") -> Figure:
    """For each design in the runs: its winners, size and allocation, with 95% intervals."""
    runs = one_point(runs)
    found, designs = metrics.trial(runs), looks(runs["policy"].values)
    arms = runs["arm_name"].values.tolist()
    panels = (
        (["winner", "right winner"], ["Any", "The best arm"], "Share of trials with this winner"),
        (["size"], [""], "Mean size"),
        ([f"share of {arm}" for arm in arms], arms, "Share of patients, by arm"),
    )
    figure, handles = new_figure(heading(runs, title), height=3.2), {}
    width, all_axes = 0.8 / len(designs), figure.subplots(1, 3, width_ratios=[2, 1, 3])
    for axes, (quantities, labels, label) in zip(all_axes, panels, strict=True):
        places = np.arange(len(quantities))
        for at, (name, look) in enumerate(designs.items()):
            own = found.sel(policy=name, quantity=quantities)
            handles[name] = axes.bar(
                places - 0.4 + (at + 0.5) * width,
                own["mean"],
                width,
                yerr=(own["upper"] - own["mean"]).fillna(0),
                color=look["color"],
                hatch=("", "//", "..", "xx")[at % 4],
                edgecolor="white",
                error_kw={"linewidth": 0.8, "capsize": 2},
            )
        axes.set_xticks(places, map(literal, labels))
        axes.set(ylabel=label, ylim=(0, int(runs["step"][-1]) if quantities == ["size"] else 1))
        axes.grid(axis="x", visible=False)
    legend(figure, handles, "outside lower center", ncols=min(4, len(handles)))
    return figure


@styled
def arm_values(found: xr.Dataset, title: str) -> Figure:
    """Each arm's value from `pb.estimate`, with its interval."""
    figure = new_figure(title, height=1.3 + 0.25 * found.sizes["arm"])
    axes, places = figure.subplots(), -np.arange(found.sizes["arm"])
    axes.hlines(places, found["lower"], found["upper"], "black")
    axes.scatter(found["value"], places, 14, "black")
    axes.set_yticks(places, map(literal, found["arm"].values))
    axes.set(xlabel="Mean reward (95% interval, valid at any stopping time)", ylabel="Arm")
    axes.margins(y=0.5 / len(places))
    return figure
