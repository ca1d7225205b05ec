"""Recover the log odds from code that turns them into chances, which float32 rounds to 1."""

from collections.abc import Callable

import jax
from jax import Array, lax
from jax.extend import core

_MOVES_ENTRIES = (
    *("reshape", "broadcast_in_dim", "squeeze", "transpose", "convert_element_type"),
    *("gather", "slice", "dynamic_slice", "copy"),
)

_Atom = core.Var | core.Literal


def logits_behind(chances: Callable[[], Array]) -> Array | None:
    """What a function passed to `sigmoid`, if that is how it made its result."""
    closed = jax.make_jaxpr(lambda: chances())()
    edited = _without_sigmoid(closed.jaxpr, closed.jaxpr.outvars[0])
    if not isinstance(edited, core.Jaxpr):
        return None
    return jax.core.eval_jaxpr(edited, closed.consts)[0]


def _without_sigmoid(jaxpr: core.Jaxpr, result: _Atom) -> core.Jaxpr | _Atom | None:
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
            called = equation.params["jaxpr"]
            inner = called.jaxpr
            within = _without_sigmoid(inner, inner.outvars[equation.outvars.index(result)])
            if isinstance(within, core.Var) and within in inner.invars:
                result = equation.invars[inner.invars.index(within)]
                continue
            if not isinstance(within, core.Jaxpr):
                return None
            params = equation.params | {"jaxpr": core.ClosedJaxpr(within, called.consts)}
            edited = equation.replace(params=params)
        else:
            return None
        return jaxpr.replace(eqns=[*jaxpr.eqns[:at], edited, *jaxpr.eqns[at + 1 :]])
    return result
