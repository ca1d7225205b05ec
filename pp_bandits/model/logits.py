"""Likelihoods in log odds, where NumPyro goes through chances that float32 rounds to 1."""

import jax.numpy as jnp
from jax import Array, nn

from pp_bandits.internals.programs import kernel


@kernel(inline=True)
def ordered_log_chances(predictor: Array, cutpoints: Array) -> Array:
    """Of each category of an ordered logit, along a last axis."""
    room = cutpoints - predictor[..., None]
    gaps = jnp.broadcast_to(jnp.diff(cutpoints), room[..., 1:].shape)
    below = nn.log_sigmoid(room)
    above = nn.log_sigmoid(-room)
    between = below[..., 1:] + above[..., :-1] + jnp.log(-jnp.expm1(-gaps))
    return jnp.concatenate([below[..., :1], between, above[..., -1:]], -1)


@kernel(inline=True)
def logistic_loss(logit: Array, reward: Array) -> tuple[Array, Array, Array]:
    """Minus a Bernoulli's log likelihood, and its two derivatives."""
    sign = 1 - 2 * reward
    surprise = sign * logit
    # Written with `where`, since abs and maximum give the wrong gradient at exactly 0.
    wrong = surprise > 0
    odds = jnp.exp(jnp.where(wrong, -surprise, surprise))
    likelier = 1 / (1 + odds)
    loss = jnp.where(wrong, surprise, 0) + jnp.log(1 + odds)
    return loss, sign * jnp.where(wrong, likelier, odds * likelier), odds * likelier**2
