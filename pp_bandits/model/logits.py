"""Likelihoods in log odds, where NumPyro goes through chances that float32 rounds to 1."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax, nn
from jax.extend import core

_MOVES_ENTRIES = (
    *("reshape", "broadcast_in_dim", "squeeze", "transpose", "convert_element_type"),
    *("gather", "slice", "dynamic_slice", "copy"),
)


def logits_behind(chances: Callable[[], Array]) -> Array | None:
    """What a function passed to `sigmoid`, if that is how it made its result."""
    closed = jax.make_jaxpr(lambda: chances())()
    found = _without_sigmoid(closed.jaxpr, closed.jaxpr.outvars[0])
    return jax.core.eval_jaxpr(found, closed.consts)[0] if hasattr(found, "eqns") else None


def _without_sigmoid(jaxpr: Any, result: Any) -> Any:
    """The jaxpr with that step left out; else the input that the result comes from, or None."""
    for at, equation in reversed(list(enumerate(jaxpr.eqns))):
        if isinstance(result, core.Literal) or result not in equation.outvars:
            continue
        name = equation.primitive.name
        if name in _MOVES_ENTRIES:
            result = equation.invars[0]
            continue
        if name == "logistic":
            edited = equation.replace(primitive=lax.copy_p, params={})
        elif name == "jit":
            closed = equation.params["jaxpr"]
            inner = closed.jaxpr
            found = _without_sigmoid(inner, inner.outvars[equation.outvars.index(result)])
            if isinstance(found, core.Var) and found in inner.invars:
                result = equation.invars[inner.invars.index(found)]
                continue
            if not hasattr(found, "eqns"):
                return None
            params = equation.params | {"jaxpr": core.ClosedJaxpr(found, closed.consts)}
            edited = equation.replace(params=params)
        else:
            return None
        return jaxpr.replace(eqns=[*jaxpr.eqns[:at], edited, *jaxpr.eqns[at + 1 :]])
    return result


def ordered_log_chances(predictor: Array, cutpoints: Array) -> Array:
    """Of each category of an ordered logit, along a last axis."""
    room = cutpoints - predictor[..., None]
    gaps = jnp.broadcast_to(jnp.diff(cutpoints), room[..., 1:].shape)
    below, above = nn.log_sigmoid(room), nn.log_sigmoid(-room)
    between = below[..., 1:] + above[..., :-1] + jnp.log(-jnp.expm1(-gaps))
    return jnp.concatenate([below[..., :1], between, above[..., -1:]], -1)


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
