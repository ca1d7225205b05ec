"""Find posterior modes, and the Gaussians at them."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.gaussian.newton import Limits, Optimum, minimise
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels import random
from pp_bandits.model.rows import Rows
from pp_bandits.model.structure import Structure

ONE_STEP_TOLERANCE = 0.7


def find_mode(
    structure: Structure,
    rows: Rows,
    start: Gaussian,
    tolerance: float,
    max_steps: Any,
    first_row: Any = 0,
    fold: Array | None = None,
) -> Optimum:
    """The mode nearest `start`, given the rows from `first_row` on.

    Where `fold` is true, `start` stands in for the prior and all earlier rows.
    """
    base = structure.prior_expansion(None if fold is None else start, fold)

    def expansion(at: Gaussian) -> tuple[Array, ...]:
        own = structure.total(structure.expansion, at, rows, first_row, structure.chunk)
        return jax.tree.map(jnp.add, base(at), own)

    # If new rows barely move the Gaussian, the energy is all but quadratic, and one step will do.
    first = tolerance if fold is None else jnp.where(fold.all(), ONE_STEP_TOLERANCE, tolerance)
    return minimise(expansion, start, Limits(tolerance, first, max_steps), convex=structure.convex)


@kernel("n", "tolerance", "max_steps")
def search_widely(structure: Structure, rows: Rows, key: Array, n: int, **options: Any) -> Optimum:
    """The modes reached from `n` draws of the prior, along a first axis; one, if convex."""
    prior = structure.start(key)
    starts = prior.mean[None]
    if not structure.convex:
        bank = jnp.asarray(structure.starts)
        picks = (random.uniforms(random.fork(key, 0), n) * len(bank)).astype(jnp.int32)
        reach = 3 * prior.sd[None]
        starts = bank[picks].clip(prior.mean - reach, prior.mean + reach)[:, None]

    def search(at: Array) -> Optimum:
        return find_mode(structure, rows, replace(prior, mean=at), **options)

    return random.each(search, starts)
