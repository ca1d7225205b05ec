"""Numbers with intervals over seeds, from the result of `pb.assess`."""

import numpy as np
import pandas as pd
import xarray as xr

from pp_bandits.analyse.judging import ERRORS
from pp_bandits.analyse.metrics import over_seeds, paired_regret, regret, with_dims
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


def table(runs: xr.Dataset, *, baseline: str | None = None) -> pd.DataFrame:
    """A paper's table, in tidy form: the regrets, and whatever `pb.assess` has judged.

    Args:
        runs: The result of `pb.assess`, `pb.simulate` or `pb.sweep`, `(policy, seed, step)`.
        baseline: A policy to subtract, seed by seed, for the quantity `extra regret`.

    Returns:
        The columns `policy`, `checkpoint`, `quantity`, `mean` and `se`, after those of a sweep. The
        quantities are `regret`, those of `errors`, `90% coverage`, and the share `judged` of the
        runs that were still playing.
    """
    runs = with_dims(runs, "policy")
    final = {"regret": regret(runs)}
    if baseline:
        final["extra regret"] = paired_regret(runs, baseline=baseline)
    last_step = runs["step"].values[-1:]
    parts = {name: metric.expand_dims(checkpoint=last_step) for name, metric in final.items()}
    if "mean_shift" in runs:
        summary = errors(runs)
        for name in summary["quantity"].values:
            parts[name] = summary.sel(quantity=name, drop=True)
        parts["judged"] = over_seeds(runs["judged"].where(runs["p_best"].notnull().any("arm_name")))
    if "rank" in runs:
        parts["90% coverage"] = coverage(runs)
    keys = [*(str(dim) for dim in final["regret"]["mean"].dims), "checkpoint"]
    frames = {
        str(name): with_dims(part, "checkpoint")[["mean", "se"]].to_dataframe(keys)[["mean", "se"]]
        for name, part in parts.items()
    }
    tidy = pd.concat(frames, names=["quantity"]).dropna(subset="mean").reset_index()
    return tidy[[*keys, "quantity", "mean", "se"]]
