"""Figures of posteriors, drawn by ArviZ: from its formula where a fit has one, else from draws."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from pp_bandits.analyse.marginals import Joint, Marginals
from pp_bandits.core import validate
from pp_bandits.core.arrays import Floats
from pp_bandits.core.numerals import counted
from pp_bandits.plots.arviz_layer import draw_densities, draw_intervals
from pp_bandits.plots.palette import Look, looks, unmarked, words
from pp_bandits.plots.sheet import Panels, Sheet, literal, rows_for
from pp_bandits.plots.style import styled

Fits = xr.DataTree | Mapping[str, xr.DataTree]
MOST_PANELS = 6
MOST_ROWS = 24
MOST_DOTS = 1500
MASSES = (0.5, 0.95)
LEVELS = np.array([0.05, 0.5, 0.95])


def _read(fits: Fits) -> dict[str, Marginals]:
    # A DataTree is a mapping too.
    if isinstance(fits, xr.DataTree):
        fits = {fits.attrs.get("path", "Posterior").partition("-")[0]: fits}
    each = list(fits.values()) if isinstance(fits, Mapping) else []
    if not each or not all(isinstance(f, xr.DataTree) and "posterior" in f.children for f in each):
        raise ValueError("fits must be a result of pb.fit, or a dict of them by name")
    return {str(name): Marginals(fit) for name, fit in fits.items()}


def _shared(fits: Mapping[str, Marginals], kind: str, wanted: Sequence[Any] | None) -> list[Any]:
    """The wanted parameters or checkpoints; by default, those that every fit has."""
    first, *others = (getattr(fit, f"{kind}s") for fit in fits.values())
    known = [name for name in first if all(name in other for other in others)]
    wanted = [wanted] if isinstance(wanted, str) else wanted
    chosen = known if wanted is None else validate.listed(f"{kind}s", wanted)
    if kind == "parameter":  # A site's name stands for all its entries.
        entries = ([each for each in known if each.startswith(f"{name}[")] for name in chosen)
        chosen = [each for name, own in zip(chosen, entries, strict=True) for each in own or [name]]
    if unknown := [name for name in chosen if name not in known]:
        raise ValueError(f"no {kind} {unknown[0]!r} among {validate.listing(known)}")
    if not chosen:
        raise ValueError(f"there is no {kind} to draw that every fit has")
    return chosen


def _unshared(fits: Mapping[str, Marginals], kind: str) -> list[str]:
    each = [set(getattr(fit, f"{kind}s")) for fit in fits.values()]
    count = len(set.union(*each) - set.intersection(*each))
    return [f"Left out: {counted(count, kind)} that not every fit has"] if count else []


def _parameters(
    fits: Mapping[str, Marginals],
    wanted: Sequence[str] | None,
    checkpoints: Sequence[int],
    most: int,
) -> tuple[list[str], list[str]]:
    """The wanted parameters, or else those that matter most; and what that leaves out."""
    names = _shared(fits, "parameter", wanted)
    if wanted is not None:
        return names, []
    omitted = _unshared(fits, "parameter")
    if (extra := len(names) - most) <= 0:
        return names, omitted
    score, which = _importance(_quantiles(fits, names, checkpoints))
    kept = np.sort(np.argsort(-score, kind="stable")[:most])
    omitted.append(f"Left out: {extra:,} of {len(names):,} parameters, those {which}")
    return [names[at] for at in kept], omitted


def _quantiles(
    fits: Mapping[str, Marginals], names: Sequence[str], counts: Sequence[int]
) -> Floats:
    """`[fit, checkpoint, parameter, level]`."""
    each = itertools.product(fits.values(), counts, names)
    with np.errstate(all="ignore"):
        quantiles = [fit.of(name, count).quantiles(LEVELS) for fit, count, name in each]
    return np.reshape(quantiles, (len(fits), len(counts), len(names), -1))


def _importance(quantiles: Floats) -> tuple[Floats, str]:
    """Each parameter's score, in widths of its posterior, and words for those that score low."""
    fits, checkpoints = quantiles.shape[:2]
    with np.errstate(all="ignore"):
        width = np.ptp(quantiles, axis=-1)
        if fits > 1 or checkpoints > 1:
            axis = 0 if fits > 1 else 1
            which = "on which the fits differ least" if fits > 1 else "that change least"
            score = (np.ptp(quantiles, axis=axis).max(-1) / width.min(axis)).max(0)
        else:
            score = (abs(quantiles[..., 1]) / width)[0, 0]
            which = "least clearly apart from 0"
    # A constant has nothing to show, and a posterior that is not finite is the worst there is.
    score = np.where((width == 0).all((0, 1)), 0, score)
    return np.where(np.isfinite(quantiles).all((0, 1, 3)), score, np.inf), which


def _undrawn(values: Floats, why: str = "not finite") -> list[str]:
    """`values` is `[..., point]`, for each distribution in a figure."""
    count = int((~np.isfinite(values)).any(-1).sum())
    return [f"Left out as {why}: {counted(count, 'distribution')}"] if count else []


def _checkpoint(fits: Mapping[str, Marginals], wanted: int | None) -> int:
    return _shared(fits, "checkpoint", None if wanted is None else [wanted])[-1]


def _looks(fits: Mapping[str, Marginals]) -> dict[str, Look]:
    """Dashes only tell fits apart."""
    solid = {"linestyle": "-"} if len(fits) == 1 else {}
    return {name: look | solid for name, look in looks(fits).items()}


def _lines(styles: Mapping[str, Look]) -> list[tuple[str, Line2D]]:
    return [(words(name), Line2D([], [], **unmarked(look))) for name, look in styles.items()]


def _by_arm(fit: Marginals, names: list[str]) -> tuple[list[str], int]:
    """The panels' order and number of columns: a column an arm, if a few have as many each."""
    owned: dict[str, list[str]] = {}
    for name in names:
        owned.setdefault(fit.arms[fit.parameters.index(name)], []).append(name)
    if 1 < len(owned) <= 4 and len(set(map(len, owned.values()))) == 1:
        return list(itertools.chain(*zip(*owned.values(), strict=True))), len(owned)
    return names, 3


@styled
def evolution(
    fits: Fits,
    *,
    parameters: Sequence[str] | None = None,
    title: str | None = "How the posterior evolves",
    ax: Panels | None = None,
) -> Figure:
    """Plot each parameter's density at each checkpoint, in a panel of its own.

    Args:
        fits: A result of `pb.fit`, or a dict of them by name, which are overlaid.
        parameters: Names such as `"w[high, age]"`, or a site's, such as `"w"`. By default, those on
            which the fits differ most, or that change most in a single fit: six, or one an Axes.
        title: The heading. None leaves it out.
        ax: An Axes for each parameter, `(parameters,)`. By default, a new figure in the house
            style.

    Returns:
        The figure.
    """
    by_fit = _read(fits)
    checkpoints = _shared(by_fit, "checkpoint", None)
    most = MOST_PANELS if ax is None else np.array(ax, object).size
    names, omitted = _parameters(by_fit, parameters, checkpoints, most)
    columns = 1
    if ax is None:
        names, columns = _by_arm(next(iter(by_fit.values())), names)
    rows = rows_for(len(names), columns)
    height = 0.3 + max(1.8, rows * (0.5 + 0.2 * len(checkpoints)))
    sheet = Sheet(ax, len(names), columns=columns, height=height, sharey=True)

    # [fit, parameter, checkpoint, x or y, point]
    each = by_fit.values()
    styles = _looks(by_fit)
    curves = np.array([[[f.of(n, c).curve() for c in checkpoints] for n in names] for f in each])
    omitted += _unshared(by_fit, "checkpoint")
    omitted += _undrawn(curves.sum(-2), "constant or not finite")
    levels = np.arange(len(checkpoints))[::-1]
    peaks = np.fmax.reduce(curves[..., 1, :], axis=(0, -1), keepdims=True)
    curves[..., 1, :] = levels[:, None] + 0.85 * curves[..., 1, :] / peaks
    panels = [axes for axes in sheet.panels for _ in checkpoints]
    for of_fit, look in zip(curves, styles.values(), strict=True):
        thin = unmarked(look) | {"width": 1.1}
        draw_densities(panels, np.concatenate(of_fit), thin, np.tile(levels, len(names)))
    for axes in sheet.panels:
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.set_yticks(levels, [f"{count:,}" for count in checkpoints])
        axes.set_ylim(-0.05, len(checkpoints))
    sheet.label(x="Value", y="Rows seen")
    scaled = "Densities are scaled to one height in each row"
    return sheet.finish(title, setting=scaled, omitted=omitted, names=names, legend=_lines(styles))


@styled
def forest(
    fits: Fits,
    *,
    checkpoint: int | None = None,
    parameters: Sequence[str] | None = None,
    title: str | None = "Posterior intervals",
    ax: Axes | None = None,
) -> Figure:
    """Plot each parameter's mean, with its central 50% and 95% intervals, at one checkpoint.

    Args:
        fits: A result of `pb.fit`, or a dict of them by name.
        checkpoint: The number of rows seen. By default, the last checkpoint.
        parameters: Names such as `"w[high, age]"`, or a site's, such as `"w"`. By default, the 24
            on which the fits differ most, or that are most clearly not 0 in a single fit.
        title: The heading, over a line that gives the checkpoint. None leaves out both.
        ax: One Axes to draw on. By default, a new figure in the house style.

    Returns:
        The figure.
    """
    by_fit = _read(fits)
    count = _checkpoint(by_fit, checkpoint)
    names, omitted = _parameters(by_fit, parameters, [count], MOST_ROWS)
    omitted += _undrawn(_quantiles(by_fit, names, [count]))
    sheet = Sheet(ax, height=0.9 + (0.1 + 0.085 * len(by_fit)) * len(names))
    (axes,) = sheet.panels
    places = -np.arange(len(names))
    legend = []
    for at, (name, look) in enumerate(looks(by_fit).items()):
        marginals = [by_fit[name].of(parameter, count) for parameter in names]
        offset = 0.7 * ((len(by_fit) - 1) / 2 - at) / len(by_fit)
        draw_intervals(axes, marginals, places + offset, MASSES, look)
        handle = Line2D([], [], color=look["color"], marker=look["marker"], mfc="white", ms=4.5)
        legend.append((words(name), handle))
    axes.set_yticks(places, [literal(name, 40) for name in names])
    axes.set(xlabel="Value (mean, 50% and 95% intervals)", ylim=(places[-1] - 0.6, 0.6))
    axes.grid(axis="y", visible=False)
    about = f"after {counted(count, 'row')}"
    return sheet.finish(title, setting=about, omitted=omitted, legend=legend)


@styled
def pair(
    fits: Fits,
    *,
    parameters: Sequence[str],
    checkpoint: int | None = None,
    title: str | None = "Joint posterior",
    ax: Panels | None = None,
) -> Figure:
    """Plot parameters against each other, with their marginal densities on the diagonal.

    Contours hold 50% and 95% of each posterior. Unless it is a Gaussian, dots show its draws.

    Args:
        fits: A result of `pb.fit`, or a dict of them by name, which are overlaid.
        parameters: Two to six names such as `"w[high, age]"`, `(n,)`, or a site of so many.
        checkpoint: The number of rows seen. By default, the last checkpoint.
        title: The heading, over a line that gives the checkpoint. None leaves out both.
        ax: A grid of Axes `(n, n)`, of which those above the diagonal are hidden. For two
            parameters, one Axes gives the joint panel alone. By default, a new figure in the house
            style.

    Returns:
        The figure.
    """
    by_fit = _read(fits)
    names = _shared(by_fit, "parameter", parameters)
    count = _checkpoint(by_fit, checkpoint)
    n = validate.whole("the number of parameters", len(names), low=2, high=6)
    styles = _looks(by_fit)
    cells = [(1, 0)] if n == 2 and isinstance(ax, Axes) else list(np.ndindex(n, n))
    side = min(6.8, 2.4 * n)
    sheet = Sheet(ax, len(cells), columns=n, height=side - 0.2, width=side, sharex="col")
    for axes, (row, column) in zip(list(sheet.panels), cells, strict=True):
        if row < column:
            sheet.panels.remove(axes)
            axes.set_visible(False)
            continue
        if row == column:
            for name, look in styles.items():
                draw_densities([axes], [by_fit[name].of(names[row], count).curve()], unmarked(look))
            axes.set_ylim(0, None)
        else:
            both = names[column], names[row]
            _draw_joints(axes, [fit.joint(both, count) for fit in by_fit.values()], styles)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.set_xlabel(literal(names[column], 60 // n) if row == n - 1 else "")
        if row == column or column == 0:
            axes.set_ylabel("Density" if row == column else literal(names[row], 60 // n))
    about = f"after {counted(count, 'row')}; contours hold 50% and 95%"
    omitted = _undrawn(_quantiles(by_fit, names, [count]))
    return sheet.finish(title, setting=about, omitted=omitted, legend=_lines(styles))


def _draw_joints(axes: Axes, joints: Sequence[Joint], styles: Mapping[str, Look]) -> None:
    dots = []
    colours = []
    for joint, look in zip(joints, styles.values(), strict=True):
        line: Look = {"colors": look["color"], "linestyles": [look["linestyle"]], "zorder": 3}
        # A contour would stretch the axes to its whole mesh.
        limits = axes.dataLim.frozen()
        drawn = axes.contour(joint.x, joint.y, joint.mass, MASSES, linewidths=1.2, **line)
        axes.use_sticky_edges = False
        axes.dataLim.set(limits)
        for path in drawn.get_paths():
            axes.update_datalim(path.vertices)
        if joint.draws is not None:
            every = math.ceil(joint.draws.shape[1] / MOST_DOTS)
            dots.append(joint.draws[:, ::every])
            colours += [look["color"]] * dots[-1].shape[1]
    if dots:
        # Shuffled, so that no fit's dots lie on top of another's.
        order = np.random.default_rng(0).permutation(len(colours))
        x, y = np.hstack(dots)[:, order]
        axes.scatter(x, y, 2, np.array(colours)[order], alpha=0.18, linewidths=0, rasterized=True)
    axes.autoscale_view()
