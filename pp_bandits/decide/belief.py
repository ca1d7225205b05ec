"""A posterior in one context, as a rule sees it. Only what the rule asks for is computed."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.core.contracts import State
from pp_bandits.core.records import Context
from pp_bandits.core.settings import changed
from pp_bandits.inference.base import Inference
from pp_bandits.kernels import best, select
from pp_bandits.kernels.random import fork
from pp_bandits.model.target import Target

P_BEST_DRAWS = 8192


class PosteriorBelief:
    def __init__(
        self,
        method: Inference,
        target: Target,
        state: State,
        t: Array,
        context: Context,
        key: Array,
    ) -> None:
        self._method, self._target, self._state, self._key = method, target, state, key
        self._x, self._mask = context.rows, context.available
        self._p_best: Array | None = None
        self.n_arms, self.t = target.n_arms, t
        self.available = context.offered(self.n_arms)

    @property
    def mean(self) -> Array:
        return self._masked(self._moments[0])

    @property
    def sd(self) -> Array:
        return self._moments[1]

    @property
    def p_best(self) -> Array:
        return self.p_best_among(self.available) if self._p_best is None else self._p_best

    def restricted(self, arms: Array, p_best: Array) -> "PosteriorBelief":
        """The same belief about fewer arms, whose chances are already known."""
        return changed(self, _mask=arms, available=arms, _p_best=p_best)

    def draw(self, key: Array) -> Array:
        return self._masked(self._values(key))

    def draw_best(self, key: Array) -> Array:
        arguments = self._target, self._state, self._x, key
        if self._mask is None:
            return self._method.draw_best(*arguments).astype(jnp.int32)
        return self._method._draw_best_among(self._mask, *arguments).astype(jnp.int32)

    def p_best_among(self, arms: Array) -> Array:
        if isinstance(self.evidence_of_best, best.Curves):
            return best.chances(self.evidence_of_best, arms)
        wins = jax.vmap(lambda values: select.is_best(values, among=arms))(self.evidence_of_best)
        wins = wins.astype(float)
        return (wins / wins.sum(1, keepdims=True)).mean(0)

    @functools.cached_property
    def evidence_of_best(self) -> best.Curves | Array:
        """Curves for quadrature where the method has them, else many draws of the values."""
        if curves := self._method._curves(self._target, self._state, self._x):
            return curves
        return jax.vmap(lambda i: self._values(fork(self._key, i)))(jnp.arange(P_BEST_DRAWS))

    @functools.cached_property
    def _moments(self) -> tuple[Array, Array]:
        return self._method.moments(self._target, self._state, self._x, self._key)

    def _values(self, key: Array) -> Array:
        return self._method._draw_values(self._target, self._state, self._x, key)

    def _masked(self, values: Array) -> Array:
        return values if self._mask is None else jnp.where(self._mask, values, -jnp.inf)
