"""What makes Newton's method safe: a Hessian that can be factored, damping, and when to stop.

The step itself is in `inference/laplace.py`. It works in the coordinates that the current Gaussian
whitens, so the matrix to factor tends to the identity. That is what lets float32 survive unscaled
and collinear features.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core.runtime import on_cpu
from pp_bandits.gaussian.blocks import Gaussian, identity_like
from pp_bandits.kernels.linalg import eigen, factorise, matmul

Tree = TypeVar("Tree")

ROUNDING_STEPS = 2
"""A move of no more than this many roundings of the mean cannot be taken."""
BACKTRACK = 4
"""A refused step is tried again this many times shorter."""
NEAR_THE_MODE = 0.01
"""Under this decrement, the energy falls by less than its rounding error."""
FLAT = 1e-6
"""An eigenvalue of a whitened Hessian under this counts as no curvature."""
SIGN_STEPS = 20
"""Of Newton and Schulz. They settle eigenvalues down to a thousandth of the largest."""
STEPS_A_WAIT = 2
"""How many steps a GPU takes before it asks the host whether to go on."""


class Optimum(NamedTuple):
    """Where a search for a Gaussian ended."""

    gaussian: Gaussian
    energy: Array
    converged: Array
    flat: Array
    """Whether some direction had no curvature, and so kept the width that it started with."""

    @classmethod
    def unknown(cls, start: Gaussian) -> "Optimum":
        """Before the first step."""
        infinite = jnp.full((), jnp.inf, float)
        return cls(start, energy=infinite, converged=jnp.array(False), flat=jnp.array(False))

    @property
    def mean(self) -> Array:
        """Of a single block, `[width]`."""
        return self.gaussian.mean[0]

    @property
    def covariance(self) -> Array:
        """Of a single block, `[width, width]`."""
        return self.gaussian.covariance[0]


class Limits(NamedTuple):
    """A search has converged once a step, in sds, and its change of curvature are in tolerance."""

    tolerance: float
    first_tolerance: Array | float
    """The tolerance of the first step."""
    max_steps: Array | int
    fixed_steps: int | None = None
    """If given, the loop has this length, so that a GPU never waits for the host."""

    def at(self, steps: Array) -> Array:
        return jnp.where(steps == 0, self.first_tolerance, self.tolerance)


def where(condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def iterate(
    step: Callable[[Tree], Tree],
    is_unfinished: Callable[[Tree], Array],
    start: Tree,
    limits: Limits,
) -> Tree:
    """A `while` loop, which on a GPU seldom waits for the host."""
    if on_cpu():
        return lax.while_loop(is_unfinished, step, start)

    def step_if_unfinished(search: Tree, _: None) -> tuple[Tree, None]:
        return where(is_unfinished(search), step(search), search), None

    def several_steps(search: Tree) -> Tree:
        return lax.scan(step_if_unfinished, search, length=limits.fixed_steps or STEPS_A_WAIT)[0]

    if limits.fixed_steps:
        return several_steps(start)
    return lax.while_loop(is_unfinished, several_steps, start)


class Curvature(NamedTuple):
    """A Hessian, or a positive definite stand-in for it, as `factor.T @ factor`."""

    factor: Array
    inverse_factor: Array
    is_minimum: Array
    is_flat: Array


def factor_convex(hessian: Array) -> Curvature:
    """Where rounding has spoilt a convex Hessian, its diagonal is a safe bound for one step."""
    on_diagonal = jnp.eye(hessian.shape[-1], dtype=bool)[None]
    diagonal = jnp.where(on_diagonal, hessian, 0)
    factor, inverse = factorise(hessian + 1e-6 * diagonal)
    is_spoilt = jnp.isnan(factor).any((-2, -1), keepdims=True)
    bound = jnp.sqrt(hessian.shape[-1] * diagonal)
    return Curvature(
        factor=jnp.where(is_spoilt, bound, factor),
        inverse_factor=jnp.where(is_spoilt, jnp.where(on_diagonal, 1 / bound, 0), inverse),
        is_minimum=~is_spoilt.any(),
        is_flat=jnp.array(False),
    )


class _Repair(NamedTuple):
    curvature: Curvature
    is_needed: Array


def factor_any(hessian: Array) -> Curvature:
    """Mirror negative eigenvalues, so that steps lead away from a saddle."""

    mirrored = _mirror_by_eigenvalues if on_cpu() else _mirror_by_products

    def mirror(repair: _Repair) -> _Repair:
        # It reads the loop's state, or XLA would move it out of the loop.
        curvature = mirrored(jnp.where(repair.is_needed, hessian, 0))
        return _Repair(curvature, is_needed=jnp.array(False))

    factor, inverse = factorise(hessian)
    plain = Curvature(factor, inverse, is_minimum=jnp.array(True), is_flat=jnp.array(False))
    start = _Repair(plain, is_needed=jnp.isnan(factor).any())
    # Under vmap, a cond would always run the repair; a loop runs only if some run needs it.
    return lax.while_loop(lambda repair: repair.is_needed, mirror, start).curvature


def _mirror_by_eigenvalues(hessian: Array) -> Curvature:
    values, vectors = eigen(hessian)
    sizes = jnp.abs(values)
    is_flat = sizes < FLAT
    safe = jnp.where(is_flat, 1, sizes.clip(_least_curvature(sizes.max())))
    factor, inverse = factorise(matmul(vectors * safe[..., None, :], vectors.mT))
    is_minimum = (is_flat | (values > 0)).all()
    return Curvature(factor, inverse, is_minimum=is_minimum, is_flat=is_flat.any())


def _mirror_by_products(hessian: Array) -> Curvature:
    """Much the same in a fixed number of steps. A GPU would wait at each of `eigen`'s sweeps."""
    identity = identity_like(hessian)
    norm = jnp.sqrt((hessian**2).sum()) + FLAT

    def towards_sign(_: Array, matrix: Array) -> Array:
        return matmul(matrix, 3 * identity - matmul(matrix, matrix)) / 2

    sign = lax.fori_loop(0, SIGN_STEPS, towards_sign, hessian / norm)
    mirrored = matmul(sign, hessian) + _least_curvature(norm) * identity

    # If the least nudge is enough, nothing curves down, and `onto_flat` projects on what is flat.
    _, root = factorise(hessian + FLAT * identity)
    is_flat_minimum = jnp.isfinite(root).all()
    onto_flat = FLAT * matmul(root, root.mT)
    factor, inverse = factorise(jnp.where(is_flat_minimum, hessian + onto_flat, mirrored))
    return Curvature(factor, inverse, is_minimum=is_flat_minimum, is_flat=is_flat_minimum)


def _least_curvature(largest: Array) -> Array:
    """It bounds the length of a step, and keeps the matrix one that float32 can factor."""
    return 0.1 + 1e-5 * largest


class NewtonStep(NamedTuple):
    """What Newton's method learns at one point."""

    gaussian: Gaussian
    """At that point, with the curvature there."""
    energy: Array
    curvature: Curvature
    move: Array
    """To the minimum of the quadratic that has these derivatives, `[blocks, width]`."""
    decrement: Array
    """The square of that move's length in sds, `[blocks]`."""


class _Search(NamedTuple):
    best: Optimum
    move: Array
    decrement: Array
    share: Array
    """How much of the move to try next."""
    steps: Array


def damped(
    newton_step: Callable[[Gaussian], NewtonStep], start: Gaussian, limits: Limits, *, convex: bool
) -> Optimum:
    """Repeat Newton's step until it converges, and shorten any that would raise the energy."""

    def try_step(search: _Search) -> _Search:
        best = search.best
        trial = replace(best.gaussian, mean=best.gaussian.mean + search.share * search.move)
        step = newton_step(trial)

        decrement = step.decrement
        if convex:
            decrement = jnp.where(is_lost_in_rounding(step.move, trial.mean), 0, decrement)
        decrement = decrement.max()
        tolerance = limits.at(search.steps)
        factor = step.curvature.factor
        has_settled = jnp.abs(factor - identity_like(factor)).max() < tolerance / 2
        converged = step.curvature.is_minimum & has_settled & (decrement < tolerance**2)

        has_fallen = step.energy <= best.energy + 1e-6 * jnp.abs(step.energy)
        is_finite = jnp.isfinite(
            step.energy + decrement + step.move.sum() + step.gaussian.root.sum()
        )
        is_accepted = (has_fallen | (search.decrement < NEAR_THE_MODE)) & is_finite
        onward = _Search(
            best=Optimum(step.gaussian, step.energy, converged, flat=step.curvature.is_flat),
            move=step.move,
            decrement=decrement,
            share=jnp.ones(()),
            steps=search.steps + 1,
        )
        shorter = search._replace(share=search.share / BACKTRACK, steps=onward.steps)
        return where(is_accepted, onward, shorter)

    def is_unfinished(search: _Search) -> Array:
        return ~search.best.converged & (search.steps < limits.max_steps)

    first = _Search(
        best=Optimum.unknown(start),
        move=0 * start.mean,
        decrement=jnp.full((), jnp.inf, float),
        share=jnp.ones(()),
        steps=jnp.int32(0),
    )
    last = iterate(try_step, is_unfinished, first, limits)
    # Short of the mode, the move is still where a later search should begin, if it is a safe one.
    is_safe = last.best.converged | (last.decrement < 1)
    mean = last.best.gaussian.mean + jnp.where(is_safe, last.move, 0)
    return last.best._replace(gaussian=replace(last.best.gaussian, mean=mean))


def is_lost_in_rounding(move: Array, mean: Array) -> Array:
    """For each block, whether its move is too small to be taken, however many sds it is."""
    epsilon = float(jnp.finfo(mean.dtype).eps)
    return jnp.abs(move).max(-1) <= ROUNDING_STEPS * epsilon * jnp.abs(mean).max(-1)
