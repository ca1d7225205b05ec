"""Search from draws of the prior for a better mode than the one that a fit has been following."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.inference.block import Block, Fit, Purpose
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels import random
from pp_bandits.model.rows import LARGEST_CHUNK, Rows, latest_rows
from pp_bandits.model.structure import MANY_ROWS, Structure

SEARCH_ROWS = 192
SEARCH_STEPS = 20
"""In a loop, this many of the latest rows and this many steps are enough to find a basin."""
REACH = 3
"""In the prior's sds: how far from its mean a search may begin."""


def best_start(fit: Fit, block: Block, key: Array, n: int) -> Gaussian:
    """The best of the block's last fit and of `n` rough new ones, judged on all the rows."""
    rough = _for_a_search(block)
    starts = starting_points(block.whole, key, n)
    rivals = random.each(lambda start: fit(replace(rough, start=start)).gaussian, starts)
    return _most_probable(block, rivals)


@kernel("n")
def starting_points(structure: Structure, key: Array, n: int) -> Gaussian:
    """The prior's Gaussian, moved to each of `n` draws, along a first axis; one, if convex."""
    prior = structure.start(key)
    means = prior.mean[None]
    if not structure.convex:
        bank = jnp.asarray(structure.starts)
        picks = (random.uniforms(random.fork(key, 0), n) * len(bank)).astype(jnp.int32)
        reach = REACH * prior.sd[None]
        means = bank[picks].clip(prior.mean - reach, prior.mean + reach)[:, None]
    return jax.vmap(lambda mean: replace(prior, mean=mean))(means)


@kernel()
def _for_a_search(block: Block) -> Block:
    rough = replace(
        block,
        purpose=Purpose.SEARCH,
        first_row=0,
        is_fold=None,
        rows_at_once=LARGEST_CHUNK,
    )
    if block.purpose is Purpose.EXACT:
        return rough
    return replace(rough, rows=latest_rows(block.rows, SEARCH_ROWS), max_steps=SEARCH_STEPS)


@kernel()
def _most_probable(block: Block, rivals: Gaussian) -> Gaussian:
    candidates = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), block.start, rivals)
    structure = block.whole

    def log_likelihoods(thetas: Array, chunk: Rows, weight: Array) -> Array:
        # One by one. All at once, on rows that all runs share, XLA's CUDA compiler fails.
        return lax.map(structure.log_likelihood_of(chunk, weight), thetas)

    means = candidates.mean[:, 0]
    density = jax.vmap(structure.density.log_prior)(means)
    density += structure.total(log_likelihoods, means, block.rows, 0, MANY_ROWS)
    best = jnp.where(jnp.isnan(density), -jnp.inf, density).argmax()
    return jax.tree.map(lambda each: each[best], candidates)
