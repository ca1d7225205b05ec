"""Importance weights, which check any posterior that has a density."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax, nn

from pp_bandits.internals.programs import kernel
from pp_bandits.model.rows import Rows, normalised, sum_chunks
from pp_bandits.model.structure import MANY_ROWS, Structure

BATCH = 400
MOST_NATS, NATS_A_PARAMETER = 1.5, 0.02


@kernel()
def log_densities(structure: Structure, rows: Rows, thetas: Array) -> Array:
    """`target.log_density` at many points, laid out so that XLA vectorises over them."""

    def likelihoods(batch: Array) -> Array:
        term = functools.partial(structure.log_likelihoods, batch)
        return sum_chunks(term, normalised(rows), 0, MANY_ROWS)

    n_batches = -(-len(thetas) // BATCH)
    batches = jnp.resize(thetas, (n_batches, -(-len(thetas) // n_batches), thetas.shape[1]))
    priors = jax.vmap(structure.density.log_prior)(thetas)
    return priors + lax.map(likelihoods, batches).ravel()[: len(thetas)]


def weigh(structure: Structure, rows: Rows, thetas: Array, log_prob: Any) -> tuple[Array, Array]:
    """Each draw's log weight, and whether they show a gross misfit, for which a few suffice."""
    log_weights = log_densities(structure, rows, thetas) - jax.vmap(log_prob)(thetas)
    known = jnp.where(jnp.isnan(log_weights), -jnp.inf, log_weights)
    # With the mean for the median, this would estimate the Kullback-Leibler divergence.
    gap = nn.logsumexp(known) - math.log(len(thetas)) - jnp.median(known)
    return log_weights, (~(gap < MOST_NATS + NATS_A_PARAMETER * thetas.shape[1])).astype(jnp.int32)
