"""A posterior in one context, as a rule sees it. Only what the rule asks for is computed."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr

from pp_bandits.core.contracts import Rule, State
from pp_bandits.core.records import Context
from pp_bandits.core.settings import changed
from pp_bandits.inference.base import Inference
from pp_bandits.kernels import best, select
from pp_bandits.kernels.random import fork, key_shape
from pp_bandits.model.target import Target
from pp_bandits.model.units import Units

P_BEST_DRAWS = 8192
DRAWS_FOR_MOMENTS, DRAWS_FOR_CHANCES = 128, 1024
"""Enough to put a mean within about 0.1 sd, and a few arms' chances within about 2% in all."""


class PosteriorBelief:
    def __init__(
        self,
        method: Inference,
        target: Target,
        state: State,
        t: Array,
        context: Context,
        key: Array,
        units: Units | None,
        draws: int,
    ) -> None:
        self._method, self._target, self._state, self._key = method, target, state, key
        self._units, self._rows, self._mask = units, context.rows, context.available
        self._x = units.features(self._rows) if units else self._rows
        self._p_best: Array | None = None
        self._n_draws = max(P_BEST_DRAWS, draws)
        self.n_arms, self.t = target.n_arms, t
        self.available = context.offered(self.n_arms)

    @property
    def mean(self) -> Array:
        return self._masked(self._in_own_units(self._moments[0]))

    @property
    def sd(self) -> Array:
        return self._moments[1] * (self._units.noise if self._units else 1)

    @property
    def p_best(self) -> Array:
        return self.p_best_among(self.available) if self._p_best is None else self._p_best

    @property
    def log_p_best(self) -> Array:
        if self._marginals:
            return best.log_chances(self._marginals, self.available)
        values = self._draws(DRAWS_FOR_CHANCES)
        shares = _shares_of_best(values, self.available)
        # Arms that no draw favours are ranked by a normal tail of their lag behind the leader.
        lag = values[:, shares.argmax(), None] - values
        tail = log_ndtr(-lag.mean(0) / lag.std(0).clip(1e-30)) - jnp.log(1e3 * len(values))
        return self._masked(jnp.logaddexp(jnp.log(shares), jnp.nan_to_num(tail, nan=-1e30)))

    def restricted(self, arms: Array, p_best: Array) -> "PosteriorBelief":
        """The same belief about fewer arms, whose chances are already known."""
        return changed(self, _mask=arms, available=arms, _p_best=p_best)

    def draw(self, key: Array) -> Array:
        return self._masked(self._in_own_units(self._values(key)))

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

    def _in_own_units(self, values: Array) -> Array:
        return self._units.level(self._rows) + self._units.noise * values if self._units else values

    def _masked(self, values: Array) -> Array:
        return values if self._mask is None else jnp.where(self._mask, values, -jnp.inf)


def draws_read_by(rule: Rule, n_arms: int) -> int:
    """How many different draws a posterior needs for what this rule reads of it."""
    reads: list[str] = []

    class Blank:
        def __getattr__(self, name: str) -> Any:
            reads.append(name)
            even = jnp.full(n_arms, 1 / n_arms, float)
            known = {"n_arms": n_arms, "t": jnp.int32(0), "available": even > 0}
            drawn = {"draw": lambda key: even, "draw_best": lambda key: jnp.int32(0)}
            return (known | drawn).get(name, even)

    belief: Any = Blank()
    jax.eval_shape(lambda key: rule.choose(belief, key), key_shape())
    asked = [name for name in reads if name not in ("n_arms", "t", "available")]
    if asked == ["draw_best"]:
        return 1
    return DRAWS_FOR_MOMENTS if {*asked} <= {"mean", "sd", "draw"} else DRAWS_FOR_CHANCES


def _shares_of_best(draws: Array, arms: Array) -> Array:
    wins = jax.vmap(lambda values: select.is_best(values, among=arms))(draws).astype(float)
    return (wins / wins.sum(1, keepdims=True)).mean(0)
