"""Exact posteriors, for models that turn out to have one in closed form."""

import functools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core.contracts import State
from pp_bandits.core.records import Observation
from pp_bandits.core.settings import pytree
from pp_bandits.gaussian import families
from pp_bandits.inference.base import Inference
from pp_bandits.inference.laplace import Laplace
from pp_bandits.kernels.beta import beta_logits
from pp_bandits.model.rows import Rows
from pp_bandits.model.structure import GLM, BetaArms
from pp_bandits.model.target import Target


@pytree()
@dataclass(frozen=True)
class Conjugate(Inference):
    """The exact posterior of Beta-Bernoulli arms, or of a linear model with known noise."""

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
        pulled, won = (
            jnp.arange(target.n_arms, dtype=jnp.int32) == observation.arm,
            observation.reward > 0,
        )
        return state._replace(
            wins=state.wins + (pulled & won).astype(jnp.int32),
            losses=state.losses + (pulled & ~won).astype(jnp.int32),
        )

    def refit(self, target: Target, state: _Counts, rows: Rows, key: Array) -> _Counts:
        alpha, beta = _shapes(target)
        return state._replace(
            alpha=state.wins.astype(float) + alpha, beta=state.losses.astype(float) + beta
        )

    def draw(self, target: Target, state: _Counts, key: Array) -> Array:
        draw = functools.partial(beta_logits, key, state.alpha, state.beta)
        return lax.cond(
            _shapes(target).min() < 1,
            lambda: draw(small_shapes=True),
            lambda: draw(small_shapes=False),
        )

    def draw_best(self, target: Target, state: _Counts, x: Array, key: Array) -> Array:
        return self.draw(target, state, key).argmax()

    def moments(self, target: Target, state: _Counts, x: Array, key: Array) -> tuple[Array, Array]:
        total = state.alpha + state.beta
        return state.alpha / total, jnp.sqrt(state.alpha / total * state.beta / total / (total + 1))


def _shapes(target: Target) -> Array:
    return cast(BetaArms, target.structure).shapes
