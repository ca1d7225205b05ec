"""A metric against a swept value."""

import math

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from pp_bandits.analyse import metrics
from pp_bandits.core import validate
from pp_bandits.plots.style import legend, literal, looks, new_figure, styled

MOST_PANELS = 24


@styled
def sweep(
    metric: xr.Dataset, *, along: str | None = None, label: str | None = None, title: str = "Sweep"
) -> Figure:
    """A metric's mean and 95% interval against the swept value `along`, by default the first.

    `metric` comes from `pb.metrics`; the runs themselves give their final regret. Each policy has a
    line, and each combination of the other dimensions a panel. `label` names the metric.
    """
    if "regret" in metric:
        metric, label = metrics.regret(metric), label or "Final regret"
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
    places = values if numeric else np.arange(len(values))
    columns = min(count, 3)
    rows = -(-count // columns)
    figure = new_figure(title, height=1 + 2.2 * rows)
    panels, handles = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel(), {}
    for axes, index in zip(panels, np.ndindex(*shape), strict=False):
        point = metric.isel(dict(zip(others, index, strict=True)))
        for name, look in looks(metric["policy"].values).items():
            own = point.sel(policy=name)
            errors = (own["mean"] - own["lower"], own["upper"] - own["mean"])
            handles[name] = axes.errorbar(
                places, own["mean"], errors, marker="o", markersize=3, capsize=2, **look
            )[0]
        if numeric and values[0] > 0 and values[-1] > 3 * np.median(values) > 6 * values[0]:
            axes.set_xscale("log")
        if len(values) <= 8 or not numeric:
            axes.set_xticks(places, [f"{v:.3g}" if numeric else literal(v) for v in values])
            axes.minorticks_off()
        axes.set_xlabel(literal(along))
        axes.set_title(literal(", ".join(f"{dim} = {point[dim].item()}" for dim in others)))
    for axes in panels[count:]:
        axes.set_visible(False)
    figure.supylabel(f"{literal(label or 'Mean')} (95% interval)")
    legend(figure, handles)
    return figure
