"""Figures of what `pb.assess` judges, over its seeds."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy import stats

from pp_bandits.analyse import assessed, metrics
from pp_bandits.analyse.verdict import MAX_DISAGREEMENT, MAX_SHIFT
from pp_bandits.core.numerals import counted
from pp_bandits.plots.curves import one_point, setting
from pp_bandits.plots.palette import Look, Looks, looks, words
from pp_bandits.plots.sheet import Panels, Sheet, from_zero, rows_for, with_interval
from pp_bandits.plots.style import LIMIT, percent, styled

MOST_ARMS = 5
LEVELS = 40


def _judged(runs: xr.Dataset, name: str) -> tuple[xr.Dataset, Looks]:
    """The policies that have this variable, and their looks among all."""
    assessed.require(runs, name)
    runs = metrics.with_dims(one_point(runs), "checkpoint")
    styles = looks(runs["policy"].values)
    known = runs[name].notnull()
    runs = runs.isel(policy=known.any([dim for dim in known.dims if dim != "policy"]))
    if not runs.sizes["policy"]:
        raise ValueError(f"{name} is unknown for every policy in these runs")
    return runs, {policy: styles[policy] for policy in runs["policy"].values.tolist()}


def _by_checkpoint(
    axes: Axes, summary: xr.Dataset, styles: Looks, bands: bool
) -> dict[str, Artist]:
    """Draw each policy's means side by side, and give the legend."""
    places = np.arange(summary.sizes["checkpoint"])
    legend = {}
    for at, (name, look) in enumerate(styles.items()):
        of_policy = summary.sel(policy=name)
        offset = 0.4 * (at - (len(styles) - 1) / 2) / len(styles)
        half = (of_policy["upper"] - of_policy["mean"]).values if bands else None
        drawn = axes.errorbar(
            places + offset, of_policy["mean"], half, lw=1.1, elinewidth=0.7, **look
        )
        legend[words(name)] = drawn[0]
    axes.set_xticks(places, [f"{count:,}" for count in summary["checkpoint"].values])
    axes.set_xlim(-0.5, len(places) - 0.5)
    axes.grid(axis="x", visible=False)
    return legend


def _highest(means: xr.DataArray, dim: str, why: str) -> tuple[list[str], list[str]]:
    """The arms to draw, in their order, and words for those left out."""
    score = means.fillna(0).max([each for each in means.dims if each != dim]).values
    kept = np.sort(np.argsort(-score, kind="stable")[:MOST_ARMS])
    extra = len(score) - len(kept)
    omitted = [f"Left out: {extra:,} of {len(score):,} arms, those {why}"] if extra else []
    return means[dim].values[kept].tolist(), omitted


def _sheet(ax: Panels | None, count: int, sharey: bool = False) -> Sheet:
    columns = 2 if count == 4 else 3
    return Sheet(
        ax, count, columns=columns, height=0.4 + 2 * rows_for(count, columns), sharey=sharey
    )


def errors_over_seeds(
    runs: xr.Dataset, title: str | None, bands: bool, ax: Panels | None
) -> Figure:
    runs, styles = _judged(runs, "mean_shift")
    shifts = assessed.errors(runs, by_arm=True).sel(quantity="worst shift")
    arms, omitted = _highest(shifts["mean"], "parameter_arm", "with the least error")
    sheet = _sheet(ax, len(arms) + 1)
    top = 1.1 * max(MAX_SHIFT, float(shifts["upper"].fillna(shifts["mean"]).max()))
    for axes, arm in zip(sheet.panels, arms, strict=False):
        _by_checkpoint(axes, shifts.sel(parameter_arm=arm), styles, bands)
        axes.axhline(MAX_SHIFT, **LIMIT)
        axes.set_ylabel("Worst shift, in sds")
        from_zero(axes, "y", top)
    last = sheet.panels[-1]
    legend = _by_checkpoint(last, metrics.over_seeds(runs["disagreement"]), styles, bands)
    legend["Limit of trust"] = last.axhline(MAX_DISAGREEMENT, **LIMIT)
    last.set_ylabel("Thompson choices changed")
    from_zero(last, "y")
    last.yaxis.set_major_formatter(percent)
    sheet.label(x="Rows seen")
    names = [*("Shared" if arm == assessed.SHARED else f"Arm: {arm}" for arm in arms), "Decisions"]
    about = f"means over {counted(runs.sizes['seed'], 'run')}"
    if bands:
        about += ", with 95% intervals"
    return sheet.finish(title, setting=about, omitted=omitted, names=names, legend=legend.items())


@styled
def p_best(
    runs: xr.Dataset,
    *,
    title: str | None = "Each arm's chance of being best",
    bands: bool = True,
    ax: Panels | None = None,
) -> Figure:
    """Plot each arm's `p_best` under each policy's posterior, beside the reference's on its rows.

    Args:
        runs: The result of `pb.assess`, `(policy, seed, checkpoint)`.
        title: The heading. None leaves it out.
        bands: Whether to draw the 95% intervals of the means over runs.
        ax: An Axes for each arm, or for the five likeliest. By default, a new figure.

    Returns:
        The figure.
    """
    runs, styles = _judged(runs, "p_best")
    chances = metrics.over_seeds(runs["p_best"])
    arms, omitted = _highest(chances["mean"], "arm_name", "least likely to be best")
    sheet = _sheet(ax, len(arms))
    ring: Look = {"linestyle": "none", "marker": "o", "markersize": 8, "markerfacecolor": "none"}
    for axes, arm in zip(sheet.panels, arms, strict=True):
        legend = _by_checkpoint(axes, chances.sel(arm_name=arm), styles, bands)
        if "reference_p_best" in runs:
            exact = metrics.over_seeds(runs["reference_p_best"].sel(arm_name=arm))
            rings = {name: ring | {"color": look["color"]} for name, look in styles.items()}
            _by_checkpoint(axes, exact, rings, bands=False)
            legend["Reference, on the same rows"] = Line2D([], [], color="black", **ring)
        from_zero(axes, "y")
    sheet.label(x="Rows seen", y=with_interval("Chance of being best", bands))
    names = [f"Arm: {arm}" for arm in arms]
    about = setting(runs)
    return sheet.finish(title, setting=about, omitted=omitted, names=names, legend=legend.items())


@styled
def ranks(
    runs: xr.Dataset,
    *,
    checkpoint: int | None = None,
    title: str | None = "Calibration",
    ax: Panels | None = None,
) -> Figure:
    """Plot how far the true parameters' ranks are from uniform, with a line for each parameter.

    An exact posterior keeps all its lines inside the band in at least 95% of studies. One that is
    too narrow rises and then dips, and one that is shifted bows to one side.

    Args:
        runs: The result of `pb.assess` under `pb.envs.FromPrior`, `(policy, seed, checkpoint)`.
        checkpoint: The number of rows seen. By default, the last checkpoint.
        title: The heading. None leaves it out.
        ax: An Axes for each policy that has ranks. By default, a new figure in the house style.

    Returns:
        The figure.
    """
    runs, styles = _judged(runs, "rank")
    known: Sequence[int] = runs["checkpoint"].values.tolist()
    if (count := known[-1] if checkpoint is None else checkpoint) not in known:
        raise ValueError(f"no checkpoint {count!r} among {known}")
    sheet = _sheet(ax, len(styles), sharey=True)
    levels = np.linspace(0, 1, LEVELS + 1)
    for axes, (name, look) in zip(sheet.panels, styles.items(), strict=True):
        of_policy = runs["rank"].sel(policy=name, checkpoint=count).dropna("parameter", how="all")
        by_parameter = of_policy.dropna("seed").transpose("parameter", "seed").values
        for ascending in np.sort(by_parameter):
            excess = np.searchsorted(ascending, levels, "right") / len(ascending) - levels
            axes.plot(levels, excess, color=look["color"], linewidth=0.8)
        # Bonferroni's, over the levels and the parameters. It narrows to see errors in the tails.
        n_runs = max(1, by_parameter.shape[1])
        risk = 0.05 / LEVELS / max(1, len(by_parameter))
        low, high = np.array(stats.binom.interval(1 - risk, n_runs, levels)) / n_runs - levels
        band = axes.fill_between(levels, low, high, color="#E4E4E4", zorder=0)
    sheet.label(x="Rank of the true value", y="CDF of ranks, less uniform's")
    about = f"{counted(runs.sizes['seed'], 'run')}, after {counted(count, 'row')}"
    legend = [("95% band for all the lines", band)]
    return sheet.finish(title, setting=about, names=list(map(words, styles)), legend=legend)
