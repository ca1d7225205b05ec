"""Importance weights, which check any posterior that has a density."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax, nn

from pp_bandits.core.runtime import on_cpu
from pp_bandits.internals.programs import kernel
from pp_bandits.model.rows import LARGEST_CHUNK, Rows, normalised, sum_chunks
from pp_bandits.model.structure import MANY_ROWS, Structure

BATCH = 400
"""The most points that are taken together."""
MOST_NATS = 1.5
NATS_A_PARAMETER = 0.02
"""A divergence over the first, plus the second for each parameter, is a gross misfit."""


@kernel()
def log_densities(structure: Structure, rows: Rows, thetas: Array) -> Array:
    """`target.log_density` at many points, laid out so that XLA vectorises over them."""
    n_points, size = thetas.shape
    # A GPU waits for the host after each chunk.
    chunk = MANY_ROWS if on_cpu() else LARGEST_CHUNK

    def log_likelihoods(batch: Array) -> Array:
        term = functools.partial(structure.log_likelihoods, batch)
        return sum_chunks(term, normalised(rows), 0, chunk)

    n_batches = math.ceil(n_points / BATCH)
    batches = jnp.resize(thetas, (n_batches, math.ceil(n_points / n_batches), size))
    log_priors = jax.vmap(structure.density.log_prior)(thetas)
    return log_priors + lax.map(log_likelihoods, batches).ravel()[:n_points]


def weigh(
    structure: Structure, rows: Rows, thetas: Array, log_prob: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """Each draw's log weight, and whether they show a gross misfit, for which a few suffice."""
    n_draws, size = thetas.shape
    log_weights = log_densities(structure, rows, thetas) - jax.vmap(log_prob)(thetas)
    known = jnp.where(jnp.isnan(log_weights), -jnp.inf, log_weights)
    # With the mean for the median, this would estimate the Kullback-Leibler divergence.
    gap = nn.logsumexp(known) - math.log(n_draws) - jnp.median(known)
    is_fair = gap < MOST_NATS + NATS_A_PARAMETER * size
    return log_weights, (~is_fair).astype(jnp.int32)
