"""Figures of posteriors, through ArviZ. `fits` maps a label to a result of `pb.fit`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from pp_bandits.analyse.compare import flat_draws
from pp_bandits.analyse.verdict import MAX_SHIFT
from pp_bandits.core import validate
from pp_bandits.plots.style import WIDTH, legend, literal, looks, new_figure, styled

Fits = Mapping[str, xr.DataTree]
MOST_PARAMETERS = 24
# With ArviZ's default, a Gaussian's draws can seem to have two modes.
BANDWIDTH = "scott"


def _draws(fits: Fits, parameters: Sequence[str] | None) -> dict[str, xr.DataArray]:
    """Draws of the named parameters, or of the first few."""
    draws = {name: flat_draws(fit) for name, fit in fits.items()}
    known = next(iter(draws.values()))["parameter"].values.tolist()
    chosen = known[:MOST_PARAMETERS] if parameters is None else list(parameters)
    if unknown := [name for name in chosen if name not in known]:
        raise ValueError(f"no parameter {unknown[0]!r} among {validate.listing(known)}")
    return {name: each.sel(parameter=chosen) for name, each in draws.items()}


def _at(
    draws: dict[str, xr.DataArray], checkpoint: int | None
) -> tuple[int, dict[str, xr.DataArray]]:
    """One checkpoint, cut to a common shape, without which ArviZ draws nothing."""
    known = next(iter(draws.values()))["checkpoint"].values.tolist()
    count = known[-1] if checkpoint is None else checkpoint
    if count not in known:
        raise ValueError(f"no checkpoint {count} among {known}")
    length = min(each.sizes["chain"] * each.sizes["draw"] for each in draws.values())
    cut = {}
    for name, each in draws.items():
        values = each.sel(checkpoint=count).values.reshape(each.sizes["parameter"], 1, -1)[
            ..., :length
        ]
        coords = {
            "parameter": list(map(literal, each["parameter"].values)),
            "chain": [0],
            "draw": range(length),
        }
        cut[name] = xr.DataArray(values, coords, list(coords))
    return count, cut


def _tree(variables: Mapping[Any, xr.DataArray]) -> xr.DataTree:
    return xr.DataTree.from_dict({"posterior": xr.Dataset(variables)})


def _adopt(collection: Any, title: str, names: Sequence[str], **style: Any) -> Figure:
    """Take a figure that ArviZ made out of pyplot's hands, and finish it."""
    from matplotlib import pyplot

    figure: Figure = collection.viz["figure"].item()
    pyplot.close(figure)
    figure.suptitle(literal(title))
    handles = {name: Line2D([], [], **look | style) for name, look in looks(names).items()}
    legend(figure, handles, "outside lower center", ncols=len(names))
    return figure


@styled
def evolution(
    fits: Fits, *, parameters: Sequence[str] | None = None, title: str = "How the posterior evolves"
) -> Figure:
    """ArviZ's density of each parameter at each checkpoint; by default the first 24 parameters."""
    from arviz_stats.base import array_stats

    draws = _draws(fits, parameters)
    first = next(iter(draws.values()))
    names, checkpoints = first["parameter"].values, first["checkpoint"].values
    by_arm = np.unique(first["parameter_arm"].values, return_counts=True)[1]
    columns = len(by_arm) if 1 < len(by_arm) <= 4 and not np.ptp(by_arm) else min(3, len(names))
    rows = -(-len(names) // columns)
    figure = new_figure(title, height=1.1 + rows * (0.55 + 0.19 * len(checkpoints)))
    panels, handles = figure.subplots(rows, columns, squeeze=False, sharey=True).T.ravel(), {}
    for index, (axes, parameter) in enumerate(zip(panels, names, strict=False)):
        for name, look in looks(draws).items():
            for level, values in enumerate(draws[name].values[::-1, index]):
                if np.ptp(values):
                    grid, density, _ = array_stats.kde(values.ravel(), grid_len=128, bw=BANDWIDTH)
                    top = level + 0.85 * density / density.max()
                    (handles[name],) = axes.plot(grid, top, linewidth=1, **look)
                    axes.fill_between(grid, level, top, color=look["color"], alpha=0.12, lw=0)
        # A title with a given height spares matplotlib a search that takes most of the drawing.
        axes.set_title(literal(parameter), y=1, pad=2)
        axes.xaxis.set_major_locator(MaxNLocator(4))
    panels[0].set_yticks(range(len(checkpoints)), [f"{count:,}" for count in checkpoints[::-1]])
    for axes in panels[len(names) :]:
        axes.set_visible(False)
    figure.supylabel("Rows seen (densities scaled to one height)")
    legend(figure, handles, "outside lower center", ncols=len(draws))
    return figure


@styled
def forest(
    fits: Fits,
    *,
    checkpoint: int | None = None,
    parameters: Sequence[str] | None = None,
    title: str = "Posterior intervals",
) -> Figure:
    """Means with 50% and 95% intervals at one checkpoint, by default the last."""
    import arviz_plots

    count, draws = _at(_draws(fits, parameters), checkpoint)
    height = 1.3 + 0.27 * next(iter(draws.values())).sizes["parameter"]
    collection = arviz_plots.plot_forest(
        {name: _tree({"theta": each}) for name, each in draws.items()},
        labels=["parameter"],
        combined=True,
        ci_kind="eti",
        ci_probs=(0.5, 0.95),
        backend="matplotlib",
        aes={"color": ["model"]},
        visuals={"point_estimate": {"size": 14}},
        color=[look["color"] for look in looks(draws).values()],
        figure_kwargs={"figsize": (WIDTH, height), "layout": "constrained"},
    )
    labels, intervals = collection.viz["plot"].values
    labels.set_axis_off()
    intervals.set_xlabel("Value")
    heading = f"{title}\nafter {count:,} rows: mean, 50% and 95%"
    return _adopt(collection, heading, list(draws), linestyle="-")


@styled
def pair(
    fits: Fits,
    *,
    parameters: Sequence[str],
    checkpoint: int | None = None,
    title: str = "Joint posterior",
) -> Figure:
    """Draws of two or more parameters against each other, with their marginal densities."""
    import arviz_plots

    validate.whole("the number of parameters", len(parameters), low=2, high=6)
    count, draws = _at(_draws(fits, parameters), checkpoint)
    matrix = None
    for name, look in looks(draws).items():
        matrix = arviz_plots.plot_pair(
            _tree(
                {
                    "theta": draws[name]
                    .drop_vars("parameter")
                    .assign_coords(parameter=range(len(parameters)))
                }
            ),
            plot_matrix=matrix,
            stats={"dist": {"bw": BANDWIDTH}},
            backend="matplotlib",
            visuals={
                "scatter": {
                    "color": look["color"],
                    "alpha": 0.25,
                    "size": 3,
                    "width": 0,
                    "rasterized": True,
                },
                "dist": look,
                **dict.fromkeys(("xlabel", "ylabel", "credible_interval", "point_estimate"), False),
            },
            figure_kwargs={"figsize": (5.2, 5.2), "layout": "constrained"},
        )
    figure = _adopt(matrix, f"{title}\nafter {count:,} rows", list(draws))
    panels = np.array(figure.axes[: len(parameters) ** 2], object).reshape(len(parameters), -1)
    for index, parameter in enumerate(parameters):
        panels[-1, index].set_xlabel(literal(parameter))
        panels[index, 0].set_ylabel(literal(parameter) if index else "Density")
    return figure


@styled
def errors(report: xr.Dataset, *, title: str = "Error of the approximation") -> Figure:
    """From `pb.compare`: each arm's worst shift of a mean, and its worst ratio of sds."""
    figure = new_figure(title, height=3.2)
    (left, right), handles = figure.subplots(1, 2, sharex=True), {}
    left.set_xscale("symlog", linthresh=10)
    owners, counts = report["parameter_arm"].values, report["checkpoint"].values
    worst_first = abs(report["mean_shift"]).max("checkpoint").fillna(0).values.argsort()[::-1]
    shown = list(dict.fromkeys(owners[worst_first]))[:7]
    for owner, look in looks(o for o in dict.fromkeys(owners) if o in shown).items():
        own = report[["mean_shift", "mean_shift_se", "sd_ratio", "sd_ratio_se"]].isel(
            parameter=owners == owner
        )
        for axes, name, ideal in ((left, "mean_shift", 0), (right, "sd_ratio", 1)):
            worst = own.isel(parameter=abs(own[name] - ideal).fillna(0).argmax("parameter"))
            handles[owner or "all arms"] = axes.errorbar(
                counts,
                abs(worst[name]),
                1.96 * worst[f"{name}_se"],
                marker="o",
                markersize=3,
                elinewidth=0.7,
                **look,
            )[0]
    handles["limit of trust"] = left.axhline(MAX_SHIFT, color="black", linewidth=0.6)
    left.set(xlabel="Rows seen", ylabel="Worst shift of a mean, in sds", ylim=(0, None))
    left.set_xticks(counts, [f"{count:,}" for count in counts])
    left.minorticks_off()
    right.set(xlabel="Rows seen", ylabel="Worst ratio of sds")
    legend(figure, handles)
    return figure
