"""Carry weighted particles from one density to another: reweight by degrees, resample and move."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.inference.moves import Jump, Walk, mixed
from pp_bandits.kernels import random
from pp_bandits.kernels.linalg import matmul
from pp_bandits.kernels.random import fork
from pp_bandits.kernels.sums import running_totals

TEMPERED = 0.3
"""The least effective share that one reweighting may leave."""
MOST_STAGES, UNMIXED = 400, 0.6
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


class Path(NamedTuple):
    """From the log density `old(points)` to that plus `gain(points, old)`."""

    old: Callable[[Array], Array]
    gain: Callable[[Array, Array], Array]
    jump: Jump | None


def bridge(cloud: Cloud, path: Path, key: Array, thin: float) -> tuple[Cloud, Array, Array]:
    """The cloud at the path's end; whether it failed to get there; and if its last move did.

    Particles move when their effective share is under `thin`, and the further the higher that is.
    """

    def ends(points: Array, earlier: Array | None = None) -> tuple[Array, Array]:
        earlier = path.old(points) if earlier is None else earlier
        rise = path.gain(points, earlier)
        return earlier, jnp.where(jnp.isfinite(earlier + rise), rise, IMPOSSIBLE)

    def stage(before: _Bridge) -> _Bridge:
        own = fork(key, before.stages)
        now = _resampled(before, fork(own, 0))

        def log_density(parts: tuple[Array, Array]) -> Array:
            return jnp.where(parts[1] > IMPOSSIBLE, parts[0] + now.heat * parts[1], -jnp.inf)

        points, density, even, stride = now.cloud
        start = Walk(points, (density, now.gain), stride, jnp.int32(0), jnp.ones(()))
        end = mixed(start, ends, log_density, path.jump, (1 - thin) / 3, fork(own, 1))
        moved, unmixed = (
            Cloud(end.points, end.parts[0], even, end.stride),
            ~(end.likeness < UNMIXED),
        )
        return _heated(now._replace(cloud=moved, gain=end.parts[1], unmixed=unmixed))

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
