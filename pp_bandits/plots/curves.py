"""Curves over the steps of simulated runs."""

import math

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import GridSpecBase
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from pp_bandits.analyse import metrics
from pp_bandits.core import validate
from pp_bandits.core.numerals import counted, last_place, measured
from pp_bandits.plots.palette import Look, looks, unmarked, words
from pp_bandits.plots.sheet import (
    MOST_BESIDE,
    Legend,
    Sheet,
    from_zero,
    literal,
    rows_for,
    with_interval,
)
from pp_bandits.plots.style import LIMIT, styled

MOST_POINTS = 500
EARLY_POINTS = 80
MOST_UNMARKED = 7
MOST_BANDS = 2
MOST_COLUMNS = 5


def setting(runs: xr.Dataset) -> str:
    arms = runs.sizes["arm_name"]
    seeds = runs.sizes["seed"]
    steps = int(runs["step"][-1])
    return f"{counted(arms, 'arm')}, {counted(seeds, 'run')} of {counted(steps, 'step')}"


def one_point(runs: xr.Dataset) -> xr.Dataset:
    if swept := [dim for dim in runs["regret"].dims if dim not in ("policy", "seed", "step")]:
        raise ValueError(
            f"these runs sweep {swept[0]!r}; select one value with runs.sel, or use pb.plots.sweep"
        )
    return metrics.with_dims(runs, "policy", "seed").transpose("policy", "seed", ...)


def shown_steps(runs: xr.Dataset) -> NDArray[np.int_]:
    """Enough of them for a linear axis, and for a logarithmic one."""
    count = runs.sizes["step"]
    even = np.linspace(0, count - 1, min(count, MOST_POINTS))
    early = np.geomspace(1, count, EARLY_POINTS) - 1
    return np.union1d(even.round(), early.round()).astype(int)


def draw_curves(axes: Axes, summary: xr.Dataset, *, bands: bool) -> Legend:
    """Each policy's `mean` between `lower` and `upper`. Gives a legend in the lines' last order."""
    styles = looks(summary["policy"].values)
    entries = []
    shade = min(0.22, 1.1 / len(styles)) if bands else 0
    for at, (name, look) in enumerate(styles.items()):
        # Among many lines, dashes alone do not survive greyscale.
        marks = {"markevery": (0.03 + 0.2 * at / len(styles), 0.2)}
        look = look | marks if len(styles) > MOST_UNMARKED else unmarked(look)
        line = _draw_curve(axes, summary.isel(policy=at), look, shade)
        entries.append((words(name), line))
    ends = summary["mean"].isel(step=-1).values
    return [entries[at] for at in np.argsort(-ends, kind="stable")]


def _draw_curve(axes: Axes, curve: xr.Dataset, look: Look, shade: float) -> Line2D:
    steps = curve["step"].values
    (line,) = axes.plot(steps, curve["mean"].values, **look)
    if shade:
        limits = curve["lower"].values, curve["upper"].values
        axes.fill_between(steps, *limits, color=look["color"], alpha=shade, linewidth=0)
    from_zero(axes, "x", steps[-1])
    if axes.get_xscale() == "linear":
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    return line


@styled
def regret(
    runs: xr.Dataset,
    *,
    log: bool = False,
    lower_bound: bool = False,
    title: str | None = "Cumulative regret",
    bands: bool = True,
    ax: Axes | None = None,
) -> Figure:
    """Plot each policy's mean expected regret, with a band of one standard deviation over runs.

    Bands of three or more policies would hide each other, so each then has a small panel under
    the means. With `ax`, they share that one panel.

    Args:
        runs: The result of `pb.simulate`, `(policy, seed, step)`.
        log: Whether the steps have a logarithmic axis, on which a good policy's curve is straight.
        lower_bound: Whether to draw the bound of Lai and Robbins (1985), for `pb.envs.Bernoulli`
            or `pb.envs.Gaussian` without features. It is asymptotic: it bounds the slope in the
            long run, and a good policy may lie under it for a long time.
        title: The heading, over a line that gives the arms, runs and steps. None leaves out both.
        bands: Whether to draw the bands.
        ax: One Axes to draw on. By default, a new figure in the house style.

    Returns:
        The figure.
    """
    runs = one_point(runs)
    values = runs["regret"].isel(step=shown_steps(runs))
    summary = metrics.over_seeds(values)
    mean = summary["mean"]
    sd = summary["se"] * np.sqrt(values.count("seed"))
    summary = summary.assign(sd=sd, lower=(mean - sd).clip(min=0), upper=mean + sd)
    spread = [name for name in runs["policy"].values if bands and sd.sel(policy=name).max() > 0]
    apart = spread if ax is None and len(spread) > MOST_BANDS else []
    rows = rows_for(len(apart), MOST_COLUMNS)
    # Tall enough for the legend beside it.
    large = max(2.6, 0.9 + 0.19 * min(runs.sizes["policy"], MOST_BESIDE))
    small = 0.7 + 1.3 * rows
    sheet = Sheet(ax, height=large + small + 0.3 if rows else max(large, 3.4))
    (main,) = sheet.panels
    legend = draw_curves(main, summary, bands=bool(spread) and not apart)
    label = "Expected regret (mean ± 1 sd)" if spread and not apart else "Mean expected regret"
    main.set(xlabel="Step", ylabel=label)
    main.update_datalim([(0, 0)], updatex=False)
    if lower_bound:
        legend.append(_draw_lower_bound(main, runs, summary["step"].values))

    names = []
    if apart:
        halves = sheet.figure.add_gridspec(2, height_ratios=[large - 0.3, small])
        main.set_subplotspec(halves[0])
        cells = halves[1].subgridspec(rows, math.ceil(len(apart) / rows))
        sheet.panels += _draw_apart(sheet.figure, cells, summary, apart)
        names = ["All policies", *map(words, apart)]
    for axes in sheet.panels if log else ():
        axes.set_xscale("log")
    return sheet.finish(title, setting=setting(runs), names=names, legend=legend)


def _draw_lower_bound(axes: Axes, runs: xr.Dataset, steps: NDArray[np.int_]) -> tuple[str, Line2D]:
    constant = runs["lai_robbins"].max().item() if "lai_robbins" in runs else math.nan
    if math.isnan(constant):
        raise ValueError(
            "these runs record no lower bound; it is known for pb.envs.Bernoulli, and for "
            "pb.envs.Gaussian without features"
        )
    (line,) = axes.plot(steps, constant * np.log(steps), linestyle=(0, (6, 3)), **LIMIT)
    return "Lai and Robbins's bound (asymptotic)", line


@styled
def paired_regret(
    runs: xr.Dataset,
    *,
    baseline: str,
    title: str | None = "Paired difference in regret",
    bands: bool = True,
    ax: Axes | None = None,
) -> Figure:
    """Plot each policy's regret less a baseline's on the same seed, which parts close policies.

    Args:
        runs: The result of `pb.simulate` or `pb.assess`, `(policy, seed, step)`.
        baseline: The name of the policy to subtract.
        title: The heading, over a line that gives the arms, runs and steps. None leaves out both.
        bands: Whether to draw the 95% interval of the mean over runs.
        ax: One Axes to draw on. By default, a new figure in the house style.

    Returns:
        The figure.
    """
    runs = one_point(runs)
    sheet = Sheet(ax)
    legend = draw_differences(sheet.panels[0], runs, baseline, bands=bands)
    return sheet.finish(title, setting=setting(runs), legend=legend)


def draw_differences(axes: Axes, runs: xr.Dataset, baseline: str, *, bands: bool) -> Legend:
    shown = runs.isel(step=shown_steps(runs))
    differences = metrics.paired_regret(shown, baseline=baseline, by_step=True)
    label = with_interval(f"Regret less that of {literal(words(baseline))}", bands, "\n")
    axes.set(xlabel="Step", ylabel=label)
    return draw_curves(axes, differences, bands=bands)


def _draw_apart(
    figure: Figure, cells: GridSpecBase, summary: xr.Dataset, apart: list[str]
) -> list[Axes]:
    """A panel for each of these policies' bands, all on one scale."""
    styles = looks(summary["policy"].values)
    panels = []
    top = float(summary["upper"].max())
    for at, name in enumerate(apart):
        axes = figure.add_subplot(cells[at])
        curve = summary.sel(policy=name)
        look = unmarked(styles[str(name)])
        _draw_curve(axes, curve, look | {"linewidth": 1}, shade=0.3)
        axes.collections[0].set(edgecolor=look["color"], linewidth=0.6)
        mean = curve["mean"].values[-1]
        sd = curve["sd"].values[-1]
        last = measured(mean, sd, last_place(mean, sd) - 1)
        last = last.replace(" ±", "\n±") if len(last) > 14 else last  # The panel is narrow.
        axes.text(0.05, 0.97, last, transform=axes.transAxes, va="top", fontsize="small")
        from_zero(axes, "y", 1.15 * top)
        axes.xaxis.set_major_locator(MaxNLocator(2, steps=[1, 2, 2.5, 5, 10], integer=True))
        axes.tick_params(labelleft=at % cells.ncols == 0, labelsize="small")
        axes.set_xlabel("Step" if at + cells.ncols >= len(apart) else "")
        axes.set_ylabel("" if at % cells.ncols else "Mean ± 1 sd")
        panels.append(axes)
    return panels


def _sliding(
    runs: xr.Dataset, total: str, window: int, title: str | None, bands: bool, ax: Axes | None
) -> Figure:
    runs = one_point(runs)
    window = validate.whole("window", window)
    steps = runs["step"].values
    at = shown_steps(runs)
    # Part-filled windows are mostly noise, so they are left out of any run that fills one.
    at = at[steps[at] >= min(window, steps[-1] / 2)]
    # A policy at a time, since there may be tens of thousands of runs.
    policies = [runs.isel(policy=[index]) for index in range(runs.sizes["policy"])]
    summary = xr.concat(
        [metrics.sliding(policy, total, window, at) for policy in policies], "policy"
    )
    label = "Best arm's share" if total == "best_pulls" else "Mean reward"
    summary = summary.clip(0, 1) if total == "best_pulls" else summary
    sheet = Sheet(ax)
    bands = bands and runs.sizes["seed"] > 1
    legend = draw_curves(sheet.panels[0], summary, bands=bands)
    label += f", last {int(summary['width'][-1]):,} steps"
    sheet.label(x="Step", y=with_interval(label, bands, "\n"))
    return sheet.finish(title, setting=setting(runs), legend=legend)


@styled
def best_arm_share(
    runs: xr.Dataset,
    *,
    window: int = 100,
    title: str | None = "Choosing the best arm",
    bands: bool = True,
    ax: Axes | None = None,
) -> Figure:
    """Plot the best arm's share of each policy's choices, in a sliding window.

    Args:
        runs: The result of `pb.simulate`, `(policy, seed, step)`.
        window: The window's length in steps. It is widened to start at a recorded step.
        title: The heading, over a line that gives the arms, runs and steps. None leaves out both.
        bands: Whether to draw the 95% interval of the mean over runs.
        ax: One Axes to draw on. By default, a new figure in the house style.

    Returns:
        The figure.
    """
    return _sliding(runs, "best_pulls", window, title, bands, ax)


@styled
def reward(
    runs: xr.Dataset,
    *,
    window: int = 200,
    title: str | None = "Learning curves",
    bands: bool = True,
    ax: Axes | None = None,
) -> Figure:
    """Plot learning curves: each policy's mean reward in a sliding window.

    Args:
        runs: The result of `pb.simulate`, `(policy, seed, step)`.
        window: The window's length in steps. It is widened to start at a recorded step.
        title: The heading, over a line that gives the arms, runs and steps. None leaves out both.
        bands: Whether to draw the 95% interval of the mean over runs.
        ax: One Axes to draw on. By default, a new figure in the house style.

    Returns:
        The figure.
    """
    return _sliding(runs, "total_reward", window, title, bands, ax)
