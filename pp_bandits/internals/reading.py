"""What can be read off a function's trace, without running it."""

import math
from collections.abc import Callable, Iterator

import jax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from pp_bandits.internals.programs import Program


def reads_argument(function: Callable[..., object], example: object) -> bool:
    """Whether the results of `function(example)` depend on any array in `example`."""
    # A new lambda, or JAX would return the trace that it has cached.
    jaxpr = jax.make_jaxpr(lambda argument: function(argument))(example).jaxpr
    _, is_read = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    n_arrays = len(jax.tree.leaves(example))
    return any(is_read[len(is_read) - n_arrays :])


def largest_intermediate(program: Program) -> int:
    """The number of entries in the largest array that the program computes, results included."""
    jaxpr, *_ = program.code.part(program.path)
    shapes = (getattr(variable.aval, "shape", ()) for variable in _computed(jaxpr))
    return max(map(math.prod, shapes), default=0)


def _computed(jaxpr: core.Jaxpr) -> Iterator[core.Var]:
    for equation in jaxpr.eqns:
        yield from equation.outvars
    for inner in core.subjaxprs(jaxpr):
        yield from _computed(inner)


def keeps_first_argument(program: Program) -> bool:
    """Whether its results are the arrays of its first argument, untouched and in order."""
    jaxpr = program.code.jaxpr
    arguments = program.code.arguments
    first = len(jaxpr.invars) - arguments.num_leaves
    given = jaxpr.invars[first : first + arguments.children()[0].num_leaves]
    return list(map(id, jaxpr.outvars)) == list(map(id, given))
