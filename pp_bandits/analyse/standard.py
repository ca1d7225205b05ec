"""Take a log into the standard units in which its model is fitted, and the results back out."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from pp_bandits.core.contracts import Model
from pp_bandits.core.records import COLUMNS, padded_rows
from pp_bandits.core.trees import snapshot
from pp_bandits.internals.programs import run_now
from pp_bandits.io.logs import bucket
from pp_bandits.model.reading import target_for
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target, weights_of
from pp_bandits.model.units import measure

_measure = run_now(measure)
ALL_BUT_KNOWN = 100
"""With this many degrees of freedom, a Student's t is within 0.001 of a Gaussian's CDF."""


def standardised(model: Model, target: Target, log: xr.Dataset, n_rows: int) -> tuple[Target, Any]:
    """The target in the units of the first `n_rows` rows, and the log's columns in those."""
    columns = {name: log[name].values for name in COLUMNS}
    if (units := target.units) is None:
        return target, columns
    if n_rows:
        with jax.enable_x64(True):
            raw = columns | {"x": units.inputs(columns["x"])}
            padded = padded_rows(raw, bucket(len(raw["arm"])))
            rows = Rows(x=padded.x, arm=padded.arm, reward=padded.reward, count=jnp.int32(n_rows))
            units = _measure(snapshot(units), target.remembered(rows))[0]
    if units.has_prior and units.noise_is == "presumed" and units.noise == 1:
        plain = target_for(model, target.n_arms, log.sizes["feature"])
        return replace(plain, discount=target.discount, window=target.window), columns
    x, reward = columns["x"], columns["reward"]
    converted = {"x": units.features(x), "reward": units.reward(x, reward)}
    return replace(target, units=units), columns | converted


def stretches(target: Target, shape: tuple[int, ...], seed: int) -> Any:
    """For each draw, the noise over its estimate; or None if that is as good as known."""
    if not (target.units and target.units.is_in_doubt and target.units.freedom < ALL_BUT_KNOWN):
        return None
    freedom = float(target.units.freedom)
    return np.sqrt((freedom - 2) / np.random.default_rng(seed).chisquare(freedom, shape))


def in_own_units(
    target: Target, thetas: Any, sites: dict[str, Any], formula: dict[str, Any]
) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """`theta` holds the weights, and the log of any learned noise."""
    if (units := target.units) is None:
        return thetas, sites, formula
    shift, factor = np.full(target.size, np.log(units.noise), np.float64), np.ones(target.size)
    weights = weights_of(target)
    shift[weights.span] = np.tile(units.origin, units.n_regressions)
    factor[weights.span] = units.scale
    thetas, shapes, sites = shift + factor * thetas, sites, {}
    for site in target.sites:
        free = thetas[..., site.span].reshape(shapes[site.name].shape)
        sites[site.name] = free if site is weights else np.exp(free)
    factors = {"mean": factor, "sd": factor, "root": factor[:, None]}
    formula = {k: factors[k] * values + shift * (k == "mean") for k, values in formula.items()}
    return thetas, sites, formula


def rows_in_own_units(target: Target, x: Any, groups: dict[str, Any]) -> dict[str, Any]:
    """The groups that have a value for each draw and row."""
    if (units := target.units) is None:
        return groups
    noise = np.float64(units.noise)
    back = {
        "log_likelihood": lambda values: values - np.log(noise),
        "posterior_predictive": lambda values: units.level(x) + noise * values,
    }
    return {name: {"reward": back[name](own["reward"])} for name, own in groups.items()}
