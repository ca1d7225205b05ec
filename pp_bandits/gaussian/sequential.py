"""Fold rows into a Gaussian one at a time, at a cost of the width squared for each.

Each row changes only its own block, by one rank. Carlson's (1973) update keeps the root triangular.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.kernels.linalg import matmul
from pp_bandits.kernels.slices import entry, with_entry

NEWTON_STEPS, SETTLED_SDS = 4, 0.01
MOST_LEVERAGE = 1.0
"""Rows that say more about their predictor than the Gaussian knew are better folded together."""


def fold_row(
    at: Gaussian, block: Array, design: Array, derivatives: Callable[[Array], Any]
) -> tuple[Gaussian, Array]:
    """Laplace's step for one row, and whether it can be relied on. `at.root` is transposed.

    `derivatives(predictor)` gives the slope and bend of the row's loss.
    """
    mean, axes = entry(at.mean, block), entry(at.root, block)
    loadings = matmul(axes, design[:-1])
    centre, variance = (mean * design[:-1]).sum() + design[-1], (loadings**2).sum()

    # The mode's predictor is `centre - variance * pull`, where the loss has the slope `pull`.
    def newton(_: Array, last: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        slope, bend = derivatives(centre - variance * last[0])
        step = (slope - last[0]) / (1 + bend * variance)
        return last[0] + step, bend, step

    pull, bend, step = lax.fori_loop(0, NEWTON_STEPS, newton, (jnp.zeros(()),) * 3)

    def shrink(axis: Array, so_far: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        root, covariance, before = so_far
        own, loading = entry(root, block, axis), entry(loadings, axis)
        after = before + bend * loading**2
        covariance += loading * own
        shrunk = (after * own - bend * loading * covariance) * lax.rsqrt(before * after)
        return with_entry(root, shrunk, block, axis), covariance, after

    start = at.root, jnp.zeros_like(mean), jnp.ones(())
    root, covariance, _ = lax.fori_loop(jnp.int32(0), jnp.int32(len(mean)), shrink, start)
    moved = replace(at, mean=with_entry(at.mean, mean - pull * covariance, block), root=root)
    return moved, (step**2 * variance < SETTLED_SDS**2) & (bend * variance < MOST_LEVERAGE)
