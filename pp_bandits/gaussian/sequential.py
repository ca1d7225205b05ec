"""Fold rows into a Gaussian one at a time, at a cost of the width squared for each.

Each row changes only its own block, by one rank. Carlson's (1973) update keeps the root triangular.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core.runtime import on_cpu
from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.kernels.linalg import matmul, matvec, vecmat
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


Slopes = Callable[[Array], tuple[Array, Array]]
"""From a row's predictor, the slope and the bend of its loss."""


def fold_row(at: Gaussian, block: Array, design: Array, slopes: Slopes) -> tuple[Gaussian, Array]:
    """Laplace's step for one row, and whether it can be relied on. `at.root` is transposed."""
    mean = entry(at.mean, block)
    axes = entry(at.root, block)
    loadings = matmul(axes, design[:-1]) if on_cpu() else matvec(axes, design[:-1])
    centre = (mean * design[:-1]).sum() + design[-1]
    variance = (loadings**2).sum()
    mode = _mode_along(centre, variance, slopes)

    shrink = _shrink_axis_by_axis if on_cpu() else _shrink_all_axes
    root, covariance = shrink(at.root, block, loadings, mode.bend)
    moved = with_entry(at.mean, mean - mode.pull * covariance, block)
    has_settled = mode.last_step**2 * variance < SETTLED_SDS**2
    is_slight = mode.bend * variance < MOST_LEVERAGE
    return replace(at, mean=moved, root=root), has_settled & is_slight


def _mode_along(centre: Array, variance: Array, slopes: Slopes) -> _Mode:
    def newton_step(_: Array, last: _Mode) -> _Mode:
        slope, bend = slopes(centre - variance * last.pull)
        step = (slope - last.pull) / (1 + bend * variance)
        return _Mode(pull=last.pull + step, bend=bend, last_step=step)

    zero = jnp.zeros(())
    start = _Mode(pull=zero, bend=zero, last_step=zero)
    return lax.fori_loop(0, NEWTON_STEPS, newton_step, start, unroll=not on_cpu())


def _shrink_axis_by_axis(
    root: Array, block: Array, loadings: Array, bend: Array
) -> tuple[Array, Array]:
    """The root, changed in place; and the block's old covariance with the row's predictor."""

    def shrink_axis(number: Array, before: _Shrinking) -> _Shrinking:
        axis = entry(before.root, block, number)
        loading = entry(loadings, number)
        gain = before.gain + bend * loading**2
        covariance = before.covariance + loading * axis
        shrunk = (gain * axis - bend * loading * covariance) * lax.rsqrt(before.gain * gain)
        return _Shrinking(with_entry(before.root, shrunk, block, number), covariance, gain)

    start = _Shrinking(root=root, covariance=jnp.zeros_like(loadings), gain=jnp.ones(()))
    end = lax.fori_loop(jnp.int32(0), jnp.int32(len(loadings)), shrink_axis, start)
    return end.root, end.covariance


def _shrink_all_axes(
    root: Array, block: Array, loadings: Array, bend: Array
) -> tuple[Array, Array]:
    """The same with sums in place of the loop, which a GPU does in one kernel."""
    axes = entry(root, block)
    so_far = jnp.tri(len(loadings)) * loadings[None]
    gain = 1 + bend * matvec(so_far, loadings)
    gain_before = jnp.append(1, gain[:-1])
    covariance = sum(so_far[:, at, None] * axis[None] for at, axis in enumerate(axes))
    shrunk = gain[:, None] * axes - (bend * loadings)[:, None] * covariance
    shrunk *= lax.rsqrt(gain_before * gain)[:, None]
    return with_entry(root, shrunk, block), vecmat(loadings, axes)
