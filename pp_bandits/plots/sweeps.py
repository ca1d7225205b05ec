"""A metric against a swept value."""

import math

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from pp_bandits.analyse import metrics
from pp_bandits.core import validate
from pp_bandits.core.arrays import Numbers
from pp_bandits.core.numerals import distinct
from pp_bandits.plots.palette import looks, words
from pp_bandits.plots.sheet import Panels, Sheet, literal, rows_for, with_interval
from pp_bandits.plots.style import styled

MOST_PANELS = 24
MOST_TICKS = 8


@styled
def sweep(
    metric: xr.Dataset,
    *,
    along: str | None = None,
    label: str | None = None,
    title: str | None = "Sweep",
    bands: bool = True,
    ax: Panels | None = None,
) -> Figure:
    """Plot a metric against a swept value, with a line for each policy.

    Each combination of the metric's other dimensions has a panel, up to 24.

    Args:
        metric: A result of `pb.metrics` on a sweep, `(swept..., policy)`; or the runs of
            `pb.sweep` themselves, which give their final regret.
        along: The swept dimension on the horizontal axis. By default, the first.
        label: The metric's name, for the vertical axis.
        title: The heading. None leaves it out.
        bands: Whether to draw the 95% intervals of the means over runs.
        ax: An Axes for each panel, `(panels,)`. By default, a new figure in the house style.

    Returns:
        The figure.
    """
    if "regret" in metric:
        metric = metrics.regret(metric)
        label = label or "Final regret"
    if not {"mean", "lower", "upper"} <= set(metric):
        raise ValueError(
            "plots.sweep takes the runs of pb.sweep, or a result of pb.metrics on them"
        )
    metric = metric if "policy" in metric.coords else metric.assign_coords(policy="all")
    metric = metrics.with_dims(metric, "policy")
    others = [str(dim) for dim in metric["mean"].dims if dim != "policy"]
    along = along or next(iter(others), None)
    if along not in others:
        raise ValueError(f"along must be one of the swept dimensions: {validate.listing(others)}")
    others.remove(along)
    shape = [metric.sizes[dim] for dim in others]
    count = validate.whole("the number of panels", math.prod(shape), high=MOST_PANELS)

    numeric = metric[along].dtype.kind in "iuf" and bool(np.isfinite(metric[along]).all())
    metric = metric.sortby(along) if numeric else metric
    values = metric[along].values
    scale = _scale(values) if numeric else None
    places = values if scale else np.arange(len(values))
    columns = 2 if count == 4 else 3
    height = 3.2 if count == 1 else 0.4 + 2.1 * rows_for(count, columns)
    sheet = Sheet(ax, count, columns=columns, height=height, sharey=True)
    styles = looks(metric["policy"].values)
    names = []
    for axes, index in zip(sheet.panels, np.ndindex(*shape), strict=True):
        point = metric.isel(dict(zip(others, index, strict=True)))
        legend = []
        for at, (name, look) in enumerate(styles.items()):
            line = point.isel(policy=at)
            errors = (line["mean"] - line["lower"], line["upper"] - line["mean"]) if bands else None
            drawn = axes.errorbar(places, line["mean"], errors, capsize=2, elinewidth=0.8, **look)
            legend.append((words(name), drawn[0]))
        axes.set_xscale(scale or "linear")
        if len(values) <= MOST_TICKS or not numeric:
            texts = distinct(list(values)) if numeric else [literal(each, 14) for each in values]
            axes.set_xticks(places, texts)
            axes.minorticks_off()
        names.append(", ".join(f"{dim} = {point[dim].item()}" for dim in others))
    sheet.label(x=literal(along), y=with_interval(literal(label or "Mean"), bands))
    return sheet.finish(title, names=names, legend=legend)


def simple_regret(
    runs: xr.Dataset,
    *,
    title: str | None = "The recommended arm's regret",
    bands: bool = True,
    ax: Panels | None = None,
) -> Figure:
    """Plot each policy's simple regret against the budget.

    Args:
        runs: The result of `pb.simulate` or `pb.sweep` with `recommend`, `(policy, seed, budget)`.
        title: The heading. None leaves it out.
        bands: Whether to draw the 95% intervals of the means over runs.
        ax: An Axes for each point of a sweep, or one. By default, a new figure in the house style.

    Returns:
        The figure.
    """
    metric = metrics.with_dims(metrics.simple_regret(runs), "budget")
    return sweep(metric, along="budget", label="Simple regret", title=title, bands=bands, ax=ax)


def correct_selection(
    runs: xr.Dataset,
    *,
    title: str | None = "Finding the best arm",
    bands: bool = True,
    ax: Panels | None = None,
) -> Figure:
    """Plot the share of each policy's recommendations that are right, against the budget.

    Args:
        runs: The result of `pb.simulate` or `pb.sweep` with `recommend`, `(policy, seed, budget)`.
        title: The heading. None leaves it out.
        bands: Whether to draw the 95% intervals of the means over runs.
        ax: An Axes for each point of a sweep, or one. By default, a new figure in the house style.

    Returns:
        The figure.
    """
    metric = metrics.with_dims(metrics.correct_selection(runs), "budget")
    return sweep(metric, along="budget", label="Share correct", title=title, bands=bands, ax=ax)


def _scale(values: Numbers) -> str | None:
    """The scale for these ascending values; None to space them evenly, where ticks would touch."""
    is_log = values[0] > 0 and values[-1] > 3 * np.median(values) > 6 * values[0]
    gaps = np.diff(np.log(values) if is_log else values)
    if 1 < len(values) <= MOST_TICKS and gaps.min() < gaps.sum() / 15:
        return None
    return "log" if is_log else "linear"
