"""Figures of what `pb.compare` reports, against the limits behind its verdicts."""

import math
from typing import NamedTuple

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy import special

from pp_bandits.analyse import metrics
from pp_bandits.analyse.verdict import MAX_DISAGREEMENT, MAX_SD_FACTOR, MAX_SHIFT, MAX_TAIL_ERROR
from pp_bandits.core.arrays import Floats
from pp_bandits.plots.assessments import errors_over_seeds
from pp_bandits.plots.palette import Look, arm_looks, looks, words
from pp_bandits.plots.sheet import Panels, Sheet
from pp_bandits.plots.style import LIMIT, percent, styled

MOST_ARMS = 6
# An axis that must reach past FAR is linear up to NEAR, and logarithmic from there.
NEAR = 1
FAR = 10
OFF_SCALE: Look = {"marker": "$↑$", "markersize": 8, "linestyle": "none", "clip_on": False}
WHOLE = {"color": "#555555", "linestyle": "-", "marker": "D"}
VERDICTS: dict[str, Look] = {
    "not trusted": {"facecolor": "#F0F0F0", "linewidth": 0},
    "no verdict": {"facecolor": "none", "edgecolor": "#D5D5D5", "hatch": "///", "linewidth": 0},
}


class _Error(NamedTuple):
    name: str
    label: str
    limits: tuple[float, ...]


ERRORS = {
    "mean_shift": _Error("Means", "Worst shift, in sds", (MAX_SHIFT,)),
    "sd_ratio": _Error("Widths", "Worst ratio of sds", (1 / MAX_SD_FACTOR, MAX_SD_FACTOR)),
    "tail_error": _Error("Tails", "Worst error of a 5% tail", (MAX_TAIL_ERROR,)),
    "disagreement": _Error("Decisions", "Thompson choices changed", (MAX_DISAGREEMENT,)),
}


def _severity(report: xr.Dataset, kind: str) -> xr.DataArray:
    """An error as a multiple of its limit, measured as the verdict measures it."""
    if kind != "sd_ratio":
        return abs(report[kind]) / ERRORS[kind].limits[0]
    with np.errstate(divide="ignore"):
        return abs(xr.ufuncs.log(report[kind])) / math.log(MAX_SD_FACTOR)


def _worst(report: xr.Dataset, kind: str) -> tuple[Floats, Floats]:
    """The worst parameter's error at each checkpoint, and its standard error."""
    error = report[[kind, f"{kind}_se"]]
    if "parameter" in error.dims:
        error = error.isel(parameter=_severity(error, kind).fillna(0).argmax("parameter"))
    se = error[f"{kind}_se"]
    return abs(error[kind]).values, se.where(np.isfinite(se)).values


def _by_arm(report: xr.Dataset) -> tuple[list[tuple[str, xr.Dataset, Look]], list[str]]:
    """Each arm's parameters, and the shared ones. Of many arms, the better ones go together."""
    owners = report["parameter_arm"].values
    arms = list(map(str, report["arm"].values))
    kinds = [kind for kind in ERRORS if "parameter" in report[kind].dims]
    worst = np.max([_severity(report, k).fillna(0).max("checkpoint") for k in kinds], 0)
    ranked = [arm for arm in dict.fromkeys(owners[np.argsort(-worst)]) if arm in arms]
    shown = arm_looks(arm for arm in arms if arm in ranked[:MOST_ARMS])
    groups = [(f"Arm: {arm}", report.isel(parameter=owners == arm), shown[arm]) for arm in shown]
    if (rest := ~np.isin(owners, list(shown))).any():
        name = "Other parameters" if shown else "All arms"
        look = WHOLE | {"marker": "x"} if shown else WHOLE
        groups.append((name, report.isel(parameter=rest), look))
    extra = len(ranked) - len(shown)
    pooled = f"{extra:,} of {len(ranked):,} arms, those with the least error"
    return groups, [f"Pooled in “Other parameters”: {pooled}"] if extra else []


def _on_scale(axes: Axes, x: Floats, y: Floats, look: Look, legend: dict[str, Artist]) -> Floats:
    """`y` with gaps where it is not finite. Those places get an arrow at the panel's top."""
    if (off := ~np.isfinite(y)).any():
        top = axes.get_xaxis_transform()
        axes.plot(x[off], np.full(off.sum(), 0.97), transform=top, color=look["color"], **OFF_SCALE)
        legend["Infinite or undefined"] = Line2D([], [], color="black", **OFF_SCALE)
    return np.where(off, np.nan, y)


@styled
def errors(
    report: xr.Dataset,
    *,
    title: str | None = "Error of the approximation",
    bands: bool = True,
    ax: Panels | None = None,
) -> Figure:
    """Plot the four errors that a verdict rests on, each against its limits of trust.

    A line gives the worst error among an arm's parameters, and shading marks the checkpoints that
    are not trusted. Past the six worst arms, the rest share a line, and the figure counts them. In
    a report on several fits, each fit has a line, and nothing is shaded. For the runs of
    `pb.assess`, each of up to five arms has a panel of its worst shift, then come the choices
    changed, and each policy has a line.

    Args:
        report: The result of `pb.compare`, `(checkpoint, parameter)` or
            `(method, checkpoint, parameter)`; or that of `pb.assess`.
        title: The heading. None leaves it out.
        bands: Whether to draw the 95% intervals, of Monte Carlo error or over seeds.
        ax: Four Axes to draw on, `(4,)` or `(2, 2)`; for runs, one for each panel. By default, a
            new figure in the house style.

    Returns:
        The figure.
    """
    if not isinstance(report, xr.Dataset) or "mean_shift" not in report:
        raise ValueError("plots.errors takes a result of pb.compare, or of pb.assess")
    if "seed" in report.coords:
        return errors_over_seeds(report, title, bands, ax)
    report = metrics.with_dims(report, "checkpoint")
    if "method" in report["mean_shift"].dims:
        styles = looks(report["method"].values)
        parts = wholes = [(words(m), report.sel({"method": m}), styles[m]) for m in styles]
        verdicts = []
        omitted = list[str]()
    else:
        (parts, omitted) = _by_arm(report)
        wholes = [("All arms", report, WHOLE)]
        verdicts = report["verdict"].values.tolist()
    sheet = Sheet(ax, len(ERRORS), columns=2, height=4.4)
    legend = dict[str, Artist]()
    places = np.arange(report.sizes["checkpoint"])
    keys = dict[str, Artist]()
    for axes, (kind, error) in zip(sheet.panels, ERRORS.items(), strict=True):
        groups = parts if "parameter" in report[kind].dims else wholes
        for at, (name, part, look) in enumerate(groups):
            value, se = _worst(part, kind)
            beside = places + 0.4 * (at - (len(groups) - 1) / 2) / len(groups)
            value = _on_scale(axes, beside, value, look, keys)
            interval = 1.96 * se if bands else None
            drawn = axes.errorbar(beside, value, interval, linewidth=1.1, elinewidth=0.7, **look)
            legend[name] = drawn[0]
        _draw_limits(axes, error.limits)
        for place, verdict in enumerate(verdicts):
            if verdict in VERDICTS:
                axes.axvspan(place - 0.5, place + 0.5, zorder=0, **VERDICTS[verdict])
        axes.set_xticks(places, [f"{count:,}" for count in report["checkpoint"].values])
        axes.set(ylabel=error.label, xlim=(-0.5, len(places) - 0.5))
        axes.grid(axis="x", visible=False)
    for axes in sheet.panels[2:]:
        axes.yaxis.set_major_formatter(percent)
    sheet.label(x="Rows seen")
    legend |= keys | {"Limit of trust": Line2D([], [], **LIMIT)}
    legend |= {v.capitalize(): Patch(**look) for v, look in VERDICTS.items() if v in verdicts}
    about = "with 95% Monte Carlo intervals" if bands else ""
    names = [error.name for error in ERRORS.values()]
    return sheet.finish(title, setting=about, omitted=omitted, names=names, legend=legend.items())


def _draw_limits(axes: Axes, limits: tuple[float, ...]) -> None:
    """One limit is on a size, which starts from 0; two are on a ratio."""
    for limit in limits:
        axes.axhline(limit, **LIMIT)
    low = min(axes.dataLim.y0, limits[0])
    high = max(axes.dataLim.y1, limits[-1])
    low = 0 if len(limits) == 1 else max(low, 0)
    if high > FAR:
        # Else one gross error would flatten the limits and every other error onto 0.
        axes.set_yscale("symlog", linthresh=NEAR, linscale=math.log10(high) / 2)
    scale = axes.yaxis.get_transform()
    ends = scale.transform(np.array([low, high]))
    margins = np.ptp(ends) / 10 * np.array([-1 if len(limits) > 1 else -1 / 3, 1])
    axes.set_ylim(*scale.inverted().transform(ends + margins))


@styled
def cost(report: xr.Dataset, title: str) -> Figure:
    """Each method's worst errors against its time, from `pb.compare` of a dict of fits."""
    sheet = Sheet(None, 2, height=2.7)
    legend = dict[str, Artist]()
    keys = dict[str, Artist]()
    sizes = np.linspace(12, 60, report.sizes["checkpoint"])
    styles = looks([*report["method"].values, "NUTS"])
    seconds = [*report["seconds"].values, report["reference_seconds"].values]
    # The worst of many errors is above 0 by chance alone, even for an exact method.
    chance = special.ndtri((1 + 0.5 ** (1 / report.sizes["parameter"])) / 2)
    # Too narrow by a factor is as bad as too wide by it.
    excess = xr.ufuncs.maximum(report["sd_ratio"], 1 / report["sd_ratio"]) - 1
    panels = {
        "mean_shift": (abs(report["mean_shift"]), MAX_SHIFT, "Worst shift, in sds"),
        "sd_ratio": (excess, MAX_SD_FACTOR - 1, "Worst excess of the larger sd"),
    }
    for axes, (kind, (error, limit, label)) in zip(sheet.panels, panels.items(), strict=True):
        noise = chance * report[f"{kind}_se"].mean(["parameter", "method"])
        worst = [*error.max("parameter").values, noise.values]
        for (name, look), x, y in zip(styles.items(), seconds, worst, strict=True):
            y = _on_scale(axes, x, y, look, keys)
            legend[name] = axes.scatter(
                x, y, sizes, marker=look["marker"], facecolors="none", edgecolors=look["color"]
            )
        keys["Within NUTS's own noise"] = axes.axhspan(0, noise.max(), color="#E4E4E4", zorder=0)
        axes.set(xscale="log", ylabel=label)
        _draw_limits(axes, (limit,))
    sheet.panels[1].yaxis.set_major_formatter(percent)
    sheet.label(x="Seconds for a fit, once compiled")
    legend |= keys | {"Limit of trust": Line2D([], [], **LIMIT)}
    about = "one mark a checkpoint, larger for more rows"
    names = [ERRORS[k].name for k in panels]
    return sheet.finish(title, setting=about, names=names, legend=legend.items())
