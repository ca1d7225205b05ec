"""Numbers with intervals over seeds, from the result of `pb.assess`."""

import numpy as np
import pandas as pd
import xarray as xr

from pp_bandits.analyse.judging import ERRORS
from pp_bandits.analyse.metrics import over_seeds, with_dims
from pp_bandits.core import validate

SHARED = "shared"


def require(runs: object, name: str) -> None:
    if not isinstance(runs, xr.Dataset) or name not in runs or "seed" not in runs.coords:
        source = "an environment with true parameters" if name == "rank" else "a reference"
        raise ValueError(f"this needs runs from pb.assess, with {source}")


def _worst(runs: xr.Dataset) -> xr.Dataset:
    """Of these parameters. Too narrow by a factor is as bad as too wide by it."""
    ratio = runs["sd_ratio"]
    sizes = {
        "worst shift": abs(runs["mean_shift"]),
        "worst tail": abs(runs["tail_error"]),
        "worst sd excess": np.maximum(ratio, 1 / ratio) - 1,
    }
    return xr.Dataset(sizes).max("parameter")


def errors(runs: xr.Dataset, *, by_arm: bool = False) -> xr.Dataset:
    """How far the runs' posteriors were from their references, where those were healthy.

    Args:
        runs: The result of `pb.assess`, `(policy, seed, checkpoint)`.
        by_arm: Whether to take the worst among each arm's parameters, and among the `shared` ones.

    Returns:
        `mean`, `se`, `lower` and `upper`, each `(policy, checkpoint, quantity)`, and with `by_arm`
        over `parameter_arm` too. The quantities are the `worst shift` of a mean in sds, the
        `worst tail` error, and the `worst sd excess`, of the larger sd over the smaller. Without
        `by_arm`, then come the shares of `choices changed` and of posteriors `trusted`.
    """
    require(runs, "mean_shift")
    runs = runs.assign({name: with_dims(runs[name], "parameter") for name in ERRORS})
    if by_arm:
        arms = np.atleast_1d(runs["parameter_arm"])
        of_arms = [_worst(runs.isel(parameter=arms == arm)) for arm in dict.fromkeys(arms)]
        names = [arm or SHARED for arm in dict.fromkeys(arms)]
        by_run = xr.concat(of_arms, pd.Index(names, name="parameter_arm"))
    else:
        by_run = _worst(runs).assign({"choices changed": runs["disagreement"]})
        by_run["trusted"] = runs["trusted"].where(runs["judged"] == 1)
    summary = over_seeds(by_run.to_dataarray("quantity"))
    return summary.transpose(..., "checkpoint", "quantity", missing_dims="ignore")


def coverage(runs: xr.Dataset, *, level: float = 0.9) -> xr.Dataset:
    """The share of true parameters that lie in their central posterior intervals.

    Args:
        runs: The result of `pb.assess` under `pb.envs.FromPrior`, `(policy, seed, checkpoint)`.
        level: The intervals' probability, which is the share for an exact posterior.

    Returns:
        `mean`, `se`, `lower` and `upper`, each `(policy, checkpoint)`.
    """
    require(runs, "rank")
    validate.between("level", level, 0, 1)
    ranks = with_dims(runs["rank"], "parameter")
    inside = (abs(ranks - 0.5) <= level / 2).where(ranks.notnull())
    return over_seeds(inside.sum("parameter") / inside.count("parameter"))
