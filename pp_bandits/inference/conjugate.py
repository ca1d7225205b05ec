"""Exact posteriors, for models that turn out to have one in closed form."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core.contracts import State
from pp_bandits.core.records import Observation
from pp_bandits.core.settings import pytree
from pp_bandits.gaussian import families
from pp_bandits.inference.base import Inference
from pp_bandits.inference.laplace import Laplace
from pp_bandits.kernels import best
from pp_bandits.kernels.beta import beta_logits
from pp_bandits.model.glm import GLM
from pp_bandits.model.rows import Rows
from pp_bandits.model.structure import BetaArms
from pp_bandits.model.target import Target


@pytree()
@dataclass(frozen=True)
class Conjugate(Inference):
    """The exact posterior of Beta-Bernoulli arms, or of a linear model with known noise.

    The form is proved from the model's trace, so your own model may qualify. Any other is refused.
    """

    def specialise(self, target: Target) -> Inference:
        structure = target.structure
        if isinstance(structure, BetaArms):
            return _BetaCounts()
        exact = _LinearGaussian().specialise(target)
        if isinstance(structure, GLM) and structure.family is families.normal:
            return exact
        raise ValueError(
            "Conjugate needs Bernoulli arms with one Beta probability each, or a linear model "
            "with a Gaussian prior and known noise; for this model use Laplace or NUTS"
        )

    def init(self, target: Target, key: Array) -> State:
        return self.specialise(target).init(target, key)

    def update(self, target: Target, state: State, observation: Observation) -> State:
        return self.specialise(target).update(target, state, observation)

    def refit(self, target: Target, state: State, rows: Rows, key: Array) -> State:
        return self.specialise(target).refit(target, state, rows, key)

    def draw(self, target: Target, state: State, key: Array) -> Array:
        return self.specialise(target).draw(target, state, key)


@pytree()
class _LinearGaussian(Laplace):
    """The energy is quadratic, so Newton's step and the folding in of new rows are both exact."""

    def path(self, target: Target) -> str:
        return "conjugate-gaussian"


class _Counts(NamedTuple):
    """Integers, since float32 stops counting at 2**24. Draws use the counts of the last refit."""

    wins: Array
    losses: Array
    alpha: Array
    beta: Array
    recent: Any = None


@pytree()
class _BetaCounts(Inference):
    needs_rows: ClassVar[bool] = False

    def lanes(self, target: Target) -> int:
        return 1024

    def path(self, target: Target) -> str:
        return "conjugate-beta"

    def init(self, target: Target, key: Array) -> _Counts:
        none = jnp.zeros(target.n_arms, jnp.int32)
        return _Counts(none, none, *jnp.asarray(_shapes(target)))

    def update(self, target: Target, state: _Counts, observation: Observation) -> _Counts:
        return _counted(state, observation.arm, observation.reward > 0, 1)

    def refit(self, target: Target, state: _Counts, rows: Rows, key: Array) -> _Counts:
        alpha, beta = _shapes(target)
        return state._replace(
            alpha=state.wins.astype(float) + alpha, beta=state.losses.astype(float) + beta
        )

    def draw(self, target: Target, state: _Counts, key: Array) -> Array:
        return _logits(target, state, key)

    def draw_best(self, target: Target, state: _Counts, x: Array, key: Array) -> Array:
        return _logits(target, state, key, order_only=True).argmax()

    def _draw_best_among(
        self, arms: Array, target: Target, state: _Counts, x: Array, key: Array
    ) -> Array:
        return jnp.where(arms, _logits(target, state, key, order_only=True), -jnp.inf).argmax()

    def _marginals(self, target: Target, state: _Counts, x: Array) -> best.Marginals:
        return best.beta_arms(state.alpha, state.beta)

    def _forgetting(self, discount: Any, kept: Any, room: int) -> Inference:
        return _WindowCounts(kept, room) if discount is None else _FadingCounts(discount)

    def moments(self, target: Target, state: _Counts, x: Array, key: Array) -> tuple[Array, Array]:
        total = state.alpha + state.beta
        return state.alpha / total, jnp.sqrt(state.alpha / total * state.beta / total / (total + 1))


@pytree("discount")
@dataclass(frozen=True)
class _FadingCounts(_BetaCounts):
    discount: Any

    def init(self, target: Target, key: Array) -> _Counts:
        none = jnp.zeros(target.n_arms)
        return super().init(target, key)._replace(wins=none, losses=none)

    def update(self, target: Target, state: _Counts, observation: Observation) -> _Counts:
        faded = state._replace(wins=self.discount * state.wins, losses=self.discount * state.losses)
        return super().update(target, faded, observation)


@pytree("window")
@dataclass(frozen=True)
class _WindowCounts(_BetaCounts):
    """`recent` is the next slot in a ring of the latest rows, and that ring of `2 * arm + won`."""

    window: Any
    room: int

    def init(self, target: Target, key: Array) -> _Counts:
        recent = jnp.zeros((), jnp.int32), jnp.full(self.room, -1, jnp.int32)
        return super().init(target, key)._replace(recent=recent)

    def update(self, target: Target, state: _Counts, observation: Observation) -> _Counts:
        slot, ring = state.recent
        state = _counted(state, ring[slot] // 2, ring[slot] % 2 == 1, -1)
        code = 2 * observation.arm.astype(jnp.int32) + (observation.reward > 0).astype(jnp.int32)
        recent = (slot + 1) % self.window, lax.dynamic_update_index_in_dim(ring, code, slot, 0)
        return super().update(target, state._replace(recent=recent), observation)


def _counted(state: _Counts, arm: Array, won: Array, times: int) -> _Counts:
    pulled, dtype = jnp.arange(len(state.wins), dtype=jnp.int32) == arm, state.wins.dtype
    return state._replace(
        wins=state.wins + times * (pulled & won).astype(dtype),
        losses=state.losses + times * (pulled & ~won).astype(dtype),
    )


def _logits(target: Target, state: _Counts, key: Array, order_only: bool = False) -> Array:
    draw = functools.partial(beta_logits, key, state.alpha, state.beta, order_only=order_only)
    return lax.cond(
        _shapes(target).min() < 1, lambda: draw(small_shapes=True), lambda: draw(small_shapes=False)
    )


def _shapes(target: Target) -> Array:
    return cast(BetaArms, target.structure).shapes
