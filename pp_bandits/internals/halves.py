"""Cut a function in two, at a scalar that is linear in its first argument."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from pp_bandits.internals.degree import degrees


class Half(NamedTuple):
    """A function to a scalar, which takes arguments that it may not read."""

    closed: core.ClosedJaxpr
    is_read: list[bool]

    def __call__(self, *arguments: object) -> Array:
        arrays = jax.tree.leaves(arguments)
        read = (array for array, is_read in zip(arrays, self.is_read, strict=True) if is_read)
        return jax.core.eval_jaxpr(self.closed.jaxpr, self.closed.consts, *read)[0].reshape(())


class Halves(NamedTuple):
    """`function(*arguments)` is `tail(head(*arguments).reshape(shape), *arguments)`."""

    head: Half
    tail: Half
    shape: tuple[int, ...]


def cut_at_linear_scalar(
    function: Callable[..., Array], first: object, *others: object
) -> Halves | None:
    """At the last scalar that is linear in the array `first`, and is its only way to the result."""
    with jax.core.eval_context():
        closed = jax.make_jaxpr(lambda *arguments: function(*arguments))(first, *others)
    jaxpr = closed.jaxpr
    source = jaxpr.invars[0]
    degree = degrees(jaxpr, {source: 1})
    for at, equation in reversed(list(enumerate(jaxpr.eqns))):
        scalar, *more = equation.outvars
        if more or degree[scalar] != 1 or getattr(scalar.aval, "size", None) != 1:
            continue
        rest = jaxpr.replace(eqns=jaxpr.eqns[:at] + jaxpr.eqns[at + 1 :])
        if not degrees(rest, {source: 1}).get(jaxpr.outvars[0]):
            head = _half(closed, jaxpr.invars, scalar, jaxpr.eqns[: at + 1])
            tail = _half(closed, [scalar, *jaxpr.invars], jaxpr.outvars[0], rest.eqns)
            return Halves(head, tail, getattr(scalar.aval, "shape", ()))
    return None


def _half(
    whole: core.ClosedJaxpr,
    inputs: Sequence[core.Var],
    output: core.Var | core.Literal,
    equations: Sequence[core.JaxprEqn],
) -> Half:
    """The equations that the output needs, with the whole function's constants."""
    n_constants = len(whole.consts)
    about = whole.jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    # Only inputs can be pruned, so the constants pass as inputs that must stay.
    unpruned = core.Jaxpr([], [*whole.jaxpr.constvars, *inputs], [output], equations, set(), about)
    must_stay = [True] * n_constants + [False] * len(inputs)
    needed, is_read = dce_jaxpr(unpruned, [True], instantiate=must_stay)
    constants = needed.invars[:n_constants]
    arguments = needed.invars[n_constants:]
    jaxpr = core.Jaxpr(constants, arguments, needed.outvars, needed.eqns, needed.effects, about)
    return Half(core.ClosedJaxpr(jaxpr, whole.consts), is_read[n_constants:])
