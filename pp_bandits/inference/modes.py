"""Laplace's search for a mode, in the service of other methods."""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.gaussian.newton import Optimum
from pp_bandits.inference.block import ROWS_AT_ONCE, Block, Purpose
from pp_bandits.inference.laplace import find_mode, laplace
from pp_bandits.inference.restarts import starting_points
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels import random
from pp_bandits.kernels.lockstep import when
from pp_bandits.model.rows import LARGEST_CHUNK, Rows
from pp_bandits.model.structure import Structure

STARTING_TOLERANCE = 0.1
"""In sds, for a mode from which another method goes on."""


def from_a_safe_start(iterate: Callable[[Gaussian], Optimum], block: Block) -> Optimum:
    """Iterate from the block's last fit; or from the mode, if that fit may be far off.

    Averages over a Gaussian that is far too wide can overflow, which Newton's method cannot.
    """

    def mode_near(start: Gaussian) -> Gaussian:
        return find_mode(replace(block, start=start), STARTING_TOLERANCE).gaussian

    match block.purpose:
        case Purpose.SEARCH:  # Only the basin matters.
            return laplace(block)
        case Purpose.EXACT:
            return iterate(mode_near(block.start))
        case Purpose.LOOP:
            return iterate(when(jnp.asarray(block.is_cold), mode_near, block.start))
        case Purpose.QUICK:
            return iterate(block.start)


@kernel("n", "tolerance", "max_steps")
def search_widely(
    structure: Structure, rows: Rows, key: Array, n: int, *, tolerance: float, max_steps: int
) -> Optimum:
    """The modes reached from `n` draws of the prior, along a first axis; one, if convex."""

    def search(start: Gaussian) -> Optimum:
        block = Block(
            whole=structure,
            rows=rows,
            start=start,
            purpose=Purpose.SEARCH,
            max_steps=max_steps,
            rows_at_once=max(ROWS_AT_ONCE // n, LARGEST_CHUNK),
        )
        return find_mode(block, tolerance)

    return random.each(search, starting_points(structure, key, n))
