"""Evaluate a user's model once, to refuse faults that JAX would otherwise pass in silence."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import checkify
from numpyro import handlers

from pp_bandits.core.errors import explained
from pp_bandits.model import sites
from pp_bandits.model.analysis import run_now

if TYPE_CHECKING:
    from pp_bandits.model.target import Target


def vet(target: Target) -> None:
    def evaluate(theta: Array, *data: Array) -> Any:
        # Constrained outside the check, since NumPyro's transforms index out of bounds on purpose.
        model = handlers.substitute(target.model, target.constrain(theta))

        def likelihood(*rows: Array) -> Array:
            return sites.log_prob(sites.run(model, *rows)["reward"])

        def first_rows_and_prior(*rows: Array) -> Array:
            trace = sites.run(model, *rows)
            prior = sum(sites.log_prob(trace[site.name]).sum() for site in target.sites)
            return jnp.append(sites.log_prob(trace["reward"])[:2], prior)

        error, _ = checkify.checkify(likelihood, errors=checkify.index_checks)(*data)
        apart = first_rows_and_prior(*(column[:2] for column in data))
        return error, first_rows_and_prior(*data), apart, target.values(theta, data[0][0])

    with explained("the model"):
        error, together, apart, values = run_now(evaluate, *target.probe)
    if error.get():
        raise ValueError(
            f"the model indexes past the end of an array, given {target.n_arms} arms and "
            f"{target.n_features} features; was it written for fewer?"
        )
    if not np.allclose(together, apart, rtol=1e-3, atol=1e-3, equal_nan=True):
        raise ValueError(
            "the model's prior, or its likelihood for one row, depends on other rows (through "
            "x.mean(0), say); do that to the data beforehand"
        )
    if np.isnan(values).any() or not np.isfinite(values).any():
        raise ValueError(
            f"the model values its arms at {values.tolist()}, which cannot rank them; if the "
            "reward may have no mean, add numpyro.deterministic('value', ...) with its location"
        )
