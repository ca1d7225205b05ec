"""Figures that belong to one study."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from numpy.typing import NDArray

from pp_bandits.analyse import metrics
from pp_bandits.envs.dose import LEVELS
from pp_bandits.plots.curves import heading
from pp_bandits.plots.style import legend, literal, looks, new_figure, styled


@styled
def beta_posteriors(fit: xr.DataTree, arms: Sequence[int], means: Sequence[float]) -> Figure:
    """A panel for each arm and checkpoint, each with its own height, so that all are legible."""
    import arviz_plots

    draws = fit["posterior"].to_dataset().isel(arm=list(arms)).astype(float)
    counts = draws["checkpoint"].values
    setting = f"{len(means)} arms, {counts[-1]:,} steps; true means dotted"
    title = f"Posteriors in one Thompson run\n{setting}"
    figure = new_figure(title, height=1.2 + 1.2 * len(arms))
    panels = figure.subplots(len(arms), len(counts), sharex="row", squeeze=False)
    grid = xr.Dataset(
        {"figure": ((), np.array(figure, object)), "plot": (("arm", "checkpoint"), panels)},
        {"arm": draws["arm"], "checkpoint": counts},
    )
    hidden = ("credible_interval", "point_estimate", "point_estimate_text", "title", "remove_axis")
    look = looks(["thompson"])["thompson"]
    visuals: Any = {"dist": look, "face": {"color": look["color"], "alpha": 0.2}}
    arviz_plots.plot_dist(
        xr.DataTree.from_dict({"posterior": draws}),
        kind="kde",
        plot_collection=arviz_plots.PlotCollection(draws, xr.DataTree(grid), backend="matplotlib"),
        visuals=visuals | dict.fromkeys(hidden, False),
    )
    for (row, column), axes in np.ndenumerate(panels):
        arm, pulls = arms[row], int(fit.children["diagnostics"].dataset["pulls"][column, arms[row]])
        axes.axvline(means[arm], color="black", linestyle=":", linewidth=1)
        low = min(float(draws["p"].isel(arm=row).min()), means[arm] - 0.05)
        axes.set(
            xlim=(low if low > 0.3 else 0, 1),
            ylim=(0, None),
            ylabel=f"Arm {arm}\ndensity" if column == 0 else "",
        )
        axes.set_title(f"step {counts[column]:,}: {pulls:,} pull{'s' * (pulls != 1)}")
    figure.supxlabel("Probability of a reward")
    return figure


@styled
def calibration(
    x: NDArray[Any], right: NDArray[Any], chances: Mapping[str, NDArray[Any]], title: str
) -> Figure:
    """How often each dose is right, and what models say, from patients needing least to most."""
    score = x @ np.linalg.lstsq(x.astype(float), right.argmax(0))[0]
    bins = np.array_split(np.argsort(score), 20)
    percentile = (np.arange(len(bins)) + 0.5) * 100 / len(bins)
    figure = new_figure(title, height=3)
    panels, handles = figure.subplots(1, 3, sharey=True), {}
    for arm, axes in enumerate(panels):
        share = np.array([right[arm, rows].mean() for rows in bins])
        error = 1.96 * np.sqrt(share * (1 - share) / len(bins[-1]))
        handles["observed (95%)"] = axes.errorbar(
            percentile, share, error, fmt="o", color="black", markersize=2.5, linewidth=0.7
        )
        for name, look in looks(chances).items():
            (handles[name],) = axes.plot(
                percentile, [chances[name][arm, rows].mean() for rows in bins], **look
            )
        axes.set(title=f"{LEVELS[arm]} dose", xlim=(0, 100), ylim=(-0.02, 1.02))
    panels[0].set_ylabel("Chance that the dose is right")
    panels[1].set_xlabel("Patients by predicted need (percentile)")
    legend(figure, handles, "outside lower center", ncols=len(handles))
    return figure


@styled
def race(runs: xr.Dataset, seconds: Mapping[str, float], title: str) -> Figure:
    """Regret and wall time of the same policy under each inference method."""
    figure = new_figure(heading(runs, title), height=3.2)
    (left, right), handles = figure.subplots(1, 2, width_ratios=[2.5, 1]), {}
    regret = metrics.over_seeds(
        runs["regret"].isel(step=slice(None, None, -(-runs.sizes["step"] // 500)))
    )
    for name, look in looks(runs["policy"].values).items():
        own = regret.sel(policy=name)
        (handles[name],) = left.plot(own["step"], own["mean"], **look)
        left.fill_between(
            own["step"], own["lower"], own["upper"], color=look["color"], alpha=0.15, lw=0
        )
        right.bar_label(right.bar(literal(name), seconds[name], color=look["color"]), fmt="%.2f s")
    left.set(xlabel="Step", ylabel="Expected regret (95% interval)", xlim=(0, None), ylim=(0, None))
    left.legend(handles.values(), handles)
    right.set(ylabel="Seconds for all runs, once compiled")
    right.margins(y=0.12)
    right.grid(axis="x", visible=False)
    return figure


@styled
def estimates(result: xr.Dataset, title: str) -> Figure:
    """Each estimate of `pb.replay`, with its interval."""
    rows = result[["value", "lower", "upper"]].to_dataframe().dropna(subset="value")
    figure = new_figure(title, height=1.2 + 0.25 * len(rows))
    axes, places = figure.subplots(), -np.arange(len(rows))
    colours = [looks(result["policy"].values)[name]["color"] for name, _ in rows.index]
    axes.hlines(places, rows["lower"], rows["upper"], colours)
    axes.scatter(rows["value"], places, 14, colours)
    axes.set_yticks(places, [literal(f"{name} ({estimator})") for name, estimator in rows.index])
    axes.set_xlabel("Mean reward a step (95% interval)")
    return figure
