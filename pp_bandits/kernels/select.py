"""Pick arms from scores. A NaN score never wins, and ties can be broken fairly."""

import jax.numpy as jnp
from jax import Array

from pp_bandits.core.records import Choice
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels import random


@kernel()
def is_best(scores: Array, tolerance: Array | float = 0.0, among: Array | None = None) -> Array:
    counted = ~jnp.isnan(scores) if among is None else ~jnp.isnan(scores) & among
    scores = jnp.where(counted, scores, -jnp.inf)
    best = scores >= scores.max() - tolerance
    return best if among is None else best & among


def first_of(candidates: Array) -> Array:
    """The first true index. XLA vectorises a minimum, but not an argmax or what feeds it."""
    n = len(candidates)
    return jnp.where(candidates, jnp.arange(n, dtype=jnp.int32), n).min()


def one_of(candidates: Array, uniform: Array) -> Array:
    """A uniformly chosen index among the true `candidates`."""
    rank = jnp.cumsum(candidates, dtype=jnp.int32)
    return (rank <= (uniform * rank[-1].astype(float)).astype(jnp.int32)).sum(dtype=jnp.int32)


def any_best(scores: Array, key: Array, among: Array | None = None) -> Array:
    return one_of(is_best(scores, among=among), random.uniforms(key, 1)[0])


def certain(arm: Array, n_arms: int) -> Choice:
    return Choice(arm=arm, probs=(jnp.arange(n_arms, dtype=arm.dtype) == arm).astype(float))


def among(candidates: Array, key: Array) -> Choice:
    arm = one_of(candidates, random.uniforms(key, 1)[0])
    return Choice(arm=arm, probs=candidates.astype(float) / candidates.sum(dtype=float))


def by_chances(probs: Array, key: Array) -> Choice:
    total = jnp.cumsum(probs)
    passed = total <= random.uniforms(key, 1)[0] * total[-1]
    return Choice(arm=passed.sum(dtype=jnp.int32), probs=probs)


def explore(choice: Choice, epsilon: Array | float, key: Array, offered: Array) -> Choice:
    """`choice`, or with probability `epsilon` any of the arms on offer."""
    coin, which = random.uniforms(key, 2)
    arm = jnp.where(coin < epsilon, one_of(offered, which), choice.arm)
    spread = jnp.where(offered, epsilon / offered.sum(dtype=float), 0)
    return Choice(arm=arm, probs=(1 - epsilon) * choice.probs + spread)
