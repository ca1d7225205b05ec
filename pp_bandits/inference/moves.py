"""Move many particles at once, by Metropolis steps that the particles themselves shape.

The step is the t-preconditioned Crank-Nicolson of Grumitt, Karamanis and Seljak (2024). Where a
Student's t fits the particles it proposes fresh points, and elsewhere it shortens its stride.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.kernels import random
from pp_bandits.kernels.beta import gamma_quantile
from pp_bandits.kernels.linalg import factorise, matmul

MOST_MOVES = 300
Jump = Callable[[Array, Array, Array], tuple[Array, Array]]
"""From points, a turn and a normal for each: a reversible proposal, and its log Jacobian."""


class Walk(NamedTuple):
    points: Array
    parts: Any
    """Of the log density at each point."""
    stride: Array
    moves: Array
    likeness: Array


def mixed(
    start: Walk,
    parts_at: Callable[[Array], Any],
    log_density: Callable[[Any], Array],
    jump: Jump | None,
    likeness: float,
    key: Array,
) -> Walk:
    """Until no coordinate's correlation with its start is over `likeness`. A `jump` alternates."""
    (width, n), (whiten, colour) = start.points.shape, _frames(start.points)
    freedom, began = 4 + 3 * width, whiten(start.points)
    # With this spread, the t has the particles' own covariance.
    spread, shape = freedom - 2, jnp.full(n, (freedom + width) / 2, float)

    def move(both: tuple[Walk, Array]) -> tuple[Walk, Array]:
        now, z = both
        counters = jnp.arange((width + 1) * n, dtype=jnp.uint32).reshape(-1, n)
        levels, others = random.uniform_pair(random.fork(key, now.moves), counters)
        noise, distance = random.to_normal(levels), spread + (z**2).sum(0)
        scale = jnp.sqrt(distance / (2 * gamma_quantile(shape, noise[-1])))
        to = jnp.sqrt(1 - now.stride**2) * z + now.stride * scale[None] * noise[:-1]
        points, odds = colour(to), shape * jnp.log((spread + (to**2).sum(0)) / distance)
        is_jump = jnp.array(False)
        if jump:
            is_jump, jumped = now.moves % 2 == 1, jump(now.points, now.moves // 2, noise[-1])
            points, odds = (
                jnp.where(is_jump, jumped[0], points),
                jnp.where(is_jump, jumped[1], odds),
            )
            to = whiten(points)
        parts = parts_at(points)
        taken = jnp.log(others[0]) < log_density(parts) - log_density(now.parts) + odds

        def kept(new: Array, old: Array) -> Array:
            return jnp.where(jnp.broadcast_to(taken, new.shape), new, old)

        points, parts, z = jax.tree.map(kept, (points, parts, to), (now.points, now.parts, z))
        stride = now.stride * jnp.exp(jnp.where(is_jump, 0, taken.mean(dtype=float) - 0.3))
        a, b = (each - each.mean(1, keepdims=True) for each in (began, z))
        alike = (a * b).sum(1) / jnp.sqrt((a**2).sum(1) * (b**2).sum(1))
        return Walk(points, parts, stride.clip(1e-3, 1), now.moves + 1, alike.max()), z

    by_chance = math.sqrt(2 * math.log(width + 1) / n)

    def goes_on(both: tuple[Walk, Array]) -> Array:
        return (both[0].likeness > likeness + by_chance) & (both[0].moves < MOST_MOVES)

    return lax.while_loop(goes_on, move, (start, began))[0]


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
