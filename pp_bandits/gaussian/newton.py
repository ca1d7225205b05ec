"""Damped Newton in the coordinates that the current Gaussian whitens.

Each step measures the curvature relative to the last, so the matrix to factor tends to the
identity. That is what lets float32 survive unscaled and collinear features.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.kernels.linalg import eigen, factorise, matmul, matvec, vecmat

ROUNDING_STEPS = 2


class Optimum(NamedTuple):
    gaussian: Gaussian
    energy: Array
    converged: Array
    flat: Array
    """Whether some direction had no curvature, and so kept the width that it started with."""


Expansion = Callable[[Gaussian], tuple[Array, ...]]
"""The energy at `mean`, and the gradient and Hessian of the energy at `mean + root @ u`."""


class Limits(NamedTuple):
    tolerance: float
    first_tolerance: Any
    max_steps: Any

    def at(self, turns: Array) -> Array:
        return jnp.where(turns == 0, self.first_tolerance, self.tolerance)


class _Search(NamedTuple):
    best: Optimum
    step: Array
    decrement: Array
    length: Array
    turns: Array


def where(condition: Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def _factor_convex(hessian: Array) -> tuple[Any, Array, Array]:
    """Where rounding has spoilt a convex Hessian, its diagonal is a safe bound for one step."""
    on_diagonal = jnp.eye(hessian.shape[-1], dtype=bool)[None]
    diagonal = jnp.where(on_diagonal, hessian, 0)
    factor, inverse = factorise(hessian + 1e-6 * diagonal)
    spoilt = jnp.isnan(factor).any((-2, -1), keepdims=True)
    bound = jnp.sqrt(hessian.shape[-1] * diagonal)
    bounds = bound, jnp.where(on_diagonal, 1 / bound, 0)
    return where(spoilt, bounds, (factor, inverse)), ~spoilt.any(), jnp.array(False)


def _factor_any(hessian: Array) -> tuple[Any, Array, Array]:
    """Mirror negative eigenvalues, so that steps lead away from a saddle."""

    def repair(carry: Any) -> Any:
        values, vectors = eigen(jnp.where(carry[3], hessian, 0))
        flat = jnp.abs(values) < 1e-6
        safe = jnp.where(flat, 1, jnp.abs(values).clip(0.1 + 1e-5 * jnp.abs(values).max()))
        factors = factorise(matmul(vectors * safe[..., None, :], vectors.mT))
        return factors, (flat | (values > 0)).all(), flat.any(), jnp.array(False)

    factors = factorise(hessian)
    start = factors, jnp.array(True), jnp.array(False), jnp.isnan(factors[0]).any()
    # Under vmap, a cond would always run the repair; a loop runs only if some run needs it. The
    # repair reads the loop's state, or XLA would move it out of the loop.
    factors, at_minimum, flat, _ = lax.while_loop(lambda carry: carry[3], repair, start)
    return factors, at_minimum, flat


def minimise(expansion: Expansion, start: Gaussian, limits: Limits, *, convex: bool) -> Optimum:
    """Converged means: the step in sds, and the relative change in curvature, are in tolerance."""
    epsilon = float(jnp.finfo(start.mean.dtype).eps)

    def turn(search: _Search) -> _Search:
        best = search.best
        trial = replace(best.gaussian, mean=best.gaussian.mean + search.length * search.step)
        energy, gradient, hessian = expansion(trial)
        (factor, shrink), at_minimum, flat = (_factor_convex if convex else _factor_any)(hessian)
        descent = -vecmat(gradient, shrink)
        root = matmul(trial.root, shrink)
        step = matvec(root, descent)
        # A step that is lost in the rounding of the mean cannot be taken, however many sds it is.
        moves = jnp.abs(step).max(-1) > ROUNDING_STEPS * epsilon * jnp.abs(trial.mean).max(-1)
        decrement = jnp.where(moves | ~jnp.array(convex), (descent**2).sum(-1), 0).max()
        allowed = limits.at(search.turns)
        settled = jnp.abs(factor - jnp.eye(factor.shape[-1])[None]).max() < allowed / 2
        converged = at_minimum & settled & (decrement < allowed**2)
        # Close to the mode, the energy falls by less than its rounding error.
        improved = (energy <= best.energy + 1e-6 * jnp.abs(energy)) | (search.decrement < 0.01)
        accepted = improved & jnp.isfinite(energy + decrement + step.sum() + root.sum())
        turns = search.turns + 1
        moved = Optimum(replace(trial, root=root), energy, converged, flat)
        onward = _Search(moved, step, decrement, jnp.ones(()), turns)
        return where(accepted, onward, search._replace(length=search.length / 4, turns=turns))

    def unfinished(search: _Search) -> Array:
        return ~search.best.converged & (search.turns < limits.max_steps)

    no, infinite = jnp.array(False), jnp.full((), jnp.inf, float)
    unknown = Optimum(start, infinite, no, no)
    first = _Search(unknown, 0 * start.mean, infinite, jnp.ones(()), jnp.int32(0))
    best, step, decrement, *_ = lax.while_loop(unfinished, turn, first)
    # Short of the mode, the step is still where a later search should begin, if it is a safe one.
    mean = best.gaussian.mean + jnp.where(best.converged | (decrement < 1), step, 0)
    return best._replace(gaussian=replace(best.gaussian, mean=mean))
