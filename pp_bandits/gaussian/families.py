"""Reward families: minus a row's log likelihood, up to a constant, and its two derivatives."""

import functools
import math
import operator

import jax.numpy as jnp
from jax import Array


def normal(residual: Array, reward: Array) -> tuple[Array, Array, Array]:
    """The predictor is the standardised residual."""
    return residual**2 / 2, residual, jnp.ones_like(residual)


def logistic(logit: Array, reward: Array) -> tuple[Array, Array, Array]:
    sign = 1 - 2 * reward
    surprise = sign * logit
    # Written with `where`, since abs and maximum give the wrong gradient at exactly 0.
    wrong = surprise > 0
    odds = jnp.exp(jnp.where(wrong, -surprise, surprise))
    likelier = 1 / (1 + odds)
    loss = jnp.where(wrong, surprise, 0) + jnp.log(1 + odds)
    return loss, sign * jnp.where(wrong, likelier, odds * likelier), odds * likelier**2


def logistic_sum(logits: Array, reward: Array, counted: Array) -> Array:
    """The loss of the counted rows of `[rows, points]`, with one logarithm for eight rows."""
    surprise = (1 - 2 * reward[:, None]) * logits
    wrong = jnp.where(counted[:, None], jnp.maximum(surprise, 0), 0)
    factors = 1 + jnp.where(counted[:, None], jnp.exp(-jnp.abs(surprise)), 0)
    parts = math.gcd(len(logits), 8)
    product = functools.reduce(operator.mul, jnp.split(factors, parts))
    return (sum(jnp.split(wrong, parts)) + jnp.log(product)).sum(0)
