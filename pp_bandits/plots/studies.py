"""Figures that belong to one study."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import special

from pp_bandits.analyse import metrics
from pp_bandits.analyse.verdict import MAX_SD_FACTOR, MAX_SHIFT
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
def cost(report: xr.Dataset, title: str) -> Figure:
    """Each method's worst errors against its time, from `pb.compare` of a dict of fits."""
    figure = new_figure(f"{title}\nOne mark a checkpoint; larger for more rows", 3.3)
    handles: dict[str, Any] = {}
    sizes = np.linspace(12, 60, report.sizes["checkpoint"])
    panels = {
        "Worst error of a mean, in sds": (abs(report["mean_shift"]), "mean_shift_se", MAX_SHIFT),
        "Worst relative error of an sd": (
            abs(report["sd_ratio"] - 1),
            "sd_ratio_se",
            MAX_SD_FACTOR - 1,
        ),
    }
    styles = looks([*report["method"].values, "NUTS"])
    for axes, (label, (errors, se, limit)) in zip(
        figure.subplots(1, 2), panels.items(), strict=True
    ):
        # The worst of many errors is above 0 by chance alone, even for an exact method.
        chance = special.ndtri((1 + 0.5 ** (1 / report.sizes["parameter"])) / 2)
        noise = chance * report[se].mean(["parameter", "method"])
        seconds = [*report["seconds"].values, report["reference_seconds"].values]
        worst = [*errors.max("parameter").values, noise.values]
        for (name, look), x, y, marker in zip(styles.items(), seconds, worst, cycle("os^vD")):
            shown = "NUTS (noise alone)" if name == "NUTS" else name
            handles[shown] = axes.scatter(
                x, y, sizes, marker=marker, facecolors="none", edgecolors=look["color"]
            )
        handles["limit of trust"] = axes.axhline(limit, color="black", linestyle=":", linewidth=1)
        axes.set(xscale="log", xlabel="Seconds for a fit, once compiled", ylabel=label)
        axes.set_ylim(0, 1.1 * max(limit, np.nanmax(np.ma.masked_invalid(worst))))
    legend(figure, dict(handles), "outside lower center", ncols=len(handles), handlelength=1.5)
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
