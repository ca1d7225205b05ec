"""A posterior in one context, as a rule sees it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr, logsumexp
from scipy.special import roots_hermitenorm

from pp_bandits.core.contracts import State
from pp_bandits.core.overrides import overrides
from pp_bandits.core.records import Context
from pp_bandits.core.trees import changed
from pp_bandits.inference.base import Inference
from pp_bandits.inference.posteriors import Posterior, weighted_moments
from pp_bandits.kernels import best, select
from pp_bandits.kernels.linalg import matmul
from pp_bandits.kernels.random import fork, normals
from pp_bandits.model.target import Target

P_BEST_DRAWS, DRAWS_FOR_CHANCES = 8192, 1024
_NOISES, _WEIGHTS = roots_hermitenorm(7)


class Belief:
    """The posterior of every arm's value in one context, as a `pb.Rule` receives it.

    An arm's value is the model's deterministic site `value` if it has one, and otherwise its mean
    reward. An unavailable arm has the value -inf in `mean` and in draws. Only the members that a
    rule reads are computed.

    Attributes:
        n_arms: The number of arms.
        t: The number of observations so far.
        available: A mask of the arms that may be chosen, `[n_arms]`.
        posterior: What the inference method returned, one of `pb.posteriors`.
        target: The model.
        x: The context as `target.values` takes it.
    """

    def __init__(
        self, method: Inference, target: Target, state: State, t: Array, shown: Context, key: Array
    ) -> None:
        self._method, self._state, self._context, self._key = method, state, shown, key
        self.posterior, self.target = method.posterior(target, state), target
        self.x = target.units.features(shown.rows) if target.units else shown.rows
        self.n_arms, self.t, self._mask = target.n_arms, t, shown.available
        self.available = shown.offered(self.n_arms)
        self._has_own_best = overrides(method, Inference, "draw_best")
        self._stretch = target.units.stretch if target.units and target.units.is_in_doubt else None

    @property
    def mean(self) -> Array:
        """Each arm's posterior mean, `[n_arms]`."""
        return self._masked(self._in_own_units(self._moments[0]))

    @property
    def sd(self) -> Array:
        """Each arm's posterior standard deviation, `[n_arms]`."""
        return self._moments[1] * self.target.units.noise if self.target.units else self._moments[1]

    @property
    def p_best(self) -> Array:
        """Each arm's probability of being the best available one, `[n_arms]`."""
        if self._has_own_best:
            arms = jax.vmap(self.draw_best)(jax.random.split(self._key, P_BEST_DRAWS))
            return jax.nn.one_hot(arms, self.n_arms).mean(0)
        if not isinstance(self._evidence, best.Curves):
            return self._shares_of_best(*self._evidence)
        if not self._stretch:
            return best.chances(self._evidence, self.available)
        chances = jax.vmap(best.chances, (0, None))(self._evidence, self.available)
        return matmul(jnp.asarray(_WEIGHTS / _WEIGHTS.sum(), float), chances)

    @property
    def log_p_best(self) -> Array:
        """The log of `p_best`, which still tells the other arms apart when one is all but sure."""
        if not self._has_own_best and self.posterior.marginals(self.target, self.x):
            logs = self._at_each_noise(lambda arms: best.log_chances(arms, self.available))
            weights = jnp.asarray(_WEIGHTS / _WEIGHTS.sum(), float)[:, None]
            return logsumexp(logs, 0, weights) if self._stretch else logs
        values, weights = self._weighted_values(DRAWS_FOR_CHANCES)
        shares = self.p_best if self._has_own_best else self._shares_of_best(values, weights)
        # Arms that no draw favours are ranked by a normal tail of their lag behind the leader.
        lag, sd = weighted_moments(values[:, shares.argmax(), None] - values, weights)
        tail = log_ndtr(-lag / sd.clip(1e-30)) - jnp.log(1e3 * len(values))
        return self._masked(jnp.logaddexp(jnp.log(shares), jnp.nan_to_num(tail, nan=-1e30)))

    @property
    def effective_draws(self) -> Array | float:
        """How many independent draws all these answers are worth; inf for a formula."""
        return self.posterior.effective_draws

    def among(self, arms: Array) -> "Belief":
        """Return the same belief about fewer arms.

        Args:
            arms: A mask of those to keep, `[n_arms]`.
        """
        return changed(self, _mask=self.available & arms, available=self.available & arms)

    def draw(self, key: Array) -> Array:
        """Return one joint draw of the arms' values, `[n_arms]`.

        Args:
            key: A JAX random key.
        """
        return self._masked(self._in_own_units(self._draw(key)))

    def draw_best(self, key: Array) -> Array:
        """Return the best arm in one joint draw. Unlike `argmax`, it breaks ties at random.

        Args:
            key: A JAX random key.
        """
        if overrides(self.posterior, Posterior, "draw_best"):
            arm = self.posterior.draw_best(self.target, self.x, key, self._mask).astype(jnp.int32)
        else:
            arm = select.any_best(self._draw(fork(key, 0)), fork(key, 1), self._mask)
        if not self._has_own_best:
            return arm
        own = jnp.asarray(self._method.draw_best(self.target, self._state, self.x, key), jnp.int32)
        return own if self._mask is None else jnp.where(self._mask[own], own, arm)

    @functools.cached_property
    def _moments(self) -> tuple[Array, Array]:
        return self._method.moments(self.target, self._state, self.x, self._key)

    @functools.cached_property
    def _evidence(self) -> best.Curves | tuple[Array, Array]:
        """For `p_best` among any arms: curves for quadrature, or else many draws of the values."""
        if self.posterior.marginals(self.target, self.x):
            return self._at_each_noise(best.curves_of)
        return self._weighted_values(max(P_BEST_DRAWS, self.target.draws_asked))

    def _at_each_noise(self, function: Callable[[Any], Any]) -> Any:
        """`function` of the arms' densities; for a noise in doubt, at a few of its values."""
        if not self._stretch:
            return function(self.posterior.marginals(self.target, self.x))
        (mean, sd), stretches = self._moments, self._stretch(jnp.asarray(_NOISES, float))
        return jax.vmap(lambda each: function(best.normal_arms(mean, sd * each)))(stretches)

    def _draw(self, key: Array) -> Array:
        return self._stretched(self.posterior.draw_values(self.target, self.x, key)[None], key)[0]

    def _weighted_values(self, n: int) -> tuple[Array, Array]:
        values, weights = self.posterior.weighted_values(self.target, self.x, self._key, n)
        return self._stretched(values, self._key), weights

    def _stretched(self, values: Array, key: Array) -> Array:
        if not self._stretch:
            return values
        mean = self.posterior.moments(self.target, self.x, self._key)[0][None]
        stretches = self._stretch(normals(fork(key, 2**31 - 1), len(values)))
        return mean + stretches[:, None] * (values - mean)

    def _shares_of_best(self, values: Array, weights: Array) -> Array:
        wins = jax.vmap(lambda each: select.is_best(each, among=self.available))(values)
        return matmul(weights / wins.sum(1, float), wins.astype(float))

    def _in_own_units(self, values: Array) -> Array:
        units = self.target.units
        return units.level(self._context.rows) + units.noise * values if units else values

    def _masked(self, values: Array) -> Array:
        return values if self._mask is None else jnp.where(self._mask, values, -jnp.inf)
