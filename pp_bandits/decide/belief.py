"""A posterior in one context, as a rule sees it. Only what the rule asks for is computed."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr

from pp_bandits.core.contracts import State
from pp_bandits.core.records import Context
from pp_bandits.core.settings import changed
from pp_bandits.inference.base import Inference
from pp_bandits.kernels import best, select
from pp_bandits.kernels.random import fork
from pp_bandits.model.target import Target

P_BEST_DRAWS, LOG_P_BEST_DRAWS = 8192, 1024


class PosteriorBelief:
    def __init__(
        self,
        method: Inference,
        target: Target,
        state: State,
        t: Array,
        context: Context,
        key: Array,
        draws: int = P_BEST_DRAWS,
    ) -> None:
        self._method, self._target, self._state, self._key = method, target, state, key
        self._x, self._mask = context.rows, context.available
        self._p_best: Array | None = None
        self._n_draws = draws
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

    @property
    def log_p_best(self) -> Array:
        if self._marginals:
            return best.log_chances(self._marginals, self.available)
        values = self._draws(LOG_P_BEST_DRAWS)
        shares = _shares_of_best(values, self.available)
        # Arms that no draw favours are ranked by a normal tail of their lag behind the leader.
        lag = values[:, shares.argmax(), None] - values
        tail = log_ndtr(-lag.mean(0) / lag.std(0).clip(1e-30)) - jnp.log(1e3 * LOG_P_BEST_DRAWS)
        return self._masked(jnp.logaddexp(jnp.log(shares), jnp.nan_to_num(tail, nan=-1e30)))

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
        return _shares_of_best(self.evidence_of_best, arms)

    @functools.cached_property
    def evidence_of_best(self) -> best.Curves | Array:
        """Curves for quadrature where the method has them, else many draws of the values."""
        return best.curves_of(self._marginals) if self._marginals else self._draws(self._n_draws)

    @functools.cached_property
    def _marginals(self) -> best.Marginals | None:
        return self._method._marginals(self._target, self._state, self._x)

    @functools.cached_property
    def _moments(self) -> tuple[Array, Array]:
        return self._method.moments(self._target, self._state, self._x, self._key)

    def _draws(self, n: int) -> Array:
        return jax.vmap(lambda i: self._values(fork(self._key, i)))(jnp.arange(n))

    def _values(self, key: Array) -> Array:
        return self._method._draw_values(self._target, self._state, self._x, key)

    def _masked(self, values: Array) -> Array:
        return values if self._mask is None else jnp.where(self._mask, values, -jnp.inf)


def _shares_of_best(draws: Array, arms: Array) -> Array:
    wins = jax.vmap(lambda values: select.is_best(values, among=arms))(draws).astype(float)
    return (wins / wins.sum(1, keepdims=True)).mean(0)
