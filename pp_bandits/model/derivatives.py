"""The likelihood of all the rows, as a function that can be differentiated any number of times.

The rows are summed in a loop of varying length, which has no reverse derivative. So each derivative
is itself summed in such a loop.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from pp_bandits.model.rows import Rows
from pp_bandits.model.structure import Structure

LogDensity = Callable[[Array], Array]


def log_likelihood_at(theta: Array, structure: Structure, rows: Rows) -> Array:
    """At one point, where the gradient may not be wanted."""
    return _derivative(0, theta, (), structure, rows)


def log_likelihood_on(structure: Structure, rows: Rows) -> LogDensity:
    """To be taken, with its gradient, at point after point. The rows are laid out once."""
    value_and_gradient = structure.likelihood_on(rows)

    def at(theta: Array) -> Array:
        known = value_and_gradient(lax.stop_gradient(theta))
        return _derivative(0, theta, known, structure, rows)

    return at


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _derivative(
    order: int, theta: Array, known: tuple[Array, ...], structure: Structure, rows: Rows
) -> Array:
    """The value, the gradient, the Hessian and so on. The first few may be `known`."""
    if order < len(known):
        return known[order]

    def differentiated(function: LogDensity) -> LogDensity:
        for done in range(order):
            function = jax.jacfwd(function) if done else jax.grad(function)
        return function

    total: Array = structure.total_likelihood(theta, rows, differentiated)
    return total


@_derivative.defjvp
def _(order: int, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    higher = _derivative(order + 1, *primals)
    along = (higher * tangents[0].reshape(*[1] * order, -1)).sum(-1)
    return _derivative(order, *primals), along
