"""The density that a chain runs on: the posterior, in the coordinates that a Gaussian whitens."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.model.rows import Rows
from pp_bandits.model.structure import Structure

LogDensity = Callable[[Array], Array]


class Whitened(NamedTuple):
    structure: Structure
    rows: Rows
    frame: Gaussian

    def log_density(self) -> LogDensity:
        """Of a whitened position. It can be differentiated any number of times, in either mode."""
        likelihood = self.structure.likelihood_on(self.rows)

        def at(z: Array) -> Array:
            theta = self.frame.at(z)
            known = likelihood(lax.stop_gradient(theta))
            prior = self.structure.density.log_prior(theta)
            return prior + _derivative(0, theta, known, self)

        return at


# The rows are summed in a loop of varying length, which has no reverse derivative.
@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _derivative(order: int, theta: Array, known: tuple[Array, Array], problem: Whitened) -> Array:
    """Of the log likelihood. Its value and gradient are `known`, from one quick pass."""
    if order < len(known):
        return known[order]

    def differentiated(function: LogDensity) -> LogDensity:
        function = jax.grad(function)
        for _ in range(order - 1):
            function = jax.jacfwd(function)
        return function

    total: Array = problem.structure.total_likelihood(theta, problem.rows, differentiated)
    return total


@_derivative.defjvp
def _(order: int, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    higher = _derivative(order + 1, *primals)
    along = (higher * tangents[0].reshape(*[1] * order, -1)).sum(-1)
    return _derivative(order, *primals), along
