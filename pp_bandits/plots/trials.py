"""A trial's operating characteristics, in one scenario or several."""

import itertools

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.container import BarContainer
from matplotlib.figure import Figure

from pp_bandits.analyse import metrics, trials
from pp_bandits.core.numerals import counted, last_place, rounded
from pp_bandits.core.records import ENDINGS, FUTILITY
from pp_bandits.plots.bars import draw_bars
from pp_bandits.plots.palette import Looks, looks, unmarked, words
from pp_bandits.plots.sheet import Panels, Sheet, from_zero
from pp_bandits.plots.style import LIMIT, styled

HATCHES = ("", "////", "....", "xxxx", "\\\\\\\\")
MOST_SERIES = 24


@styled
def trial(
    runs: xr.Dataset,
    *,
    title: str | None = "Operating characteristics",
    bands: bool = True,
    ax: Panels | None = None,
) -> Figure:
    """Plot each trial design's endings, size, allocation, and the error of its estimate.

    Args:
        runs: The result of `pb.simulate` or `pb.sweep` with a `pb.Trial` among the policies,
            `(policy, seed, step)`. Each design in each scenario of a sweep has its own bars.
        title: The heading, over a line that gives the arms, runs and steps. None leaves out both.
        bands: Whether to draw the 95% intervals of the means over trials.
        ax: Four Axes to draw on, or three for the first three panels. By default, a new figure in
            the house style.

    Returns:
        The figure.
    """
    runs = _side_by_side(runs)
    summary = trials.trial(runs)
    arms = list(map(str, runs["arm_name"].values))
    hatched = zip(looks(runs["policy"].values).items(), itertools.cycle(HATCHES))
    designs = {name: look | {"hatch": hatch} for (name, look), hatch in hatched}
    most = int(runs["step"][-1])

    names = ["Outcomes", "Size", "Allocation"]
    has_fourth_panel = ax is None or np.size(np.array(ax, object)) == 4
    if "estimate_error" in runs and has_fourth_panel:
        names.append("The chosen arm's estimate")
    sheet = Sheet(ax, len(names), columns=2, height=5.2, width_ratios=[3, 2])
    of_endings, of_sizes, of_arms, *of_errors = sheet.panels

    _draw_shares(of_endings, summary, designs, _endings(runs), "trials", bands)
    shares = {f"share of {arm}": arm for arm in arms}
    handles = _draw_shares(of_arms, summary, designs, shares, "patients", bands)
    of_arms.set_xlabel("Arm")
    _draw_sizes(of_sizes, runs, looks(designs), most)
    for axes in of_errors:
        errors = summary.sel(quantity=["bias", "rmse"])
        draw_bars(axes, errors, "policy", designs, ["Bias", "RMSE"], bands)
        axes.axhline(0, **LIMIT)
        axes.set_ylabel("Error of its mean reward")

    about = f"{len(arms)} arms, {counted(runs.sizes['seed'], 'trial')} of at most {most:,} patients"
    if bands:
        about += "; 95% intervals"
    legend = list(zip(map(words, designs), handles, strict=True)) if len(designs) > 1 else []
    return sheet.finish(title, setting=about, names=names, legend=legend)


def _side_by_side(runs: xr.Dataset) -> xr.Dataset:
    """With a policy for each design at each point of a sweep."""
    runs = metrics.with_dims(runs, "policy", "seed")
    swept = [dim for dim in runs["regret"].dims if dim not in ("policy", "seed", "step")]
    if not swept:
        return runs
    dims = [*swept, "policy"]
    points = list(itertools.product(*(runs[dim].values.tolist() for dim in dims)))
    if len(points) > MOST_SERIES:
        raise ValueError(
            f"these runs hold {len(points):,} designs and scenarios, and a figure can show "
            f"{MOST_SERIES}; select some with runs.sel"
        )
    names = []
    for *values, policy in points:
        scenario = ", ".join(f"{dim} = {at}" for dim, at in zip(swept, values, strict=True))
        names.append(f"{policy}, {scenario}" if runs.sizes["policy"] > 1 else scenario)
    of_policies = [name for name, values in runs.data_vars.items() if "policy" in values.dims]
    last_step = runs[of_policies].isel(step=[-1]).reset_coords(drop=True)
    flat = last_step.stack(series=dims, create_index=False).drop_vars(dims)
    return flat.rename(series="policy").assign_coords(policy=names).transpose("policy", ...)


def _endings(runs: xr.Dataset) -> dict[str, str]:
    """The quantities about how these trials ended, and each one's label."""
    labels: dict[str, str] = {}
    if "succeeded" not in runs or runs["control"].isnull().any():
        labels |= {"winner": "Any winner", "right winner": "Best arm wins"}
    if "succeeded" in runs:
        for position, arm in enumerate(runs["arm_name"].values):
            if (runs["control"].fillna(position) != position).any():
                labels[f"success of {arm}"] = f"Arm {arm} succeeds"
        labels["false success"] = "Any false success"
    elif "control_beaten" in runs:
        labels["control beaten"] = "Control beaten"
    for ending in ENDINGS[FUTILITY:]:
        if "ending" in runs and (runs["ending"] == ending).any():
            labels[ending] = ending.capitalize()
    return labels


def _draw_shares(
    axes: Axes, summary: xr.Dataset, designs: Looks, labels: dict[str, str], whole: str, bands: bool
) -> list[BarContainer]:
    shown = summary.sel(quantity=list(labels))
    handles = draw_bars(axes, shown, "policy", designs, list(labels.values()), bands)
    axes.set_ylabel(f"Share of {whole}")
    from_zero(axes, "y", 1.1)
    # An error rate of 2% is a sliver, and the number that a protocol quotes.
    if len(designs) * len(labels) <= 10:
        for at, bars in enumerate(handles):
            design = shown.isel(policy=at)
            pairs = zip(design["mean"].values, design["se"].values, strict=True)
            texts = [_share_in_digits(mean, se) for mean, se in pairs]
            axes.bar_label(bars, texts, fontsize="x-small", padding=2)
    return handles


def _share_in_digits(mean: float, se: float) -> str:
    return "" if np.isnan(mean) else rounded(mean, last_place(mean, se) + int(se > 0))


def _draw_sizes(axes: Axes, runs: xr.Dataset, styles: Looks, most: int) -> None:
    for name, look in styles.items():
        sizes = np.sort(runs["size"].sel(policy=name).dropna("seed").values)
        steps = np.unique(np.hstack([0, sizes, most]))
        stopped = np.searchsorted(sizes, steps, "right") / max(1, len(sizes))
        axes.step(steps, stopped, where="post", **unmarked(look))
    axes.set(xlabel="Patients", ylabel="Share of trials ended")
    from_zero(axes, "y", 1.1)
