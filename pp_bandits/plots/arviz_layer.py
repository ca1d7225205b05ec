"""Have ArviZ draw on given axes, in ways that suit both its 0.x and its 1.x."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from pp_bandits.analyse.marginals import Beta, Drawn, Linked
from pp_bandits.core.arrays import Floats
from pp_bandits.plots.palette import Look

if TYPE_CHECKING:
    from arviz_plots import PlotCollection

QUANTILES = 2000


def draw_densities(
    panels: Sequence[Axes], curves: ArrayLike, look: Look, floors: ArrayLike | None = None
) -> None:
    """Each of `curves`, `[panel, x or y, point]`, on its panel, filled down to any `floors`.

    These are the visuals of `plot_dist`, which itself takes no given density before ArviZ 1.
    """
    from arviz_plots import visuals

    coords = {"curve": np.arange(len(panels))}
    theta = ("curve", "plot_axis", "point"), np.asarray(curves)
    density = xr.Dataset({"theta": theta}, coords | {"plot_axis": ["x", "y"]})
    collection = _collection(density, panels, coords)
    collection.map(visuals.line_xy, "dist", **look)
    if floors is not None:
        bottom = 0 * density.sel(plot_axis=["y"]) + np.reshape(floors, (-1, 1, 1))
        face = xr.concat([density, bottom], "plot_axis").rename(plot_axis="kwarg")
        face = face.assign_coords(kwarg=["x", "y_top", "y_bottom"])
        collection.map(visuals.fill_between_y, "face", data=face, color=look["color"], alpha=0.13)


def draw_intervals(
    axes: Axes,
    marginals: Sequence[Beta | Linked | Drawn],
    heights: Floats,
    masses: tuple[float, float],
    look: Look,
) -> None:
    """A row of a forest plot for each marginal, whose evenly spaced quantiles stand for draws."""
    import arviz_plots

    levels = (np.arange(QUANTILES) + 0.5) / QUANTILES
    theta = ("row", "chain", "draw"), [[each.quantiles(levels)] for each in marginals]
    coords = {"row": np.arange(len(marginals)), "chain": [0], "draw": np.arange(QUANTILES)}
    draws = xr.Dataset({"theta": theta}, coords)
    # ArviZ wants a second panel to write labels in; ours are ticks, so that one Axes will do.
    panels = [Figure().subplots(), axes]
    columns = {"column": ["labels", "forest"]}
    collection = _collection(draws, panels, columns, aes={"y": ["row"]}, y=list(heights))
    colour = {"color": look["color"]}
    point = {"marker": look["marker"], "size": 16, "facecolor": "white", "width": 1}
    visuals: dict[Any, Any] = {"trunk": colour, "twig": colour, "point_estimate": colour | point}
    arviz_plots.plot_forest(
        xr.DataTree.from_dict({"posterior": draws}),
        labels=[],
        combined=True,
        point_estimate="mean",
        ci_kind="eti",
        ci_probs=masses,
        plot_collection=collection,
        visuals=visuals | {"remove_axis": False, "ticklabels": False},
    )


def _collection(
    data: xr.Dataset, panels: Sequence[Axes], coords: Mapping[str, ArrayLike], **aesthetics: Any
) -> "PlotCollection":
    from arviz_plots import PlotCollection

    figure = np.array(panels[-1].figure, object)
    plot = np.array(panels, object)
    grid = xr.Dataset({"figure": ((), figure), "plot": ([*coords], plot)}, coords)
    return PlotCollection(data, xr.DataTree(grid), backend="matplotlib", **aesthetics)
