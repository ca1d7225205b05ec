"""A Gaussian while that is near the posterior, and particles while it is not.

Whenever the rows have grown by half, the true log density is read on either side of the mean. A
wall on one side or a long tail on the other, such as an arm with no success has, shows there. Mean
and sd cannot show it, and yet it decides how often a rule goes back to the arm.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.inference.base import Inference, total_counts
from pp_bandits.inference.gaussian import GaussianMethod
from pp_bandits.inference.posterior import Posterior
from pp_bandits.inference.schedule import GaussianState, has_grown
from pp_bandits.inference.smc import SMC, SMCState
from pp_bandits.kernels.linalg import invert_upper, matmul
from pp_bandits.kernels.lockstep import when
from pp_bandits.kernels.random import fork
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target

REACH, MOST_LOPSIDED = 3.5, 2.0
"""In sds; and how many times as far the log density may fall on one side as on the other."""
WIDEST = 40
"""The most parameters in a block for which particles are worth their cost."""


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
        both = self.method.init(target, key), SMC().init(target, key)
        return GuardedState(*both, jnp.array(False), jnp.zeros((), jnp.int32))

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
            return SMC().extend(target, particles, rows, first, fork(key, 2**31 - 3))

        idle = state.particles._replace(is_current=state.particles.is_current & is_lopsided)
        checked = jnp.where(is_due, rows.count, state.rows_at_check)
        return GuardedState(fitted, when(is_lopsided, advance, idle), is_lopsided, checked)

    def draw(self, target: Target, state: GuardedState, key: Array) -> Array:
        return self.posterior(target, state).draw(key)

    def posterior(self, target: Target, state: GuardedState) -> Posterior:
        particles = SMC().posterior(target, state.particles)
        return _Either(state.is_lopsided, particles, self.method.posterior(target, state.gaussian))


def lopsidedness(target: Target, gaussian: Gaussian, rows: Rows) -> Array:
    """The worst ratio of the two falls: along each axis, and the way that the rows have pushed."""

    def of_block(both: tuple[Array, Gaussian, Array]) -> Array:
        block, own, prior_mean = both
        pushed = matmul(invert_upper(own.root), own.mean - prior_mean)
        pushed /= jnp.sqrt((pushed**2).sum()) + 1e-30
        axes = REACH * jnp.column_stack([own.root, matmul(own.root, pushed)])
        points = own.mean[:, None] + jnp.hstack([jnp.zeros((len(axes), 1)), axes, -axes])
        density = target.block_log_prior(block, points)
        density += target.block_log_likelihood(block, points, rows)
        falls = (density[0] - density[1:]).reshape(2, -1).clip(0) + 1e-3
        return (falls.max(0) / falls.min(0)).max()

    blocks = jnp.arange(len(gaussian.mean), dtype=jnp.int32)
    return lax.map(of_block, (blocks, gaussian, jnp.asarray(target.structure.prior.mean))).max()


@dataclass
class _Either(Posterior):
    condition: Array
    if_true: Posterior
    if_false: Posterior

    def _ask(self, name: str, *arguments: Any) -> Any:
        sides = getattr(self.if_true, name), getattr(self.if_false, name)
        return lax.cond(self.condition, *(functools.partial(f, *arguments) for f in sides))

    def draw(self, key: Array) -> Array:
        return self._ask("draw", key)

    def draw_values(self, target: Target, x: Array, key: Array) -> Array:
        return self._ask("draw_values", target, x, key)

    def moments(self, target: Target, x: Array, key: Array) -> tuple[Array, Array]:
        return self._ask("moments", target, x, key)

    @property
    def effective_draws(self) -> Array:
        return jnp.where(self.condition, self.if_true.effective_draws, jnp.inf)
