"""Fold rows into a Gaussian one at a time, at a cost of the width squared for each.

Each row changes only its own block, by one rank. Carlson's (1973) update keeps the root triangular.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.kernels.linalg import matmul
from pp_bandits.kernels.slices import entry, with_entry

NEWTON_STEPS = 4
SETTLED_SDS = 0.01
"""A last step longer than this has not converged."""
MOST_LEVERAGE = 1.0
"""Rows that say more about their predictor than the Gaussian knew are better folded together."""


class _Mode(NamedTuple):
    """There the predictor is `centre - variance * pull`, and the loss has the slope `pull`."""

    pull: Array
    bend: Array
    last_step: Array


class _Shrinking(NamedTuple):
    """Carlson's update, after some of the axes."""

    root: Array
    covariance: Array
    """Of the block with the row's predictor, along those axes."""
    gain: Array
    """1, plus the bend times the predictor's variance along those axes."""


def fold_row(
    at: Gaussian, block: Array, design: Array, derivatives: Callable[[Array], tuple[Array, Array]]
) -> tuple[Gaussian, Array]:
    """Laplace's step for one row, and whether it can be relied on. `at.root` is transposed.

    `derivatives(predictor)` gives the slope and bend of the row's loss.
    """
    mean = entry(at.mean, block)
    loadings = matmul(entry(at.root, block), design[:-1])
    centre = (mean * design[:-1]).sum() + design[-1]
    variance = (loadings**2).sum()

    def newton_step(_: Array, last: _Mode) -> _Mode:
        slope, bend = derivatives(centre - variance * last.pull)
        step = (slope - last.pull) / (1 + bend * variance)
        return _Mode(pull=last.pull + step, bend=bend, last_step=step)

    zero = jnp.zeros(())
    mode = lax.fori_loop(0, NEWTON_STEPS, newton_step, _Mode(pull=zero, bend=zero, last_step=zero))

    def shrink_axis(number: Array, before: _Shrinking) -> _Shrinking:
        axis = entry(before.root, block, number)
        loading = entry(loadings, number)
        gain = before.gain + mode.bend * loading**2
        covariance = before.covariance + loading * axis
        shrunk = (gain * axis - mode.bend * loading * covariance) * lax.rsqrt(before.gain * gain)
        return _Shrinking(with_entry(before.root, shrunk, block, number), covariance, gain)

    start = _Shrinking(root=at.root, covariance=jnp.zeros_like(mean), gain=jnp.ones(()))
    end = lax.fori_loop(jnp.int32(0), jnp.int32(len(mean)), shrink_axis, start)
    moved = with_entry(at.mean, mean - mode.pull * end.covariance, block)
    has_settled = mode.last_step**2 * variance < SETTLED_SDS**2
    is_slight = mode.bend * variance < MOST_LEVERAGE
    return replace(at, mean=moved, root=end.root), has_settled & is_slight
