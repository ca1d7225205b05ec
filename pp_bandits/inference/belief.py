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
from pp_bandits.inference import shares
from pp_bandits.inference.base import Inference
from pp_bandits.inference.posteriors import DRAWS_FOR_CHANCES, Gaussian, Posterior, weighted_moments
from pp_bandits.kernels import best, select, tails
from pp_bandits.kernels.linalg import matmul
from pp_bandits.kernels.random import fork, normals
from pp_bandits.model.target import Target

P_BEST_DRAWS = 8192
_NOISES, _WEIGHTS = roots_hermitenorm(7)
_WEIGHTS /= _WEIGHTS.sum()


class Belief:
    """The posterior of every arm's value in one context, as a `pb.Rule` receives it.

    An arm's value is the model's deterministic site `value` if it has one, and otherwise its mean
    reward. An unavailable arm has the value -inf in `mean` and in draws. Only the members that a
    rule reads are computed: by formula or quadrature where the arms are independent and have a
    density, and otherwise from draws.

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
        self._unit = target.units.noise if target.units else 1.0
        self._most_draws = max(P_BEST_DRAWS, target.draws_asked)

    @property
    def mean(self) -> Array:
        """Each arm's posterior mean, `[n_arms]`."""
        return self._masked(self._in_own_units(self._moments[0]))

    @property
    def sd(self) -> Array:
        """Each arm's posterior standard deviation, `[n_arms]`."""
        return self._moments[1] * self._unit

    @property
    def p_best(self) -> Array:
        """Each arm's probability of being the best available one, `[n_arms]`."""
        if self._has_own_best:
            arms = jax.vmap(self.draw_best)(jax.random.split(self._key, P_BEST_DRAWS))
            return jax.nn.one_hot(arms, self.n_arms).mean(0)
        if not isinstance(self._evidence, best.Curves):
            return shares.wins(*self._evidence, self.available).sum(0)
        if not self._stretch:
            return best.chances(self._evidence, self.available)
        chances = jax.vmap(best.chances, (0, None))(self._evidence, self.available)
        return _over_noises(chances)

    @property
    def log_p_best(self) -> Array:
        """The log of `p_best`, which still tells the other arms apart when one is all but sure."""
        if not self._has_own_best and self.posterior.marginals(self.target, self.x):
            logs = self._at_each_noise(lambda arms: best.log_chances(arms, self.available))
            weights = jnp.asarray(_WEIGHTS, float)[:, None]
            return logsumexp(logs, 0, weights) if self._stretch else logs
        values, weights = self._weighted_values(DRAWS_FOR_CHANCES)
        wins = shares.wins(values, weights, self.available).sum(0)
        wins = self.p_best if self._has_own_best else wins
        # Arms that no draw favours are ranked by a normal tail of their lag behind the leader.
        lag, sd = weighted_moments(values[:, wins.argmax(), None] - values, weights)
        tail = log_ndtr(-lag / sd.clip(1e-30)) - jnp.log(1e3 * len(values))
        return self._masked(jnp.logaddexp(jnp.log(wins), jnp.nan_to_num(tail, nan=-1e30)))

    @property
    def rewards(self) -> Array:
        """Each arm's expected reward, whatever the scale of the values, `[n_arms]`."""
        if self.target.structure.link == "identity":
            return self._in_own_units(self._moments[0])
        if self._has_formula:
            return self._by_quadrature(tails.means)
        joint = self._joint(DRAWS_FOR_CHANCES)
        return self._in_own_units(matmul(joint.weights, joint.rewards))

    @property
    def rewards_if_best(self) -> tuple[Array, Array]:
        """`p_best`, and every arm's expected reward if each is the best, `[best, n_arms]`."""
        if self._has_formula:
            found = self._by_quadrature(best.means_if_best, self.available)
        else:
            found = self._joint(DRAWS_FOR_CHANCES).means_if_best(self.available)
        chances, totals = found[:, 0], found[:, 1:]
        given = jnp.where(chances[:, None] > 1e-20, totals / chances[:, None], totals.sum(0)[None])
        return chances, jax.vmap(self._in_own_units)(given)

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

    def draws(self, key: Array, n: int) -> Array:
        """Return several joint draws of the arms' values, `[n, n_arms]`.

        Args:
            key: A JAX random key.
            n: The number of draws.
        """
        return jax.vmap(lambda i: self.draw(fork(key, i)))(jnp.arange(n))

    def quantile(self, q: Array | float) -> Array:
        """Return a quantile of each arm's value, `[n_arms]`.

        Args:
            q: The probability below it, a scalar between 0 and 1.
        """
        level, units = jnp.asarray(q, float).clip(1e-12, 1 - 2.0**-24), self.target.units
        if not (units and self._stretch):
            found = self.posterior.quantile(self.target, self.x, self._key, level)
        elif isinstance(self.posterior, Gaussian):
            (mean, sd), dof = self._moments, units.freedom
            found = tails.quantiles(best.student_arms(mean, sd * jnp.sqrt(1 - 2 / dof), dof), level)
        else:
            found = shares.quantiles(*self._weighted_values(DRAWS_FOR_CHANCES), level)
        return self._masked(self._in_own_units(found))

    def p_ahead(self, margin: Array | float = 0.0) -> Array:
        """Return the chance that each arm beats each other by a margin, `[arm, other]`.

        Args:
            margin: How much higher its mean reward must be.
        """
        margin = jnp.asarray(margin, float) / self._unit
        if self._has_formula:
            return self._by_quadrature(tails.ahead, margin)
        return self._joint(self._most_draws).ahead(margin)

    def p_within(self, margin: Array | float) -> Array:
        """Return the chance that the available arms all lie within a margin of each other.

        Args:
            margin: The most by which their mean rewards may differ.
        """
        margin = jnp.asarray(margin, float) / self._unit
        if self._has_formula:
            return self._by_quadrature(tails.within, margin, self.available)
        return self._joint(self._most_draws).within(margin, self.available)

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
        return self._weighted_values(self._most_draws)

    @property
    def _has_formula(self) -> bool:
        """For the mean rewards."""
        return bool(self.target.structure.link and self.posterior.marginals(self.target, self.x))

    def _by_quadrature(self, function: Callable[..., Array], *arguments: Any) -> Array:
        is_logit = self.target.structure.link == "logit"
        found = self._at_each_noise(lambda at: function(at, *arguments, is_logit or at.of_logits))
        return _over_noises(found) if self._stretch else found

    def _joint(self, n: int) -> shares.Joint:
        if self.target.structure.link == "identity":
            values, weights = self._weighted_values(n)
            return shares.Joint(values, values, weights)
        thetas, weights = self.posterior.weighted_draws(self._key, n)
        parts = self.target.values, self.target.rewards
        values, rewards = (jax.vmap(part, (0, None))(thetas, self.x) for part in parts)
        return shares.Joint(values, rewards, weights)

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

    def _in_own_units(self, values: Array) -> Array:
        units = self.target.units
        return units.level(self._context.rows) + units.noise * values if units else values

    def _masked(self, values: Array) -> Array:
        return values if self._mask is None else jnp.where(self._mask, values, -jnp.inf)


def _over_noises(found: Array) -> Array:
    return jnp.tensordot(jnp.asarray(_WEIGHTS, float), found, 1, precision="highest")
