"""A Gaussian while that is near the posterior, and particles while it is not.

Whenever the rows have grown by half, the true log density is read on either side of the mean. A
wall on one side or a long tail on the other, such as an arm with no success has, shows there. Mean
and sd cannot show it, and yet it decides how often a rule goes back to the arm.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.inference import smc
from pp_bandits.inference.base import Inference, total_counts
from pp_bandits.inference.gaussian import GaussianMethod
from pp_bandits.inference.populations import SMCState
from pp_bandits.inference.posterior import Posterior
from pp_bandits.inference.schedule import GaussianState, has_grown
from pp_bandits.inference.smc import SMC
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels.linalg import invert_upper, matmul
from pp_bandits.kernels.lockstep import when
from pp_bandits.kernels.random import fork
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target

Answer = TypeVar("Answer")

REACH = 3.5
"""How far from the mean the density is read, in sds."""
MOST_LOPSIDED = 2.0
"""How many times as far the log density may fall on one side as on the other."""
WIDEST = 40
"""The most parameters in a block for which particles are worth their cost."""
_PARTICLES_STREAM = np.iinfo(np.int32).max - 2
"""Far from any stream that the Gaussian method takes from the same key."""


class GuardedState(NamedTuple):
    gaussian: GaussianState
    particles: SMCState
    is_lopsided: Array
    rows_at_check: Array

    def health(self) -> dict[str, Array]:
        return total_counts(self.gaussian.health(), self.particles.health())


@dataclass(frozen=True)
class Guarded(Inference):
    method: GaussianMethod

    def lanes(self, target: Target) -> int:
        return 1

    def path(self, target: Target) -> str:
        return f"{self.method.path(target)} or {SMC().path(target)}"

    def init(self, target: Target, key: Array) -> GuardedState:
        return GuardedState(
            gaussian=self.method.init(target, key),
            particles=SMC().init(target, key),
            is_lopsided=jnp.array(False),
            rows_at_check=jnp.zeros((), jnp.int32),
        )

    def refit(self, target: Target, state: GuardedState, rows: Rows, key: Array) -> GuardedState:
        whole = replace(target, discount=None, window=None)
        return self.extend(whole, state, rows, jnp.int32(0), key)

    def extend(
        self, target: Target, state: GuardedState, rows: Rows, first: Array, key: Array
    ) -> GuardedState:
        fitted = self.method.extend(target, state.gaussian, rows, first, key)
        kept = target.remembered(rows)
        # Under forgetting the rows do not grow, but are replaced.
        since = rows.count - state.rows_at_check
        is_due = (first == 0) | has_grown(kept.count, kept.count - since, 2)

        def check() -> Array:
            return ~(lopsidedness(target, fitted.gaussian, kept) < MOST_LOPSIDED)

        is_lopsided = lax.cond(is_due, check, lambda: state.is_lopsided)

        def advance(particles: SMCState) -> SMCState:
            return smc.advance(
                target,
                particles,
                rows,
                first,
                fork(key, _PARTICLES_STREAM),
                threshold=smc.threshold_in_a_loop(target, particles.n_particles),
                is_wanted=is_lopsided,
            )

        # Particles that miss these rows must start afresh when they are next needed.
        particles = state.particles._replace(is_current=state.particles.is_current & is_lopsided)
        return GuardedState(
            gaussian=fitted,
            particles=when(is_lopsided, advance, particles),
            is_lopsided=is_lopsided,
            rows_at_check=jnp.where(is_due, rows.count, state.rows_at_check),
        )

    def draw(self, target: Target, state: GuardedState, key: Array) -> Array:
        return self.posterior(target, state).draw(key)

    def posterior(self, target: Target, state: GuardedState) -> Posterior:
        return ParticlesOrGaussian(
            uses_particles=state.is_lopsided,
            particles=SMC().posterior(target, state.particles),
            gaussian=self.method.posterior(target, state.gaussian),
        )


@kernel()
def lopsidedness(target: Target, gaussian: Gaussian, rows: Rows) -> Array:
    """The worst ratio of the two falls: along each axis, and the way that the rows have pushed."""

    def of_block(of_each: tuple[Array, Gaussian, Array]) -> Array:
        block, fit, prior_mean = of_each
        pushed = matmul(invert_upper(fit.root), fit.mean - prior_mean)
        pushed /= jnp.sqrt((pushed**2).sum()) + 1e-30
        axes = REACH * jnp.column_stack([fit.root, matmul(fit.root, pushed)])
        # The mean comes first, then one side of every axis, then the other.
        points = fit.mean[:, None] + jnp.hstack([jnp.zeros((len(axes), 1)), axes, -axes])
        log_density = target.block_log_prior(block, points)
        log_density += target.block_log_likelihood(block, points, rows)
        falls = (log_density[0] - log_density[1:]).reshape(2, -1).clip(0) + 1e-3
        return (falls.max(0) / falls.min(0)).max()

    blocks = jnp.arange(len(gaussian.mean), dtype=jnp.int32)
    return lax.map(of_block, (blocks, gaussian, jnp.asarray(target.structure.prior.mean))).max()


@dataclass(kw_only=True)
class ParticlesOrGaussian(Posterior):
    uses_particles: Array
    particles: Posterior
    gaussian: Posterior

    def draw(self, key: Array) -> Array:
        return self._ask(lambda posterior: posterior.draw(key))

    def theta_mean(self, key: Array) -> Array:
        return self._ask(lambda posterior: posterior.theta_mean(key))

    def draw_values(self, target: Target, x: Array, key: Array) -> Array:
        return self._ask(lambda posterior: posterior.draw_values(target, x, key))

    def moments(self, target: Target, x: Array, key: Array) -> tuple[Array, Array]:
        return self._ask(lambda posterior: posterior.moments(target, x, key))

    @property
    def effective_draws(self) -> Array:
        return jnp.where(self.uses_particles, self.particles.effective_draws, jnp.inf)

    def _ask(self, question: Callable[[Posterior], Answer]) -> Answer:
        return lax.cond(
            self.uses_particles, lambda: question(self.particles), lambda: question(self.gaussian)
        )
