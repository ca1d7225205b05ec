"""Bring a Gaussian fit and its rows up to date under a discount, ahead of a fold."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.gaussian.blocks import Gaussian, from_natural, identity_like
from pp_bandits.internals.programs import kernel
from pp_bandits.model.rows import Rows, fading
from pp_bandits.model.structure import Structure

NEGLIGIBLE_WEIGHT = 0.002
"""A full fit leaves out the rows that weigh less."""


class Faded(NamedTuple):
    fit: Gaussian
    rows: Rows
    oldest: Array
    """The first row that still matters."""


@kernel("memory")
def fade(
    structure: Structure,
    fit: Gaussian,
    rows: Rows,
    first: Array,
    discount: Array | float,
    memory: int,
) -> Faded:
    """`fit` stands for the rows before `first`. Only the last `memory` rows get any weight."""
    # Under a Gaussian prior, fading the rows is blending the fit with that prior.
    prior = structure.prior_expansion()(fit)
    lost = 1 - fading(discount, rows.count - first)
    identity = identity_like(prior.hessian)
    blend = from_natural(identity + lost * (prior.hessian - identity), -lost * prior.gradient)

    memory = min(memory, len(rows.arm))
    offset = jnp.maximum(rows.count - memory, 0)
    ages = rows.count - 1 - offset - jnp.arange(memory, dtype=jnp.int32)
    weight = lax.dynamic_update_slice_in_dim(
        jnp.zeros(len(rows.arm)), fading(discount, ages), offset, 0
    )
    negligible_age = jnp.log(NEGLIGIBLE_WEIGHT) / jnp.log(discount)
    reach = jnp.minimum(negligible_age, rows.count.astype(float)).astype(jnp.int32)
    return Faded(
        fit=fit.unwhitened(blend),
        rows=replace(rows, weight=weight),
        oldest=jnp.maximum(rows.count - reach - 1, offset),
    )
