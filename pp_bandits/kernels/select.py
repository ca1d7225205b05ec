"""Pick arms from scores. A NaN score never wins, and ties can be broken fairly."""

import jax.numpy as jnp
from jax import Array

from pp_bandits.core.records import Choice
from pp_bandits.kernels import random


def is_best(scores: Array, tolerance: Array | float = 0.0) -> Array:
    scores = jnp.where(jnp.isnan(scores), -jnp.inf, scores)
    return scores >= scores.max() - tolerance


def one_of(candidates: Array, uniform: Array) -> Array:
    """A uniformly chosen index among the true `candidates`."""
    rank = jnp.cumsum(candidates, dtype=jnp.int32)
    return (rank <= (uniform * rank[-1].astype(float)).astype(jnp.int32)).sum(dtype=jnp.int32)


def any_best(scores: Array, key: Array) -> Array:
    return one_of(is_best(scores), random.uniforms(key, 1)[0])


def certain(arm: Array, n_arms: int) -> Choice:
    return Choice(arm=arm, probs=(jnp.arange(n_arms, dtype=arm.dtype) == arm).astype(float))


def among(candidates: Array, key: Array) -> Choice:
    arm = one_of(candidates, random.uniforms(key, 1)[0])
    return Choice(arm=arm, probs=candidates.astype(float) / candidates.sum(dtype=float))


def explore(choice: Choice, epsilon: Array | float, key: Array) -> Choice:
    """`choice`, or with probability `epsilon` a uniform arm."""
    n_arms = len(choice.probs)
    coin, which = random.uniforms(key, 2)
    arm = jnp.where(coin < epsilon, (which * n_arms).astype(jnp.int32), choice.arm)
    return Choice(arm=arm, probs=(1 - epsilon) * choice.probs + epsilon / n_arms)
