"""Figures of simulated runs. `title` replaces the first line of the heading."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from pp_bandits.analyse import metrics
from pp_bandits.plots.style import legend, literal, looks, new_figure, styled

MOST_POINTS = 500


def heading(runs: xr.Dataset, title: str) -> str:
    sizes = runs.sizes
    steps = int(runs["step"][-1])
    return f"{title}\n{sizes['arm_name']} arms, {sizes['seed']:,} runs of {steps:,} steps"


def one_point(runs: xr.Dataset) -> xr.Dataset:
    if swept := [dim for dim in runs["regret"].dims if dim not in ("policy", "seed", "step")]:
        raise ValueError(
            f"these runs sweep {swept[0]!r}; select one value with runs.sel, or use pb.plots.sweep"
        )
    return metrics.with_dims(runs, "policy", "seed").transpose("policy", "seed", ...)


def _shown(runs: xr.Dataset) -> Any:
    count = runs.sizes["step"]
    return np.linspace(0, count - 1, min(count, MOST_POINTS)).round().astype(int)


@styled
def regret(runs: xr.Dataset, *, title: str = "Cumulative regret") -> Figure:
    """Mean expected regret, with a band of one standard deviation over runs."""
    runs = one_point(runs)
    figure = new_figure(heading(runs, title))
    axes, handles, shown = figure.subplots(), {}, _shown(runs)
    steps = runs["step"].values[shown]
    for name, look in looks(runs["policy"].values).items():
        values = runs["regret"].sel(policy=name).values[:, shown]
        mean, sd = np.nanmean(values, 0, float), np.nanstd(values, 0, float)
        (handles[name],) = axes.plot(steps, mean, **look)
        axes.fill_between(
            steps, np.maximum(mean - sd, 0), mean + sd, color=look["color"], alpha=0.12, lw=0
        )
    axes.set(
        xlabel="Step", ylabel="Expected regret (mean ± 1 sd)", xlim=(0, steps[-1]), ylim=(0, None)
    )
    legend(figure, handles)
    return figure


def _sliding(runs: xr.Dataset, total: str, window: int, title: str, label: str) -> Figure:
    runs = one_point(runs)
    figure = new_figure(heading(runs, title))
    axes, handles = figure.subplots(), {}
    steps = np.append(0, runs["step"].values)
    ends = _shown(runs) + 1
    # Part-filled windows are mostly noise, so they are left out of any run that fills one.
    ends = ends[steps[ends] >= min(window, steps[-1] / 2)]
    starts = np.searchsorted(steps, steps[ends] - window, side="right").clip(1) - 1
    for name, look in looks(runs["policy"].values).items():
        mean = np.append(0, np.nanmean(runs[total].sel(policy=name).values, 0, float))
        # A trial that has stopped plays no more rounds.
        sizes = runs["size"].sel(policy=name).values if "right_winner" in runs else steps[-1:]
        before, after = (np.nanmean(np.minimum(steps[at, None], sizes), 1) for at in (starts, ends))
        rate = (mean[ends] - mean[starts]) / np.where(after > before, after - before, np.nan)
        (handles[name],) = axes.plot(steps[ends], rate, **look)
    width = int(steps[ends[-1]] - steps[starts[-1]])
    axes.set(xlabel="Step", ylabel=f"{label}, last {width:,} steps", xlim=(0, steps[-1]))
    legend(figure, handles)
    return figure


@styled
def best_arm_share(
    runs: xr.Dataset, *, window: int = 100, title: str = "Choosing the best arm"
) -> Figure:
    """The best arm's share of the choices in a sliding window."""
    return _sliding(runs, "best_pulls", window, title, "Best arm's share")


@styled
def reward(runs: xr.Dataset, *, window: int = 200, title: str = "Learning curves") -> Figure:
    """Mean reward in a sliding window."""
    return _sliding(runs, "total_reward", window, title, "Mean reward")


@styled
def arm_shares(
    runs: xr.Dataset, *, where: xr.DataArray | None = None, title: str = "Arms chosen"
) -> Figure:
    """Each policy's share of each arm, with 95% intervals; `where` as in `metrics.arm_shares`."""
    runs = one_point(runs)
    shares = metrics.arm_shares(runs, where=where)
    figure = new_figure(heading(runs, title), height=3.4)
    axes, handles = figure.subplots(), {}
    places, width = np.arange(runs.sizes["policy"]), 0.8 / runs.sizes["arm_name"]
    for at, arm in enumerate(runs["arm_name"].values):
        share, shade = (
            shares.sel(arm_name=arm),
            0.88 - 0.65 * at / max(1, runs.sizes["arm_name"] - 1),
        )
        handles[arm] = axes.bar(
            places - 0.4 + (at + 0.5) * width,
            share["mean"],
            width,
            yerr=(share["upper"] - share["mean"]).fillna(0),
            color=str(shade),
            edgecolor="black",
            linewidth=0.4,
            error_kw={"linewidth": 0.8},
        )
    axes.set_xticks(places, map(literal, runs["policy"].values), rotation=20, ha="right")
    axes.set(ylabel="Share of choices (95% interval)", ylim=(0, 1))
    axes.grid(axis="x", visible=False)
    legend(figure, handles, title="Arm")
    return figure
