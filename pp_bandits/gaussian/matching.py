"""Iterate an update of a Gaussian to its fixed point, at a rate that shortens when it overshoots.

Variational inference and expectation propagation each supply the update. At the fixed point, the
whitened gradient is 0 and the whitened Hessian is the identity.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pp_bandits.gaussian.blocks import Derivatives, Expansion, Gaussian, identity_like
from pp_bandits.gaussian.newton import (
    BACKTRACK,
    Limits,
    Optimum,
    is_lost_in_rounding,
    iterate,
    where,
)
from pp_bandits.kernels.linalg import matmul, matvec

SLACK = 1.0
"""How far the free energy may rise in a step. Expectation propagation does not minimise it."""

Update = Callable[[Derivatives, Array], Gaussian]
"""From the derivatives and each block's rate: the next Gaussian, in the last one's `z`."""


class _Point(NamedTuple):
    gaussian: Gaussian
    free_energy: Array
    derivatives: Derivatives

    @property
    def excess(self) -> Array:
        """The Hessian less the identity."""
        return self.derivatives.hessian - identity_like(self.derivatives.hessian)


class _Search(NamedTuple):
    last: _Point
    """The last point that was accepted."""
    trial: Optimum
    rate: Array
    steps: Array


def fixed_point(expansion: Expansion, update: Update, start: Gaussian, limits: Limits) -> Optimum:
    """The result's `energy` is the free energy: the mean energy, less the log determinant."""

    def try_step(search: _Search) -> _Search:
        at = search.trial.gaussian
        last = search.last
        derivatives = expansion(at)
        point = _Point(at, derivatives.energy - at.log_determinant(), derivatives)
        highest = last.free_energy + SLACK + 1e-5 * jnp.abs(derivatives.energy)
        is_finite = jnp.isfinite(point.free_energy + _inner_product(point, point).sum())
        is_accepted = (point.free_energy <= highest) & is_finite

        # The share of the last step that is still to go gives the secant rule for its length.
        to_go = _inner_product(point, last) / jnp.maximum(_inner_product(last, last), 1e-20)
        secant_rate = jnp.minimum(search.rate / (1 - to_go).clip(0.5, 4), 1)
        rate = jnp.where(is_accepted, secant_rate, search.rate / BACKTRACK)
        accepted = where(is_accepted, point, last)

        in_z = update(accepted.derivatives, rate)
        free_energy = _predicted_free_energy(accepted, in_z)
        converged = is_accepted & _is_fixed(point, limits.at(search.steps))
        trial = Optimum(
            gaussian=accepted.gaussian.unwhitened(in_z),
            energy=free_energy,
            converged=converged & jnp.isfinite(free_energy),
            flat=jnp.array(False),
        )
        return _Search(last=accepted, trial=trial, rate=rate, steps=search.steps + 1)

    def is_unfinished(search: _Search) -> Array:
        # With no finite point to step back to, more steps would change nothing.
        is_hopeful = (search.steps == 0) | jnp.isfinite(search.last.free_energy)
        return ~search.trial.converged & (search.steps < limits.max_steps) & is_hopeful

    unknown = Optimum.unknown(start)
    no_pull = Derivatives(
        energy=unknown.energy,
        gradient=jnp.zeros_like(start.mean),
        hessian=jnp.broadcast_to(identity_like(start.root), start.root.shape),
    )
    first = _Search(
        last=_Point(start, unknown.energy, no_pull),
        trial=unknown,
        rate=jnp.ones(len(start.mean)),
        steps=jnp.int32(0),
    )
    end = iterate(try_step, is_unfinished, first, limits)
    unconverged = unknown._replace(gaussian=end.last.gaussian, energy=end.last.free_energy)
    return where(end.trial.converged, end.trial, unconverged)


def _is_fixed(point: _Point, tolerance: Array) -> Array:
    gradient = point.derivatives.gradient
    is_rounded = is_lost_in_rounding(matvec(point.gaussian.root, gradient), point.gaussian.mean)
    is_still = is_rounded | ((gradient**2).sum(-1) < tolerance**2)
    return is_still.all() & (jnp.abs(point.excess).max() < tolerance)


def _inner_product(one: _Point, other: _Point) -> Array:
    """Fisher's, of the steps from two points, for each block."""
    of_means = (one.derivatives.gradient * other.derivatives.gradient).sum(-1)
    return of_means + (one.excess * other.excess).sum((-2, -1)) / 2


def _predicted_free_energy(point: _Point, in_z: Gaussian) -> Array:
    """After a step to `in_z`, if the energy were quadratic."""
    _, gradient, hessian = point.derivatives
    second_moment = matmul(in_z.root, in_z.root.mT) + in_z.mean[:, None] * in_z.mean[..., None]
    growth = second_moment - identity_like(hessian)
    change = (gradient * in_z.mean).sum() + (hessian * growth).sum() / 2
    return point.free_energy + change - in_z.log_determinant()
