"""Reward families: minus a row's log likelihood, up to a constant, and its two derivatives."""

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
