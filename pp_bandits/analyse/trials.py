"""A trial design's operating characteristics, from its runs."""

import numpy as np
import xarray as xr

from pp_bandits.analyse.metrics import over_seeds, with_dims
from pp_bandits.core.records import ENDINGS, REASONS


def trial(runs: xr.Dataset) -> xr.Dataset:
    """A trial design's operating characteristics.

    Args:
        runs: The result of `pb.simulate` or `pb.sweep` with a `pb.Trial` among the policies,
            `(policy, seed, step)`.

    Returns:
        `mean`, `se`, `lower` and `upper`, each `(policy, quantity)`. The quantities `winner` and
        `right winner` are the shares of trials that declared one, and that declared the arm whose
        mean is higher than every other's. Then come `size`, and each arm's `share of` it.
        Then the share of each ending: `superiority`, `futility`, `equivalence` and `limit`;
        `control beaten`, in which some arm succeeded; the size's percentiles `size 10%`, `size 50%`
        and `size 90%`; and the `bias` and the `rmse` of the chosen arm's estimate. Then
        `false success`, in which an arm succeeded whose true lead is no more than the least margin
        of success. Last, for each arm, come `success of`, `inferiority of`, `futility of`,
        `equivalence of` and `size of` it. What a policy lacks, such as a control, is NaN.
    """
    if "right_winner" not in runs:
        raise ValueError("these runs have no pb.Trial among their policies")
    declared = (runs["winner"] >= 0).where(runs["winner"].notnull())
    of_runs = {"winner": declared, "right winner": runs["right_winner"], "size": runs["size"]}
    for arm in runs["arm_name"].values:
        of_runs[f"share of {arm}"] = runs["pulls"].sel(arm_name=arm, drop=True) / runs["size"]
    summaries = {name: over_seeds(values) for name, values in of_runs.items()}
    if "ending" in runs:  # Runs that were stored before format 3 have none.
        ending = runs["ending"]
        for name in ENDINGS[1:]:
            summaries[name] = over_seeds((ending == name).where(ending != ""))
    if "control_beaten" in runs:
        summaries["control beaten"] = over_seeds(runs["control_beaten"])
    summaries |= {
        f"size {level}%": _percentile(runs["size"], level / 100) for level in (10, 50, 90)
    }
    if "estimate_error" in runs:
        squares = over_seeds(runs["estimate_error"] ** 2)
        rmse = squares.clip(0) ** 0.5
        summaries["bias"] = over_seeds(runs["estimate_error"])
        summaries["rmse"] = rmse.assign(se=squares["se"] / (2 * rmse["mean"]))
    if "false_success" in runs:
        summaries["false success"] = over_seeds(runs["false_success"])
    summaries |= {name: over_seeds(values) for name, values in _of_each_arm(runs).items()}
    whole = xr.concat(summaries.values(), "quantity", coords="minimal", compat="override")
    return whole.assign_coords(quantity=list(summaries)).transpose(..., "quantity")


def _of_each_arm(runs: xr.Dataset) -> dict[str, xr.DataArray]:
    by_arm = {}
    if "succeeded" in runs:
        position = runs["arm_name"].copy(data=np.arange(runs.sizes["arm_name"]))
        by_arm["success"] = runs["succeeded"].where(position != runs["control"])
    if "dropped_for" in runs:
        is_trial = runs["dropped_at"].notnull()
        by_arm |= {why: (runs["dropped_for"] == why).where(is_trial) for why in REASONS[1:]}
    by_arm["size"] = runs["pulls"]
    return {
        f"{quantity} of {arm}": values.sel(arm_name=arm, drop=True)
        for quantity, values in by_arm.items()
        for arm in runs["arm_name"].values
    }


def _percentile(values: xr.DataArray, level: float) -> xr.Dataset:
    """With the interval that order statistics give, and a quarter of its width as the error."""
    values = with_dims(values, "seed")
    reach = 1.96 * np.sqrt(level * (1 - level) / values.sizes["seed"])
    levels = np.clip([level, level - reach, level + reach], 0, 1)
    quantiles = values.quantile(levels, "seed", method="inverted_cdf")
    mean, lower, upper = (quantiles.isel(quantile=at, drop=True) for at in range(3))
    lower, upper = (end.where(values.count("seed") > 1) for end in (lower, upper))
    return xr.Dataset({"mean": mean, "se": (upper - lower) / 3.92, "lower": lower, "upper": upper})


def for_a_protocol(runs: xr.Dataset) -> xr.Dataset:
    """The quantities that a protocol quotes, less any way of closing an arm that never happened."""
    summary = trial(runs)
    arms = runs["arm_name"].values
    has_control = "succeeded" in runs
    closings = [f"{why} of {arm}" for why in REASONS[1:] for arm in arms]
    wanted = [
        *(f"success of {arm}" for arm in arms),
        *(["false success"] if has_control else ["winner", "right winner"]),
        *(name for name in closings if _has_happened(summary, name)),
        *(name for name in ["equivalence"] if not has_control and _has_happened(summary, name)),
        "size",
        *(f"size of {arm}" for arm in arms),
    ]
    return summary.sel(quantity=[name for name in wanted if name in summary["quantity"]])


def _has_happened(summary: xr.Dataset, name: str) -> bool:
    return name in summary["quantity"] and bool((summary["mean"].sel(quantity=name) > 0).any())
