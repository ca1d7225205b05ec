"""Figures that belong to one command."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.container import Container
from matplotlib.figure import Figure

from pp_bandits.analyse.marginals import Marginals
from pp_bandits.core.arrays import Floats
from pp_bandits.core.numerals import counted, given
from pp_bandits.envs.dose import LEVELS
from pp_bandits.plots.arviz_layer import draw_densities
from pp_bandits.plots.curves import draw_differences, setting
from pp_bandits.plots.palette import arm_looks, looks, unmarked, words
from pp_bandits.plots.sheet import Sheet, literal
from pp_bandits.plots.style import styled

ESTIMATORS = {
    "replay": "replay",
    "ips": "inverse propensity",
    "snips": "self-normalised",
    "dr": "doubly robust",
}


@styled
def beta_posteriors(fit: xr.DataTree, arms: Sequence[int], means: Sequence[float]) -> Figure:
    """A panel for each arm and checkpoint, each with its own height, so that all are legible."""
    marginals = Marginals(fit)
    pulls = fit.children["diagnostics"].dataset["pulls"].values
    counts = marginals.checkpoints
    look = unmarked(looks(["thompson"])["thompson"])
    shape = len(arms), len(counts)
    sheet = Sheet(None, math.prod(shape), columns=len(counts), height=0.3 + 1.45 * len(arms))
    each_arm = [marginals.parameters[arm] for arm in arms]
    curves = np.array([[marginals.of(name, n).curve() for n in counts] for name in each_arm])
    draw_densities(sheet.panels, np.concatenate(curves), look, floors=0)
    names = []
    for axes, (row, column) in zip(sheet.panels, np.ndindex(shape), strict=True):
        arm = arms[row]
        times = pulls[column, arms[row]]
        truth = axes.axvline(means[arm], color="black", linestyle=":", linewidth=1)
        low, high = np.quantile(np.append(curves[row, :, 0], means[arm]), [0, 1])
        margin = (high - low) / 20
        axes.set_xlim(low - margin if low > 0.3 else 0, high + margin if high < 0.7 else 1)
        axes.set_ylim(0, 1.1 * curves[row, column, 1].max())
        axes.set_ylabel("" if column else f"Arm {arm}\nDensity")
        names.append(f"Step {counts[column]:,}: {counted(times, 'pull')}")
    sheet.label(x="Probability of a reward")
    extra = len(means) - len(arms)
    return sheet.finish(
        "Posteriors in one Thompson run",
        setting=f"{len(means)} arms, {counts[-1]:,} steps",
        omitted=[f"Left out: {extra:,} of {len(means):,} arms"] if extra else [],
        names=names,
        legend=[("Exact Beta posterior", sheet.panels[0].lines[0]), ("True mean", truth)],
    )


@styled
def calibration(x: Floats, right: Floats, chances: Mapping[str, Floats], title: str) -> Figure:
    """How often each dose is right, and what models say, from patients needing least to most."""
    score = x @ np.linalg.lstsq(x.astype(float), right.argmax(0))[0]
    bins = np.array_split(np.argsort(score), 20)
    percentile = (np.arange(len(bins)) + 0.5) * 100 / len(bins)
    sheet = Sheet(None, 3, height=2.5, sharey=True)
    legend = dict[str, Artist | Container]()
    styles = looks(f"{name} model" for name in chances)
    for arm, axes in enumerate(sheet.panels):
        share = np.array([right[arm, rows].mean() for rows in bins])
        error = 1.96 * np.sqrt(share * (1 - share) / len(bins[-1]))
        legend["Observed (95% interval)"] = axes.errorbar(
            percentile, share, error, fmt="o", color="black", markersize=2.5, linewidth=0.7
        )
        for (name, look), chance in zip(styles.items(), chances.values(), strict=True):
            believed = [chance[arm, rows].mean() for rows in bins]
            (legend[words(name)],) = axes.plot(percentile, believed, **unmarked(look))
        # A linear model's chances can leave 0 to 1.
        axes.update_datalim([(0, 0), (100, 1)])
        axes.margins(0, 0.02)
    sheet.panels[0].set_ylabel("Chance that the dose is right")
    sheet.panels[1].set_xlabel("Patients by predicted need (percentile)")
    names = [f"{level.capitalize()} dose" for level in LEVELS]
    return sheet.finish(title, names=names, legend=list(legend.items()))


@styled
def race(runs: xr.Dataset, seconds: Mapping[str, float], title: str) -> Figure:
    """Regret and wall time of the same policy under each inference method."""
    sheet = Sheet(None, 2, height=2.7, width_ratios=[3, 2])
    left, right = sheet.panels
    legend = draw_differences(left, runs.sel(policy=list(seconds)), list(seconds)[-1], bands=True)
    labels = [literal(words(name), 12) for name in seconds]
    colours = [look["color"] for look in looks(seconds).values()]
    right.bar_label(right.bar(labels, list(seconds.values()), color=colours), fmt="%.3g s")
    right.set(ylabel="Seconds for all runs, once compiled")
    right.margins(y=0.12)
    right.grid(axis="x", visible=False)
    return sheet.finish(
        title, setting=setting(runs), names=["Paired regret", "Time"], legend=legend
    )


@styled
def headline(
    regret: xr.Dataset, fits: Mapping[str, xr.DataTree], best: float, about: str
) -> Figure:
    """Regret against the prior's width, beside some posteriors of an arm with no success."""
    sheet = Sheet(None, 2, height=2.8)
    left, right = sheet.panels
    scales = regret["prior_sd"].values
    legend = {}
    for name, look in looks(regret["policy"].values).items():
        of_policy = regret.sel(policy=name)
        half = of_policy["upper"] - of_policy["mean"]
        legend[words(name)] = left.errorbar(
            scales, of_policy["mean"], half, elinewidth=0.8, **look
        )[0]
    left.set(xscale="log", xlabel="Prior sd of each arm's logit", ylim=(0, None))
    left.set(ylabel="Regret (95% interval)", xticks=scales, xticklabels=list(map(given, scales)))
    left.minorticks_off()
    for name, look in looks(fits).items():
        marginals = Marginals(fits[name])
        curve = marginals.of(marginals.parameters[0], marginals.checkpoints[-1]).curve()
        draw_densities([right], [curve], unmarked(look), floors=0)
    legend["The best arm's logit"] = right.axvline(best, color="black", linestyle=":", linewidth=1)
    right.set(xlabel="The arm's logit", ylabel="Density", ylim=(0, None), xlim=(-16, 4))
    names = [
        "Thompson with each posterior",
        f"No success in {marginals.checkpoints[-1]}, prior sd 5",
    ]
    title = "With rare rewards, Laplace goes on trying bad arms"
    return sheet.finish(title, setting=about, names=names, legend=legend.items())


@styled
def estimates(result: xr.Dataset, title: str) -> Figure:
    """Each estimate of `pb.replay`, with its interval."""
    rows = result[["value", "lower", "upper"]].to_dataframe()
    # Not every estimator suits every policy, but a policy with no estimate keeps a row.
    known = rows["value"].notna()
    policy = rows.index.get_level_values("policy")
    rows = rows[known | ~(policy.isin(policy[known]) | policy.duplicated())]
    styles = looks(result["policy"].values)
    labels = [f"{words(name)} ({ESTIMATORS[estimator]})" for name, estimator in rows.index]
    sheet = _intervals(rows, labels, [styles[name]["color"] for name, _ in rows.index])
    sheet.label(x="Mean reward a step (95% interval)")
    return sheet.finish(title)


@styled
def arm_values(estimate: xr.Dataset, title: str) -> Figure:
    """Each arm's value from `pb.estimate`, with its interval."""
    styles = arm_looks(estimate["arm"].values)
    pulls = zip(styles, estimate["pulls"].values, strict=True)
    labels = [f"{arm} ({counted(n, 'pull')})" for arm, n in pulls]
    sheet = _intervals(estimate, labels, [look["color"] for look in styles.values()])
    sheet.label(x="Mean reward (95% interval, valid at any stopping time)", y="Arm")
    return sheet.finish(title)


def _intervals(
    rows: pd.DataFrame | xr.Dataset, labels: Sequence[str], colours: Sequence[str]
) -> Sheet:
    sheet = Sheet(None, height=0.9 + 0.25 * len(labels))
    places = -np.arange(len(labels))
    (axes,) = sheet.panels
    axes.hlines(places, rows["lower"], rows["upper"], colours, linewidth=2)
    axes.scatter(rows["value"], places, 24, colours, edgecolors="black", linewidths=0.5, zorder=3)
    # Such an interval cannot be drawn, and its dot alone would look certain.
    bounded = np.isfinite(np.asarray(rows["upper"] - rows["lower"]))
    notes = np.where(bounded, "", ": no finite interval")
    axes.set_yticks(places, [literal(a + b, 45) for a, b in zip(labels, notes, strict=True)])
    axes.set_ylim(0.4 - max(len(labels), 1), 0.6)
    axes.grid(axis="y", visible=False)
    return sheet
