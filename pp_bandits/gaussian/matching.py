"""Find the Gaussian whose mean and curvature agree with the energy's, averaged over itself.

It is Newton's method on averages: natural-gradient steps (Khan and Rue 2023), in the coordinates
that the current Gaussian whitens. Steps shorten by themselves when they overshoot.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.gaussian.newton import ROUNDING_STEPS, Expansion, Limits, Optimum, where
from pp_bandits.kernels.linalg import factorise, matmul, matvec

SLACK = 1.0
"""How far the free energy may rise in a step. Expectation propagation does not minimise it."""


class _Point(NamedTuple):
    gaussian: Gaussian
    free_energy: Array
    gradient: Array
    excess: Array
    """The Hessian less the identity. It and the gradient are 0 at the answer."""


class _Search(NamedTuple):
    last: _Point
    trial: Optimum
    rate: Array
    turns: Array


def _inner(one: _Point, other: _Point) -> Array:
    """Fisher's inner product of two steps, for each block."""
    return (one.gradient * other.gradient).sum(-1) + (one.excess * other.excess).sum((-2, -1)) / 2


def _step(point: _Point, rate: Array) -> tuple[Gaussian, Array]:
    """The next Gaussian, and its free energy if the energy were quadratic."""
    at, identity = point.gaussian, jnp.eye(point.excess.shape[-1])[None]
    shrink = factorise(identity + rate[:, None, None] * point.excess)[1]
    shift = -rate[:, None] * matvec(shrink, matvec(shrink.mT, point.gradient))
    moved = replace(at, mean=at.mean + matvec(at.root, shift), root=matmul(at.root, shrink))
    spread = matmul(shrink, shrink.mT) + shift[:, None] * shift[..., None] - identity
    change = (point.gradient * shift).sum() + ((identity + point.excess) * spread).sum() / 2
    return moved, point.free_energy + change + at.log_determinant() - moved.log_determinant()


def match(averages: Expansion, start: Gaussian, limits: Limits) -> Optimum:
    """The result's `energy` is the free energy: the mean energy, less the log determinant."""
    epsilon = float(jnp.finfo(start.mean.dtype).eps)
    no, identity = jnp.array(False), jnp.eye(start.mean.shape[-1])[None]

    def turn(search: _Search) -> _Search:
        at, last = search.trial.gaussian, search.last
        energy, gradient, hessian = averages(at)
        point = _Point(at, energy - at.log_determinant(), gradient, hessian - identity)
        accepted = point.free_energy <= last.free_energy + SLACK + 1e-5 * jnp.abs(energy)
        accepted &= jnp.isfinite(point.free_energy + _inner(point, point).sum())
        # The share of the last step that is still to go gives the secant rule for its length.
        left = _inner(point, last) / jnp.maximum(_inner(last, last), 1e-20)
        rate = jnp.minimum(search.rate / (1 - left).clip(0.5, 4), 1)
        point, rate = where(accepted, (point, rate), (last, search.rate / 4))
        moved, free_energy = _step(point, rate)
        allowed = limits.at(search.turns)
        step = jnp.abs(matvec(at.root, gradient)).max(-1)
        rounded = step <= ROUNDING_STEPS * epsilon * jnp.abs(at.mean).max(-1)
        still = (rounded | ((gradient**2).sum(-1) < allowed**2)).all()
        settled = jnp.abs(point.excess).max() < allowed
        converged = accepted & still & settled & jnp.isfinite(free_energy)
        return _Search(point, Optimum(moved, free_energy, converged, no), rate, search.turns + 1)

    def unfinished(search: _Search) -> Array:
        # With no finite point to step back to, more turns would change nothing.
        hopeful = (search.turns == 0) | jnp.isfinite(search.last.free_energy)
        return ~search.trial.converged & (search.turns < limits.max_steps) & hopeful

    infinite = jnp.full((), jnp.inf, float)
    first = _Point(start, infinite, jnp.zeros_like(start.mean), jnp.zeros_like(start.root))
    unknown = Optimum(start, infinite, no, no)
    search = _Search(first, unknown, jnp.ones(len(start.mean)), jnp.int32(0))
    last, trial, *_ = lax.while_loop(unfinished, turn, search)
    return where(trial.converged, trial, Optimum(last.gaussian, last.free_energy, no, no))
