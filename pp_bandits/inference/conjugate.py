"""Exact posteriors, for models that turn out to have one in closed form."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core.contracts import State
from pp_bandits.core.overrides import overrides
from pp_bandits.core.records import Observation
from pp_bandits.core.trees import changed
from pp_bandits.inference.base import Inference
from pp_bandits.inference.gaussian import require_dense
from pp_bandits.inference.laplace import Laplace
from pp_bandits.inference.normal_arms import NormalInverseGamma
from pp_bandits.inference.posteriors import Betas, Posterior
from pp_bandits.model.rows import LARGEST_CHUNK, Rows, normalised, sum_chunks
from pp_bandits.model.structure import BetaArms, NormalArms
from pp_bandits.model.target import Target


class Counts(NamedTuple):
    """Integers unless they fade, since float32 stops at 2**24. The shapes are the last refit's."""

    wins: Array
    losses: Array
    alpha: Array
    beta: Array
    slot: Array
    ring: Array
    """Under a window, `2 * arm + won` of the latest rows, of which `slot` is the oldest."""

    def health(self) -> dict[str, Array]:
        return {}

    def counted(self, arm: Array, won: Array, times: int) -> "Counts":
        pulled, dtype = jnp.arange(len(self.wins), dtype=jnp.int32) == arm, self.wins.dtype
        wins, losses = (times * (pulled & each).astype(dtype) for each in (won, ~won))
        return self._replace(wins=self.wins + wins, losses=self.losses + losses)


def is_conjugate(target: Target) -> bool:
    return isinstance(target.structure, BetaArms | NormalArms) or target.structure.is_quadratic


def _by_rows(target: Target) -> Inference:
    """Where the energy is quadratic, Newton's step and the folding in of new rows are exact."""
    return Laplace() if target.structure.is_quadratic else NormalInverseGamma()


@dataclass(frozen=True)
class Conjugate(Inference):
    """The exact posterior of Beta-Bernoulli arms, normal arms, or a linear model of known noise.

    The form is proved from the model's trace, so your own model may qualify. Any other is refused.
    """

    forgets: ClassVar[bool] = True

    def specialise(self, target: Target) -> Inference:
        if isinstance(target.structure, BetaArms):
            return changed(self, needs_rows=overrides(self, Conjugate, "extend"))
        require_dense(target)
        if not is_conjugate(target):
            raise ValueError(
                "Conjugate needs Bernoulli arms with one Beta probability each, normal arms like "
                "pb.models.Normal's, or a linear model with a Gaussian prior and known noise; for "
                "this model use Laplace or NUTS"
            )
        return self

    def lanes(self, target: Target) -> int:
        return 1024 if isinstance(target.structure, BetaArms) else _by_rows(target).lanes(target)

    def path(self, target: Target) -> str:
        if isinstance(target.structure, NormalArms):
            return "conjugate-normal"
        return "conjugate-gaussian" if target.structure.is_quadratic else "conjugate-beta"

    def init(self, target: Target, key: Array) -> State:
        Conjugate.specialise(self, target)
        if not isinstance(target.structure, BetaArms):
            return _by_rows(target).init(target, key)
        none = jnp.zeros(target.n_arms, float if target.discount else jnp.int32)
        ring = jnp.full(target.window or 0, -1, jnp.int32)
        alpha, beta = _prior(target)
        return Counts(none, none, alpha, beta, jnp.int32(0), ring)

    def update(self, target: Target, state: State, observation: Observation) -> State:
        if not isinstance(state, Counts):
            return state
        arm, won, slot = observation.arm.astype(jnp.int32), observation.reward > 0, state.slot
        if discount := target.discount:
            state = state._replace(wins=discount * state.wins, losses=discount * state.losses)
        if target.window:
            ring = lax.dynamic_update_index_in_dim(state.ring, 2 * arm + jnp.int32(won), slot, 0)
            state = state.counted(state.ring[slot] // 2, state.ring[slot] % 2 == 1, -1)
            state = state._replace(slot=(slot + 1) % target.window, ring=ring)
        return state.counted(arm, won, 1)

    def refit(self, target: Target, state: State, rows: Rows, key: Array) -> State:
        if not isinstance(state, Counts):
            return _by_rows(target).refit(target, state, rows, key)
        if not len(rows.arm):
            return _with_shapes(target, state, state.wins, state.losses)

        def outcomes(chunk: Rows, weight: Array) -> Array:
            code = chunk.arm + target.n_arms * (chunk.reward <= 0).astype(jnp.int32)
            is_own = code[None] == jnp.arange(2 * target.n_arms, dtype=jnp.int32)[:, None]
            return jnp.where(is_own, weight[None], 0).sum(1).reshape(2, -1)

        counts = sum_chunks(outcomes, normalised(rows), 0, LARGEST_CHUNK)
        return _with_shapes(target, state, *counts)

    def extend(self, target: Target, state: State, rows: Rows, first: Array, key: Array) -> State:
        if not isinstance(state, Counts):
            return _by_rows(target).extend(target, state, rows, first, key)
        return _with_shapes(target, state, state.wins, state.losses)

    def draw(self, target: Target, state: State, key: Array) -> Array:
        return Conjugate.posterior(self, target, state).draw(key)

    def posterior(self, target: Target, state: State) -> Posterior:
        if not isinstance(state, Counts):
            return _by_rows(target).posterior(target, state)
        are_small = cast(BetaArms, target.structure).has_small_shapes
        return Betas(state.alpha, state.beta, least=0 if are_small else 1)

    def health(self, state: State) -> dict[str, Array]:
        return dict(state.health())


def _with_shapes(target: Target, state: Counts, wins: Array, losses: Array) -> Counts:
    alpha, beta = _prior(target)
    return state._replace(alpha=wins.astype(float) + alpha, beta=losses.astype(float) + beta)


def _prior(target: Target) -> Array:
    return jnp.asarray(cast(BetaArms, target.structure).shapes)
