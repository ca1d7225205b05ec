"""Logs of decisions: the same xarray layout as one simulated run."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from pp_bandits.core import validate
from pp_bandits.core.contracts import Observation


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
    """A log from arrays with one row a decision. Arms are numbered from 0.

    `prob` is the probability with which the logged arm was chosen: an array, one number for all
    rows, or None (NaN) where it is unknown.
    """
    n_arms = validate.whole("n_arms", n_arms)
    columns = checked_columns(x, arm, reward, prob, n_arms)
    features = validate.names("feature_names", feature_names, columns["x"].shape[1], "x")
    return xr.Dataset(
        {name: (("step", "feature")[: values.ndim], values) for name, values in columns.items()},
        {
            "step": np.arange(1, len(columns["arm"]) + 1),
            "feature": np.array(features, str),
            "arm_name": validate.names("arm_names", arm_names, n_arms, ""),
        },
    )


def checked_columns(x: Any, arm: Any, reward: Any, prob: Any, n_arms: int) -> dict[str, Any]:
    arms = validate.arms("arm", arm, n_arms)
    rewards = validate.numbers("reward", reward, 1)
    contexts = np.zeros((len(arms), 0)) if x is None else validate.numbers("x", x, 2)
    probs = np.asarray(np.nan if prob is None else prob, np.float64)
    probs = np.full(len(arms), probs) if probs.ndim == 0 else probs.ravel().copy()
    for name, column in (("x", contexts), ("reward", rewards), ("prob", probs)):
        if len(column) != len(arms):
            raise ValueError(f"arm has {len(arms):,} rows, but {name} has {len(column):,}")
    if (bad := (probs <= 0) | (probs > 1 + 1e-6)).any():
        row = bad.argmax()
        raise ValueError(f"prob is {probs[row]:g} at row {row}; it must be above 0 and at most 1")
    return {"x": contexts, "arm": arms, "reward": rewards, "prob": probs}


def checked_log(log: Any) -> xr.Dataset:
    """A log or one run, validated afresh since users edit them."""
    needed = {"x", "arm", "reward", "prob", "arm_name"}
    if not isinstance(log, xr.Dataset) or not needed <= set(log.variables):
        raise ValueError("a log must come from pb.as_log, or be one run of pb.simulate")
    log = log.squeeze([dim for dim in ("policy", "seed") if log.sizes.get(dim) == 1])
    if log["arm"].dims != ("step",):
        raise ValueError("a log is one run; select it with runs.sel(policy=..., seed=...)")
    if log.attrs.get("record_every", 1) != 1:
        raise ValueError("this run kept only some of its steps; simulate it with record_every=1")
    return as_log(
        x=log["x"].transpose("step", "feature").values,
        arm=log["arm"].values,
        reward=log["reward"].values,
        prob=log["prob"].values,
        n_arms=log.sizes["arm_name"],
        arm_names=log["arm_name"].values.tolist(),
        feature_names=log["feature"].values.tolist(),
    )


def bucket(n_rows: int) -> int:
    """A padded length, so that logs of similar lengths share compiled code."""
    return max(8192, 1 << (n_rows - 1).bit_length())


def padded_rows(columns: Any, length: int) -> Observation:
    """A log's columns in the working precision, padded with zeros."""

    def pad(name: str) -> Any:
        values = np.asarray(columns[name])
        dtype = np.int32 if name == "arm" else jax.dtypes.canonicalize_dtype(float)
        result = np.zeros((length, *values.shape[1:]), dtype)
        result[: len(values)] = values
        return result

    return Observation(x=pad("x"), arm=pad("arm"), reward=pad("reward"), prob=pad("prob"))


def no_rows(n_features: int, length: int) -> Observation:
    """Rows of the right shapes, to compile against."""
    return padded_rows(
        {"x": np.zeros((0, n_features)), "arm": [], "reward": [], "prob": []}, length
    )


def row_at(rows: Observation, index: Any) -> Observation:
    return jax.tree.map(lambda column: column[index], rows)
