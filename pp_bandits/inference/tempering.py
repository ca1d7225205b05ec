"""Carry weighted particles from one density to another: reweight by degrees, resample and move.

A move is the t-preconditioned Crank-Nicolson step of Grumitt, Karamanis and Seljak (2024). Where a
Student's t fits the particles it proposes fresh points, and elsewhere it shortens its stride.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.kernels import random
from pp_bandits.kernels.beta import gamma_quantile
from pp_bandits.kernels.linalg import factorise, matmul
from pp_bandits.kernels.random import fork
from pp_bandits.kernels.sums import running_totals

TEMPERED = 0.3
"""The least effective share that one reweighting may leave."""
MIXED, UNMIXED, MOST_MOVES, MOST_STAGES = 0.2, 0.6, 300, 400
"""Moves go on until the particles' correlation with where they began is under `MIXED`."""
IMPOSSIBLE = -1e30


class Cloud(NamedTuple):
    """One block's particles, `[width, n]`, with the log density that they stand for at each."""

    points: Array
    log_density: Array
    log_weights: Array
    stride: Array


def pick(cumulative: Array, level: Array) -> Array:
    return jnp.searchsorted(cumulative, level * cumulative[-1])


class _Bridge(NamedTuple):
    """The particles stand for their `log_density` plus `heat` times their `gain`."""

    cloud: Cloud
    gain: Array
    heat: Array
    effective: Array
    stages: Array
    unmixed: Array


def bridge(
    cloud: Cloud, old: Callable[..., Array], gain: Callable[..., Array], key: Array, thin: float
) -> tuple[Cloud, Array, Array]:
    """From the density `old` to that plus `gain`; and whether that failed, or did not mix."""

    def ends(points: Array, earlier: Array | None = None) -> tuple[Array, Array]:
        earlier = old(points) if earlier is None else earlier
        rise = gain(points, earlier)
        return earlier, jnp.where(jnp.isfinite(earlier + rise), rise, IMPOSSIBLE)

    def stage(now: _Bridge) -> _Bridge:
        own = fork(key, now.stages)
        return _heated(_moved(_resampled(now, fork(own, 0)), ends, fork(own, 1)))

    def is_unfinished(now: _Bridge) -> Array:
        return ((now.heat < 1) | (now.effective < thin)) & (now.stages < MOST_STAGES)

    zero, rise = jnp.zeros(()), ends(cloud.points, cloud.log_density)[1]
    start = _Bridge(cloud, rise, zero, zero, jnp.int32(0), jnp.array(False))
    end = lax.while_loop(is_unfinished, stage, _heated(start))
    failed = (end.heat < 1) | ~(end.gain.max() > IMPOSSIBLE)
    return end.cloud._replace(log_density=end.cloud.log_density + end.gain), failed, end.unmixed


def _heated(now: _Bridge) -> _Bridge:
    """Let in all the gain that is left, or else as much as leaves enough of the particles."""
    gain, left = now.gain - now.gain.max(), 1 - now.heat

    def weighed(share: Array) -> tuple[Array, Array]:
        log_weights = now.cloud.log_weights + share * gain
        log_weights -= log_weights.max()
        weights = jnp.exp(log_weights)
        total = matmul(weights, jnp.ones_like(weights))
        return log_weights, total**2 / matmul(weights, weights) / len(weights)

    def narrow(ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.sqrt(ends[0]) * jnp.sqrt(ends[1])
        is_safe = weighed(middle)[1] >= TEMPERED
        return jnp.where(is_safe, middle, ends[0]), jnp.where(is_safe, ends[1], middle)

    def tempered() -> tuple[Array, ...]:
        share = lax.while_loop(
            lambda e: e[1] > 1.03 * e[0], narrow, (0 * left - 1 / IMPOSSIBLE, left)
        )[0]
        return now.heat + share, *weighed(share)

    whole = jnp.ones(()), *weighed(left)
    heat, log_weights, effective = lax.cond(whole[2] < TEMPERED, tempered, lambda: whole)
    cloud = now.cloud._replace(log_weights=log_weights)
    return now._replace(cloud=cloud, heat=heat, effective=effective)


def _resampled(now: _Bridge, key: Array) -> _Bridge:
    points, log_density, log_weights, stride = now.cloud
    levels = (jnp.arange(len(log_weights), dtype=float) + random.uniforms(key, 1)) / len(
        log_weights
    )
    kept = pick(running_totals(jnp.exp(log_weights)), levels)
    cloud = Cloud(points[:, kept], log_density[kept], jnp.zeros_like(log_weights), stride)
    return now._replace(cloud=cloud, gain=now.gain[kept], stages=now.stages + 1)


def _frames(points: Array) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
    """To whitened coordinates and back. Each half of the particles takes the other's.

    A frame that a particle has helped to shape would draw it inwards.
    """
    width = len(points)

    def halves(each: Array) -> Array:
        return each.reshape(width, 2, -1).swapaxes(0, 1)

    def joined(each: Array) -> Array:
        return each.swapaxes(0, 1).reshape(width, -1)

    def refine(_: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        z = matmul(so_far[0], others - centre)
        covariance = matmul(z, z.mT) / z.shape[-1]
        factor, inverse = factorise(covariance * (1 + 1e-5 * identity) + 1e-30 * identity)
        return matmul(inverse.mT, so_far[0]), matmul(so_far[1], factor.mT)

    others, identity = halves(points)[::-1], jnp.tile(jnp.eye(width), (2, 1, 1))
    centre = others.mean(-1, keepdims=True)
    # Twice, since float32 cannot factor the covariance of unscaled features in one go.
    whiten, colour = lax.fori_loop(0, 2, refine, (identity, identity))
    return (
        lambda each: joined(matmul(whiten, halves(each) - centre)),
        lambda z: joined(centre + matmul(colour, halves(z))),
    )


def _moved(now: _Bridge, ends: Callable[[Array], tuple[Array, Array]], key: Array) -> _Bridge:
    (width, n), (whiten, colour) = now.cloud.points.shape, _frames(now.cloud.points)
    freedom, began = 4 + 3 * width, whiten(now.cloud.points)
    # With this, the t has the particles' own covariance.
    spread, shape = freedom - 2, jnp.full(n, (freedom + width) / 2, float)

    def excess(z: Array, log_density: Array, gain: Array) -> Array:
        return log_density + now.heat * gain + shape * jnp.log(spread + (z**2).sum(0))

    def move(so_far: tuple[Any, ...]) -> tuple[Any, ...]:
        kept, stride, moves, _ = so_far
        z, _, log_density, gain = kept
        counters = jnp.arange((width + 1) * n, dtype=jnp.uint32).reshape(-1, n)
        levels, others = random.uniform_pair(fork(key, moves), counters)
        noise = random.to_normal(levels)
        scale = jnp.sqrt((spread + (z**2).sum(0)) / (2 * gamma_quantile(shape, noise[-1])))
        to = jnp.sqrt(1 - stride**2) * z + stride * scale[None] * noise[:-1]
        points = colour(to)
        proposed = to, points, *ends(points)
        rise = excess(to, *proposed[2:]) - excess(z, log_density, gain)
        taken = (jnp.log(others[0]) < rise) & (proposed[3] > IMPOSSIBLE)
        kept = jax.tree.map(
            lambda new, old: jnp.where(jnp.broadcast_to(taken, new.shape), new, old), proposed, kept
        )
        stride = (stride * jnp.exp(taken.mean(dtype=float) - 0.3)).clip(1e-3, 1)
        a, b = (each - each.mean(1, keepdims=True) for each in (began, kept[0]))
        likeness = (a * b).sum(1) / jnp.sqrt((a**2).sum(1) * (b**2).sum(1))
        return kept, stride, moves + 1, likeness.max()

    def goes_on(so_far: tuple[Any, ...]) -> Array:
        return (so_far[3] > MIXED + 1 / n**0.5) & (so_far[2] < MOST_MOVES)

    kept = began, now.cloud.points, now.cloud.log_density, now.gain
    start = kept, now.cloud.stride, jnp.int32(0), jnp.ones(())
    (_, points, log_density, gain), stride, _, likeness = lax.while_loop(goes_on, move, start)
    cloud = now.cloud._replace(points=points, log_density=log_density, stride=stride)
    return now._replace(cloud=cloud, gain=gain, unmixed=now.unmixed | ~(likeness < UNMIXED))
