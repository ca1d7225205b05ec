"""Prove that a row meets `theta` only through one linear predictor, whatever the reward's family.

The row's jaxpr is cut at a scalar that is linear in `theta`, where nothing else crosses the cut.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from pp_bandits.model.analysis import degrees


class _Half(NamedTuple):
    jaxpr: Any
    used: list[bool]

    def __call__(self, *arguments: Any) -> Array:
        inputs = (a for a, used in zip(jax.tree.leaves(arguments), self.used, strict=True) if used)
        closed = self.jaxpr
        return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *inputs)[0].reshape(())


class Cut(NamedTuple):
    """The two halves of a row's log likelihood. A row is `x, arm, reward`."""

    head: _Half
    tail: _Half
    shape: tuple[int, ...]

    def predictor(self, density: Any, theta: Array, *row: Array) -> Array:
        return self.head(theta, density, row)

    def log_likelihood(self, density: Any, predictor: Array, *row: Array) -> Array:
        # The tail makes no use of `theta`, though a call within it may still be handed one.
        return self.tail(predictor.reshape(self.shape), density.probe[0], density, row)


def one_predictor(density: Any) -> Cut | None:
    """It reads only the program, so it may be called on a traced density."""
    leaves, kind = jax.tree.flatten(density)
    return _cut(kind, tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in leaves))


@functools.lru_cache(maxsize=64)
def _cut(kind: Any, shapes: Any) -> Cut | None:
    density = kind.unflatten([np.zeros(each.shape, each.dtype) for each in shapes])
    theta, *rows = density.probe
    first = [column[0] for column in rows]
    with jax.core.eval_context():
        closed = jax.make_jaxpr(lambda t, d, row: d.row_likelihood(t, *row))(theta, density, first)
    jaxpr: Any = closed.jaxpr
    source = jaxpr.invars[0]
    degree = degrees(jaxpr, {source: 1})

    def half(inputs: list[Any], outputs: list[Any], equations: list[Any]) -> _Half:
        about = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
        whole = core.Jaxpr([], [*jaxpr.constvars, *inputs], outputs, equations, set(), about)
        kept = [True] * len(closed.consts) + [False] * len(inputs)
        needed, used = dce_jaxpr(whole, [True], instantiate=kept)
        bound = needed.invars[: len(closed.consts)], needed.invars[len(closed.consts) :]
        parts = core.Jaxpr(*bound, needed.outvars, needed.eqns, needed.effects, about)
        return _Half(core.ClosedJaxpr(parts, closed.consts), used[len(closed.consts) :])

    for at, equation in reversed(list(enumerate(jaxpr.eqns))):
        scalar, *more = equation.outvars
        if more or degree[scalar] != 1 or scalar.aval.size != 1:
            continue
        rest = jaxpr.replace(eqns=jaxpr.eqns[:at] + jaxpr.eqns[at + 1 :])
        if not degrees(rest, {source: 1}).get(jaxpr.outvars[0]):
            head = half(jaxpr.invars, [scalar], jaxpr.eqns[: at + 1])
            tail = half([scalar, *jaxpr.invars], jaxpr.outvars, rest.eqns)
            return Cut(head, tail, scalar.aval.shape)
    return None
