"""Logs of decisions: the same xarray layout as one simulated run."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from pp_bandits.core import validate
from pp_bandits.core.records import COLUMNS, Columns
from pp_bandits.io.tables.encoding import Encoding

MARKS = ("n_arm_features", "masked", "saw_no_covariate")
"""Attributes that say how the arms were offered and chosen, which limits a log's uses."""


def as_log(
    *,
    x: ArrayLike | None = None,
    arm: ArrayLike,
    reward: ArrayLike,
    prob: ArrayLike | None = None,
    n_arms: int,
    arm_names: Sequence[str] | None = None,
    feature_names: Sequence[str] | None = None,
) -> xr.Dataset:
    """Make a log of decisions from arrays, for `pb.fit`, `pb.replay` or `pb.estimate`.

    One simulated run, `runs.sel(policy=..., seed=...)`, is a log already.

    Args:
        x: The contexts, `[n, n_features]`, or None if there are none.
        arm: The chosen arms, `[n]`: positions from 0, or names from `arm_names`.
        reward: The rewards, `[n]`.
        prob: The probability with which each logged arm was chosen: `[n]`, one number for all
            rows, or None where it is unknown.
        n_arms: The number of arms, including any that were never chosen.
        arm_names: A name for each arm, `[n_arms]`.
        feature_names: A name for each column of `x`, `[n_features]`.

    Returns:
        A Dataset with `arm`, `reward` and `prob` over `step`, and `x` over (step, feature).

    Examples:
        >>> log = pb.as_log(arm=["new", "old"], reward=[1, 0], n_arms=2, arm_names=["old", "new"])
        >>> log["arm"].values.tolist()
        [1, 0]
    """
    n_arms = validate.whole("n_arms", n_arms)
    arms = validate.names("arm_names", arm_names, n_arms, "")
    columns = checked_columns(x, arm, reward, prob, arms)
    if (encoding := encoding_of(x)) and feature_names is None:
        feature_names = encoding.names
    features = validate.names("feature_names", feature_names, columns["x"].shape[1], "x")
    data = {name: (("step", "feature")[: values.ndim], values) for name, values in columns.items()}
    steps = np.arange(1, len(columns["arm"]) + 1)
    log = xr.Dataset(data, {"step": steps, "feature": np.array(features, str), "arm_name": arms})
    return encoded(log, encoding if encoding and encoding.names == features else None)


def encoded(log: xr.Dataset, encoding: Encoding | None) -> xr.Dataset:
    """Note how `x` was made from a table's columns. It travels with `log["x"]`."""
    if encoding is None or not encoding.columns:
        return log
    # As coordinates, these show in a log joined from two whose features differ in meaning.
    sizes = {
        "centre": ("feature", [feature.centre for feature in encoding.features]),
        "scale": ("feature", [feature.scale for feature in encoding.features]),
    }
    return log.assign(x=log["x"].assign_attrs(columns=str(encoding))).assign_coords(sizes)


def encoding_of(x: object) -> Encoding | None:
    if not isinstance(x, xr.DataArray) or "columns" not in x.attrs or "feature" not in x.dims:
        return None
    if any("step" in x[name].dims for name in ("centre", "scale") if name in x.coords):
        raise ValueError(
            "this log joins logs that were each standardised by itself; read the later ones with "
            "like= the first"
        )
    return Encoding.parse(x.attrs["columns"]).among(x["feature"].values.tolist())


def checked_columns(
    x: ArrayLike | None,
    arm: ArrayLike,
    reward: ArrayLike,
    prob: ArrayLike | None,
    arm_names: Sequence[str],
) -> Columns:
    arms = validate.arms("arm", validate.arm_positions(arm, arm_names), len(arm_names))
    rewards = validate.numbers("reward", reward, 1)
    contexts = np.zeros((len(arms), 0)) if x is None else validate.numbers("x", x, 2)
    probs = np.asarray(np.nan if prob is None else prob, np.float64)
    probs = np.full(len(arms), probs) if probs.ndim == 0 else probs.ravel().copy()
    for name, column in (("x", contexts), ("reward", rewards), ("prob", probs)):
        if len(column) != len(arms):
            raise ValueError(f"arm has {len(arms):,} rows, but {name} has {len(column):,}")
    if np.count_nonzero(bad := (probs <= 0) | (probs > 1 + 1e-6)):
        row = bad.argmax()
        raise ValueError(f"prob is {probs[row]:g} at row {row}; it must be above 0 and at most 1")
    return {"x": contexts, "arm": arms, "reward": rewards, "prob": probs}


def checked_log(log: object) -> xr.Dataset:
    """A log or one run, validated afresh since users edit them."""
    needed = {*COLUMNS, "arm_name"}
    if not isinstance(log, xr.Dataset) or not needed <= set(log.variables):
        raise ValueError("a log must come from pb.as_log, or be one run of pb.simulate")
    log = log.squeeze([dim for dim in log["arm"].dims if dim != "step" and log.sizes[dim] == 1])
    if log["arm"].dims != ("step",):
        raise ValueError("a log is one run; select it with runs.sel(policy=..., seed=...)")
    if log.attrs.get("record_every", 1) != 1:
        raise ValueError("this run kept only some of its steps; simulate it with record_every=1")
    if "right_winner" in log:
        log = log.isel(step=(log["arm"] != -1).values)  # A trial that stopped played no more.
    marks = {name: log.attrs[name] for name in MARKS if name in log.attrs}
    if "best_pulls" in log:  # A simulated policy sees nothing that its run does not record.
        marks["saw_no_covariate"] = log.sizes["step"]
    columns = {name: log[name].transpose("step", ...) for name in COLUMNS}
    arms, features = (log[name].values.tolist() for name in ("arm_name", "feature"))
    fresh = as_log(**columns, n_arms=len(arms), arm_names=arms, feature_names=features)
    return fresh.assign_attrs(marks)


def propensities_matter(log: xr.Dataset) -> bool:
    """Whether rows must be weighted, since allocation may have followed a covariate.

    Propensities say so if they differ between an arm's rows, or add up to more than 1 over the
    arms, unless only time can have moved them. The mark of that counts rows, so a join voids it.
    """
    arm, prob, x = (log[name].values for name in ("arm", "prob", "x"))
    has_features = bool(len(x) and np.ptp(x, axis=0).any())
    known = ~np.isnan(prob)
    by_arm = [prob[known & (arm == each)] for each in np.unique(arm[known])]
    vary = any(np.ptp(of_arm) > 1e-6 * of_arm.max() for of_arm in by_arm)
    vary |= sum(of_arm.max() for of_arm in by_arm) > 1.005
    if has_features:
        return vary or not known.all()
    return vary and ("masked" in log.attrs or log.attrs.get("saw_no_covariate", 0) < len(arm))


def require_fixed_arms(log: xr.Dataset, use: str, *, available_too: bool = True) -> None:
    if log.attrs.get("n_arm_features") or (available_too and log.attrs.get("masked")):
        raise ValueError(
            f"{use} needs the same arms in every round, but this log was made with `available` or "
            "`arm_x`; fit a model to it, and compare policies in a simulation"
        )


def bucket(n_rows: int) -> int:
    """A padded length, so that logs of similar lengths share compiled code."""
    return max(8192, 1 << (n_rows - 1).bit_length())
