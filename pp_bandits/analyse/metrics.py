"""Numbers with intervals over seeds, from the result of `pb.simulate`.

Each function returns a Dataset of `mean`, its standard error `se`, and a 95% interval from `lower`
to `upper`. One seed gives no interval: those are then NaN.
"""

import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import special

from pp_bandits.core import validate

Labelled = TypeVar("Labelled", xr.Dataset, xr.DataArray)


def with_dims(runs: Labelled, *dims: str) -> Labelled:
    """Put back any of these dimensions that selecting one policy or one seed took away."""
    return runs.expand_dims([dim for dim in dims if dim not in runs.dims])


def over_seeds(values: xr.DataArray) -> xr.Dataset:
    """The mean over seeds of any quantity, with its standard error and a 95% t interval.

    Args:
        values: An array with a `seed` dimension, `(seed, ...)`. NaN entries are left out.

    Returns:
        `mean`, `se`, `lower` and `upper`, over the other dimensions. With one seed, all but
        `mean` are NaN.
    """
    values = with_dims(values, "seed").astype(np.float64)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        n = values.count("seed")
        mean = values.mean("seed")
        se = values.std("seed", ddof=1) / np.sqrt(n)
    half = se * special.stdtrit(n - 1, 0.975)
    return xr.Dataset({"mean": mean, "se": se, "lower": mean - half, "upper": mean + half})


def regret(runs: xr.Dataset, *, realised: bool = False) -> xr.Dataset:
    """Each policy's cumulative regret at the last step.

    Args:
        runs: The result of `pb.simulate` or `pb.sweep`, `(policy, seed, step)`.
        realised: Whether to take the oracle's rewards minus the policy's. By default, regret is
            expected: the sum of the best arm's mean minus the chosen arm's.

    Returns:
        `mean`, `se`, `lower` and `upper` as in `over_seeds`, and `median`, each `(policy,)`.
        A sweep's dimensions are kept, here and in every metric.
    """
    final = runs["realised_regret" if realised else "regret"].isel(step=-1, drop=True)
    return over_seeds(final).assign(median=with_dims(final, "seed").median("seed"))


def paired_regret(runs: xr.Dataset, *, baseline: str, by_step: bool = False) -> xr.Dataset:
    """Each policy's final regret minus a baseline policy's, seed by seed.

    Policies meet the same rounds under one seed, so this is sharper than two separate intervals.

    Args:
        runs: The result of `pb.simulate` or `pb.sweep`, `(policy, seed, step)`.
        baseline: The name of the policy to subtract.
        by_step: Whether to give the difference at every recorded step, as a curve.

    Returns:
        `mean`, `se`, `lower` and `upper`, each `(policy,)`. Below 0 is better than the baseline.
    """
    if baseline not in runs["policy"]:
        names = validate.listing(runs["policy"].values.tolist())
        raise ValueError(f"no policy {baseline!r} among {names}")
    final = runs["regret"] if by_step else runs["regret"].isel(step=-1, drop=True)
    return over_seeds(final - final.sel(policy=baseline, drop=True))


def simple_regret(runs: xr.Dataset) -> xr.Dataset:
    """How far the recommended arm's mean falls short of the best arm's.

    Args:
        runs: The result of `pb.simulate` or `pb.sweep` with `recommend`, `(policy, seed, budget)`.

    Returns:
        `mean`, `se`, `lower` and `upper`, each `(policy, budget)`.
    """
    return over_seeds(_scores(runs, "simple_regret"))


def correct_selection(runs: xr.Dataset) -> xr.Dataset:
    """The share of recommendations that name an arm with the best mean.

    Args:
        runs: The result of `pb.simulate` or `pb.sweep` with `recommend`, `(policy, seed, budget)`.

    Returns:
        `mean`, `se`, `lower` and `upper`, each `(policy, budget)`.
    """
    return over_seeds(_scores(runs, "correct_selection"))


def _scores(runs: xr.Dataset, name: str) -> xr.DataArray:
    if name not in runs:
        raise ValueError("these runs hold no recommendations; simulate them with recommend=[...]")
    return runs[name]


def reward(runs: xr.Dataset, *, edges: Sequence[int] | None = None) -> xr.Dataset:
    """The mean reward a step, which for 0/1 rewards is the share right.

    Args:
        runs: The result of `pb.simulate` or `pb.sweep`, `(policy, seed, step)`.
        edges: Increasing recorded steps, `(windows + 1,)`. `[0, 200, 1000]` gives the windows of
            steps 1-200 and 201-1000. By default, the whole run.

    Returns:
        `mean`, `se`, `lower` and `upper`, each `(policy,)`, or `(policy, window)` with `edges`.
    """
    return over_seeds(_rates(runs, "total_reward", edges))


def best_arm_share(runs: xr.Dataset, *, edges: Sequence[int] | None = None) -> xr.Dataset:
    """The share of steps in which the arm chosen had the highest mean.

    Args:
        runs: The result of `pb.simulate` or `pb.sweep`, `(policy, seed, step)`.
        edges: The windows' edges, `(windows + 1,)`, as in `reward`. By default, the whole run.

    Returns:
        `mean`, `se`, `lower` and `upper`, each `(policy,)`, or `(policy, window)` with `edges`.
    """
    return over_seeds(_rates(runs, "best_pulls", edges))


def stuck(runs: xr.Dataset, *, last: int = 100) -> xr.Dataset:
    """The share of runs that chose the best arm in fewer than half of their last steps.

    Args:
        runs: The result of `pb.simulate` or `pb.sweep`, `(policy, seed, step)`.
        last: How many steps to judge by. The window is widened to start at a recorded step.

    Returns:
        `mean`, `se`, `lower` and `upper`, each `(policy,)`.
    """
    steps = runs["step"].values
    start = steps[steps <= steps[-1] - validate.whole("last", last)].max(initial=0)
    share = _rates(runs, "best_pulls", [start, steps[-1]]).squeeze("window", drop=True)
    return over_seeds((share < 0.5).where(share.notnull()))


def arm_shares(runs: xr.Dataset, *, where: xr.DataArray | None = None) -> xr.Dataset:
    """Each arm's share of the recorded steps, or of those in a subgroup.

    Args:
        runs: The result of `pb.simulate` or `pb.sweep`, `(policy, seed, step)`.
        where: Which steps count: booleans over any of `(policy, seed, step)`, such as
            `(runs["best_arm"] == 2) & (runs["step"] > 3000)`. By default, all.

    Returns:
        `mean`, `se`, `lower` and `upper`, each `(policy, arm_name)`.
    """
    member = xr.ones_like(runs["step"], bool) if where is None else where
    size = (member & (runs["arm"] >= 0)).sum("step")
    pulls = [((runs["arm"] == arm) & member).sum("step") for arm in range(runs.sizes["arm_name"])]
    by_arm = xr.concat(pulls, runs["arm_name"]).transpose(..., "arm_name")
    return over_seeds(by_arm / size.where(size > 0))


def sliding(runs: xr.Dataset, total: str, window: int, at: NDArray[np.int_]) -> xr.Dataset:
    """A running total's rate in the `window` steps up to each of the steps in positions `at`.

    A window is widened to start at a recorded step; `width` gives its length.
    """
    steps = np.append(0, runs["step"].values)
    ends = steps[at + 1]
    starts = steps[np.searchsorted(steps, ends - window, side="right").clip(1) - 1]

    def rise(values: xr.DataArray) -> xr.DataArray:
        before = values.reindex(step=starts, fill_value=0).assign_coords(step=ends)
        return values.sel(step=ends).astype(np.float64) - before

    played = rise(_played(runs))
    rates = rise(runs[total]) / played.where(played > 0)
    return over_seeds(rates).assign_coords(width=("step", ends - starts))


def _played(runs: xr.Dataset) -> xr.DataArray:
    """The rounds played by each step; a trial that has stopped plays no more."""
    steps = runs["step"].copy(data=runs["step"].values).rename("played")
    return xr.ufuncs.minimum(steps, runs["size"]) if "right_winner" in runs else steps


def _rates(runs: xr.Dataset, total: str, edges: Sequence[int] | None) -> xr.DataArray:
    """The rise of a running total for each round played."""
    played = _rises(_played(runs), edges)
    return _rises(runs[total], edges) / played.where(played > 0)


def _rises(total: xr.DataArray, edges: Sequence[int] | None) -> xr.DataArray:
    if edges is None:
        return total.isel(step=-1, drop=True).astype(np.float64)
    edges = validate.listed("edges", edges)
    if len(edges) < 2 or (np.diff(edges) <= 0).any():
        raise ValueError(f"edges must be two or more increasing steps, not {list(edges)}")
    if missing := sorted(set(edges) - {0} - set(total["step"].values.tolist())):
        raise ValueError(
            f"step {missing[0]} was not recorded; choose other edges, or record_every=1"
        )
    at = total.reindex(step=list(edges), fill_value=0).astype(np.float64).drop_vars("step")
    labels = [f"{start + 1}-{stop}" for start, stop in pairwise(edges)]
    return at.diff("step").rename(step="window").assign_coords(window=labels)
