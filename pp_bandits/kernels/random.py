"""Threefry random numbers that XLA can inline.

On a CPU, `jax.random` runs the same cipher as a loop of separate kernels, which costs more than
the rest of a bandit step. These functions take ordinary JAX keys.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike
from scipy import special

from pp_bandits.core.runtime import on_cpu
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels.slices import with_entry

Items = TypeVar("Items")
Results = TypeVar("Results")
Transform = Callable[[Array], Array]
VECTOR = 8
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def each(function: Callable[[Items], Results], items: Items) -> Results:
    """Map over a short axis.

    On a CPU a real loop leaves the runs as the innermost axis, the only one that XLA vectorises,
    and stores the result, which XLA would otherwise compute again inside each consumer.
    """
    return lax.map(function, items) if on_cpu() else jax.vmap(function)(items)


@kernel(inline=True)
def seed_key(seed: ArrayLike) -> Array:
    words = jnp.stack([jnp.uint32(0), jnp.asarray(seed, jnp.uint32)])
    return jax.random.wrap_key_data(words, impl="threefry2x32")


@kernel(inline=True)
def fork(key: Array, index: ArrayLike) -> Array:
    """Stream number `index` under `key`.

    Threefry gives independent streams for any two different keys, so a cheap scramble that keeps
    keys apart can stand in for `fold_in`. The constants are MurmurHash3's finaliser's.
    """
    words = jax.random.key_data(key)
    mixed = words[0] + (jnp.asarray(index).astype(jnp.uint32) + 1) * np.uint32(0x9E3779B9)
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        mixed = (mixed ^ (mixed >> 16)) * np.uint32(factor)
    second = (words[1] ^ words[0]) + mixed
    # Unlike a stack, this is vectorised under vmap.
    pair = jnp.where(jnp.arange(2) == 0, mixed, second)
    return jax.random.wrap_key_data(pair, impl="threefry2x32")


@kernel()
def threefry(key: Array, counter: ArrayLike) -> tuple[Array, Array]:
    """Two random words: Threefry-2x32 with 20 rounds (Salmon et al. 2011) of `(0, counter)`."""
    words = jax.random.key_data(key)
    schedule = (words[0], words[1], words[0] ^ words[1] ^ np.uint32(0x1BD11BDA))
    a, b = jnp.broadcast_arrays(words[0], words[1] + jnp.asarray(counter).astype(jnp.uint32))
    for group in range(5):
        for bits in _ROTATIONS[group % 2]:
            a = lax.add(a, b)
            left = lax.shift_left(b, np.uint32(bits))
            right = lax.shift_right_logical(b, np.uint32(32 - bits))
            b = lax.bitwise_xor(lax.bitwise_or(left, right), a)
        a = a + schedule[(group + 1) % 3]
        b = b + schedule[(group + 2) % 3] + np.uint32(group + 1)
    return a, b


def _to_uniform(word: Array) -> Array:
    return ((word >> 9).astype(jnp.int32).astype(float) + 0.5) * 2.0**-23


def uniform_pair(key: Array, counter: ArrayLike) -> tuple[Array, Array]:
    """Two uniforms from a grid of 2**23 points, strictly between 0 and 1."""
    a, b = map(_to_uniform, threefry(key, counter))
    return a, b


def to_normal(uniform: Array) -> Array:
    return math.sqrt(2) * lax.erf_inv(2 * uniform - 1)


def _n_pairs(n: int) -> int:
    # XLA removes a loop of one turn, and with it the benefit of `each`.
    return max(2, (n + 1) // 2)


def _in_pairs(key: Array, n: int, transform: Transform) -> Array:
    """The first words of all the pairs, then the second."""

    def pair(counter: Array) -> list[Array]:
        return [transform(u) for u in uniform_pair(key, counter)]

    return jnp.concatenate(each(pair, jnp.arange(_n_pairs(n))))[:n]


@kernel("n", "transform", inline=True)
def _for_each_run(keys: Array, n: int, transform: Transform) -> Array:
    return jax.vmap(lambda key: _in_pairs(key, n, transform))(keys)


def _draw(key: Array, n: int, transform: Transform) -> Array:
    """`_in_pairs`, in the layout that XLA vectorises."""
    pairs = _n_pairs(n)

    @custom_vmap
    def alone(run_key: Array) -> Array:
        """With no runs to vectorise over, the draws themselves fill the vector."""

        def vector(turn: Array, draws: Array) -> Array:
            place = turn * VECTOR + jnp.arange(VECTOR, dtype=jnp.int32)
            second = place >= pairs
            a, b = threefry(run_key, jnp.where(second, place - pairs, place))
            return with_entry(draws, transform(_to_uniform(jnp.where(second, b, a))), turn)

        turns = -(-n // VECTOR)
        # This is `turns`, but XLA cannot tell, and so keeps the loop and stores its result.
        hidden = turns * ((jax.random.key_data(run_key)[0] | 1) & 1).astype(jnp.int32)
        return lax.fori_loop(jnp.int32(0), hidden, vector, jnp.zeros((turns, VECTOR))).ravel()[:n]

    alone.def_vmap(lambda size, batched, keys: (_for_each_run(keys, n, transform), True))
    return alone(key) if n and on_cpu() else _in_pairs(key, n, transform)


@kernel("n")
def uniforms(key: Array, n: int) -> Array:
    return _draw(key, n, jnp.asarray)


@kernel("n")
def normals(key: Array, n: int) -> Array:
    return _draw(key, n, to_normal)


@kernel("n_rows", "n_columns")
def normal_table(key: Array, n_rows: int, n_columns: int) -> Array:
    """A Latin hypercube of normals, in a tenth of the time of fresh ones and with no more noise.

    Each row is a fixed shuffle of evenly spaced quantiles, turned by a random number of places. So
    the entries of any one column are independent.
    """
    quantiles = special.ndtri((np.arange(n_columns) + 0.5) / n_columns)
    generator = np.random.RandomState(0)
    shuffles = np.stack([generator.permutation(quantiles) for _ in range(n_rows)])
    turns = (uniforms(key, n_rows) * n_columns).astype(jnp.int32)
    return jax.vmap(jnp.roll)(jnp.asarray(shuffles, float), turns)


@functools.cache
def key_shape() -> jax.ShapeDtypeStruct:
    """A stand-in for a key, to trace against."""
    return jax.eval_shape(seed_key, 0)
