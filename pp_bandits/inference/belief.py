"""A posterior in one context, as a rule sees it."""

import functools
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, nn
from jax.scipy.special import log_ndtr

from pp_bandits.core.overrides import overrides
from pp_bandits.core.records import Context
from pp_bandits.core.trees import changed
from pp_bandits.inference import shares
from pp_bandits.inference.posterior import DRAWS_FOR_CHANCES, Posterior, weighted_moments
from pp_bandits.kernels import best, tails
from pp_bandits.kernels.linalg import matmul
from pp_bandits.kernels.random import fork
from pp_bandits.model.target import Target

P_BEST_DRAWS = 8192


class NoSpreadError(ValueError):
    """A rule has read the spread of a posterior that is one point."""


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
        self,
        posterior: Posterior,
        target: Target,
        context: Context,
        *,
        t: Array,
        key: Array,
        needs_spread: bool = False,
    ) -> None:
        self.posterior = posterior
        self.target = target
        self.x = context.rows
        self.n_arms = target.n_arms
        self.t = t
        self.available = context.offered(self.n_arms)
        self._mask = context.available
        self._key = key
        self._needs_spread = needs_spread

    @property
    def mean(self) -> Array:
        """Each arm's posterior mean, `[n_arms]`."""
        mean, _ = self._moments
        return self._masked(mean)

    @property
    def sd(self) -> Array:
        """Each arm's posterior standard deviation, `[n_arms]`."""
        self._require_spread()
        _, sd = self._moments
        return sd

    @property
    def p_best(self) -> Array:
        """Each arm's probability of being the best available one, `[n_arms]`."""
        self._require_spread()
        if self._marginals:
            return _as_chances(best.chances(self._curves, self.available))
        if self._has_own_best:
            arms = jax.vmap(self.draw_best)(jax.random.split(self._key, P_BEST_DRAWS))
            return nn.one_hot(arms, self.n_arms).mean(0)
        return _as_chances(shares.p_best(*self._many_values, self.available))

    @property
    def log_p_best(self) -> Array:
        """The log of `p_best`, which still tells the other arms apart when one is all but sure."""
        self._require_spread()
        if arms := self._marginals:
            return best.log_chances(arms, self.available)
        values, weights = self._weighted_values(DRAWS_FOR_CHANCES)
        wins = shares.p_best(values, weights, self.available)
        wins = self.p_best if self._has_own_best else wins
        # Arms that no draw favours are ranked by a normal tail of their lag behind the leader.
        lag, sd = weighted_moments(values[:, wins.argmax(), None] - values, weights)
        tail = log_ndtr(-lag / sd.clip(1e-30)) - jnp.log(1e3 * len(values))
        logs = jnp.logaddexp(jnp.log(wins), jnp.nan_to_num(tail, nan=-1e30))
        return nn.log_softmax(self._masked(logs))

    @property
    def rewards(self) -> Array:
        """Each arm's expected reward, whatever the scale of the values, `[n_arms]`."""
        if self.target.structure.link == "identity":
            mean, _ = self._moments
            return mean
        if self._has_formula:
            return self._by_quadrature(tails.means)
        joint = self._joint(DRAWS_FOR_CHANCES)
        return matmul(joint.weights, joint.rewards)

    @property
    def rewards_if_best(self) -> tuple[Array, Array]:
        """`p_best`, and every arm's expected reward if each is the best, `[best, n_arms]`."""
        self._require_spread()
        if self._has_formula:
            table = self._by_quadrature(best.means_if_best, self.available)
        else:
            table = self._joint(DRAWS_FOR_CHANCES).means_if_best(self.available)
        chances = table[:, :1]
        totals = table[:, 1:]
        given = jnp.where(chances > 1e-20, totals / chances, totals.sum(0, keepdims=True))
        return _as_chances(chances[:, 0]), given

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
        return self._masked(self.posterior.draw_values(self.target, self.x, key))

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
        self._require_spread()
        level = jnp.asarray(q, float).clip(1e-12, 1 - 2.0**-24)
        return self._masked(self.posterior.quantile(self.target, self.x, self._key, level))

    def p_ahead(self, margin: Array | float = 0.0) -> Array:
        """Return the chance that each arm beats each other by a margin, `[arm, other]`.

        Args:
            margin: How much higher its mean reward must be.
        """
        self._require_spread()
        margin = jnp.asarray(margin, float)
        if self._has_formula:
            return _as_chances(self._by_quadrature(tails.ahead, margin))
        return _as_chances(self._joint(self._most_draws).ahead(margin))

    def p_within(self, margin: Array | float) -> Array:
        """Return the chance that the available arms all lie within a margin of each other.

        Args:
            margin: The most by which their mean rewards may differ.
        """
        self._require_spread()
        margin = jnp.asarray(margin, float)
        if self._has_formula:
            return _as_chances(self._by_quadrature(tails.within, margin, self.available))
        return _as_chances(self._joint(self._most_draws).within(margin, self.available))

    def draw_best(self, key: Array) -> Array:
        """Return the best arm in one joint draw. Unlike `argmax`, it breaks ties at random.

        Args:
            key: A JAX random key.
        """
        arm = self.posterior.draw_best(self.target, self.x, key, self._mask)
        return jnp.asarray(arm, jnp.int32)

    def _require_spread(self) -> None:
        if self._needs_spread and self.posterior.most_draws == 1:
            raise NoSpreadError

    @functools.cached_property
    def _moments(self) -> tuple[Array, Array]:
        return self.posterior.moments(self.target, self.x, self._key)

    @property
    def _marginals(self) -> best.Marginals | None:
        return self.posterior.marginals(self.target, self.x)

    @functools.cached_property
    def _curves(self) -> best.Curves:
        """Kept, as are `_many_values`, for `p_best` among fewer arms."""
        return best.curves_of(cast(best.Marginals, self._marginals))

    @functools.cached_property
    def _many_values(self) -> tuple[Array, Array]:
        return self._weighted_values(self._most_draws)

    @property
    def _most_draws(self) -> int:
        return max(P_BEST_DRAWS, self.target.draws_asked)

    @property
    def _has_own_best(self) -> bool:
        return overrides(self.posterior, Posterior, "draw_best")

    @property
    def _has_formula(self) -> bool:
        """For the mean rewards."""
        return bool(self.target.structure.link and self._marginals)

    def _by_quadrature(self, function: Callable[..., Array], *arguments: Array) -> Array:
        arms = cast(best.Marginals, self._marginals)
        return function(arms, *arguments, self.target.structure.link == "logit" or arms.of_logits)

    def _joint(self, n: int) -> shares.Joint:
        if self.target.structure.link == "identity":
            values, weights = self._weighted_values(n)
            return shares.Joint(values=values, rewards=values, weights=weights)
        thetas, weights = self.posterior.weighted_draws(self._key, n)
        values = jax.vmap(self.target.values, (0, None))(thetas, self.x)
        rewards = jax.vmap(self.target.rewards, (0, None))(thetas, self.x)
        return shares.Joint(values=values, rewards=rewards, weights=weights)

    def _weighted_values(self, n: int) -> tuple[Array, Array]:
        return self.posterior.weighted_values(self.target, self.x, self._key, n)

    def _masked(self, values: Array) -> Array:
        return values if self._mask is None else jnp.where(self._mask, values, -jnp.inf)


def _as_chances(sums: Array) -> Array:
    """Rounding can take a sum past 1, and so over a threshold that is meant to be out of reach."""
    return sums.clip(0, 1)
