"""What a method returns. All that a rule, a trial or a fit can do follows from it."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from pp_bandits.gaussian import blocks
from pp_bandits.gaussian.quadrature import points
from pp_bandits.inference import shares
from pp_bandits.internals.degree import degree
from pp_bandits.kernels import best, random, select, tails
from pp_bandits.kernels.beta import beta_logits, beta_quantiles
from pp_bandits.kernels.linalg import factorise, matmul
from pp_bandits.kernels.random import fork
from pp_bandits.model.structure import BetaArms
from pp_bandits.model.target import Target

DRAWS_FOR_MOMENTS, DRAWS_FOR_CHANCES = 128, 1024
POINTS_FOR_MOMENTS, MOST_CORRELATED = 48, 256


class Posterior(ABC):
    """The base class of posteriors over `theta`, which `Inference.posterior` returns.

    A subclass needs only `draw`. The other members are shortcuts, which by default use draws.

    Attributes:
        log_prob: The log density at a `theta`, up to a constant; None if there is none.
        most_draws: The most different draws that it can give, as a Python number.
    """

    log_prob: Callable[[Array], Array] | None = None
    most_draws: float = math.inf

    @abstractmethod
    def draw(self, key: Array) -> Array:
        """Return one `theta`, `[size]`.

        Args:
            key: A JAX random key.
        """

    def draws(self, key: Array, n: int) -> Array:
        """Return several draws, `[n, size]`.

        Args:
            key: A JAX random key.
            n: The number of draws.
        """
        return jax.vmap(lambda i: self.draw(fork(key, i)))(jnp.arange(n))

    @property
    def effective_draws(self) -> Array | float:
        """How many independent draws it is worth, however many are taken from it."""
        return self.most_draws

    @property
    def formula(self) -> dict[str, Array]:
        """Its parameters, for a fit's group `density`; none, unless it is a Gaussian or Betas."""
        return {}

    def draw_values(self, target: Target, x: Array, key: Array) -> Array:
        """Return every arm's value in one draw, `[n_arms]`.

        Args:
            target: The model.
            x: The context, `[n_features]`, or a row for each arm.
            key: A JAX random key.
        """
        return target.values(self.draw(key), x)

    def draw_best(self, target: Target, x: Array, key: Array, among: Array | None = None) -> Array:
        """Return the best arm in one draw.

        Args:
            target: The model.
            x: The context, as in `draw_values`.
            key: A JAX random key.
            among: A mask of the arms to choose from, `[n_arms]`, or None for all.
        """
        return select.any_best(self.draw_values(target, x, fork(key, 0)), fork(key, 1), among)

    def weighted_values(self, target: Target, x: Array, key: Array, n: int) -> tuple[Array, Array]:
        """Return the arms' values in many draws, `[m, n_arms]`, and their weights, `[m]`.

        Args:
            target: The model.
            x: The context, as in `draw_values`.
            key: A JAX random key.
            n: The number of draws to take, unless it has a fixed set.
        """
        values = jax.vmap(lambda i: self.draw_values(target, x, fork(key, i)))(jnp.arange(n))
        return values, jnp.full(n, 1 / n, float)

    def weighted_draws(self, key: Array, n: int) -> tuple[Array, Array]:
        """Return many draws, `[m, size]`, and their weights, `[m]`.

        Args:
            key: A JAX random key.
            n: The number of draws to take, unless it has a fixed set.
        """
        return self.draws(key, n), jnp.full(n, 1 / n, float)

    def quantile(self, target: Target, x: Array, key: Array, q: Array) -> Array:
        """Return a quantile of each arm's value, `[n_arms]`.

        Args:
            target: The model.
            x: The context, as in `draw_values`.
            key: A JAX random key.
            q: The probability below it, a scalar.
        """
        if arms := self.marginals(target, x):
            return tails.quantiles(arms, q)
        return shares.quantiles(*self.weighted_values(target, x, key, DRAWS_FOR_CHANCES), q)

    def moments(self, target: Target, x: Array, key: Array) -> tuple[Array, Array]:
        """Return the mean and sd of each arm's value, both `[n_arms]`.

        Args:
            target: The model.
            x: The context, as in `draw_values`.
            key: A JAX random key.
        """
        return weighted_moments(*self.weighted_values(target, x, key, DRAWS_FOR_MOMENTS))

    def marginals(self, target: Target, x: Array) -> best.Marginals | None:
        """Return the arms' densities if they are independent, so that `p_best` needs no draws.

        Args:
            target: The model.
            x: The context, as in `draw_values`.
        """
        return None


class Gaussian(Posterior):
    """A Gaussian over `theta`, which may come in independent blocks, such as one for each arm.

    Args:
        mean: The mean, `[size]` or `[blocks, width]`.
        covariance: The covariance, `[size, size]` or `[blocks, width, width]`.
        root: In place of that, upper triangular matrices with `root @ root.T` equal to it.
        order: The entries of `theta` block by block, if they do not come in that order.
        at_mode: Whether the moments of a value that is not linear are linearised at the mean.
    """

    def __init__(
        self,
        mean: Array,
        covariance: Array | None = None,
        *,
        root: Array | None = None,
        order: tuple[int, ...] | None = None,
        at_mode: bool = False,
    ) -> None:
        if root is None:
            root = jnp.flip(factorise(jnp.flip(jnp.asarray(covariance), (-2, -1)))[0].mT, (-2, -1))
        mean = jnp.atleast_2d(mean)
        self.blocks = blocks.Gaussian(mean, root.reshape(*mean.shape, -1), order)
        self.at_mode, self.log_prob = at_mode, self.blocks.log_density

    def draw(self, key: Array) -> Array:
        return self.blocks.draw(key)

    @property
    def formula(self) -> dict[str, Array]:
        found = {"mean": self.blocks.centre, "sd": self.blocks.sd}
        if self.blocks.mean.size <= MOST_CORRELATED:
            found["root"] = jax.jacfwd(self.blocks.at)(jnp.zeros_like(found["mean"]))
        return found

    def draw_values(self, target: Target, x: Array, key: Array) -> Array:
        if not self._is_by_arm(target):
            return super().draw_values(target, x, key)
        mean, sd = self.blocks.along(x)
        return mean + sd * random.normals(key, target.n_arms)

    def moments(self, target: Target, x: Array, key: Array) -> tuple[Array, Array]:
        if self._is_by_arm(target):
            return self.blocks.along(x)

        def values(z: Array) -> Array:
            return target.values(self.blocks.at(z), x)

        if not self._is_normal(target, x):
            found = jax.vmap(values)(jnp.asarray(points(target.size, POINTS_FOR_MOMENTS), float))
            return found.mean(0), found.std(0)
        mean, pullback = jax.vjp(values, jnp.zeros(target.size))
        return mean, jnp.sqrt((jax.vmap(pullback)(jnp.eye(target.n_arms))[0] ** 2).sum(-1))

    def marginals(self, target: Target, x: Array) -> best.Marginals | None:
        return best.normal_arms(*self.blocks.along(x)) if self._is_by_arm(target) else None

    def quantile(self, target: Target, x: Array, key: Array, q: Array) -> Array:
        if not self._is_normal(target, x):
            return super().quantile(target, x, key, q)
        mean, sd = self.moments(target, x, key)
        return mean + sd * ndtri(q)

    def _is_normal(self, target: Target, x: Array) -> bool:
        return self.at_mode or degree(target.values, self.blocks.centre, x) <= 1

    def _is_by_arm(self, target: Target) -> bool:
        own, prior = self.blocks, target.structure.prior
        is_alike = (own.mean.shape, own.order) == (prior.mean.shape, prior.order)
        return target.structure.is_separate_regressions and is_alike


class Betas(Posterior):
    """An independent Beta for each arm's chance of success, for a Beta-Bernoulli model.

    Args:
        alpha: The first shapes, `[n_arms]`.
        beta: The second shapes, `[n_arms]`.
        least: A bound below all the shapes, as a Python number. From 1, draws are faster.
    """

    def __init__(self, alpha: Array, beta: Array, least: float = 0) -> None:
        self.alpha, self.beta, self._are_small = alpha, beta, least < 1
        self._logits = functools.partial(
            beta_logits, alpha=alpha, beta=beta, small_shapes=least < 1
        )

    def draw(self, key: Array) -> Array:
        return self._logits(key)

    @property
    def formula(self) -> dict[str, Array]:
        return {"alpha": self.alpha, "beta": self.beta}

    def draw_best(self, target: Target, x: Array, key: Array, among: Array | None = None) -> Array:
        scores = self._for(target)._logits(key, order_only=True)
        return (scores if among is None else jnp.where(among, scores, -jnp.inf)).argmax()

    def moments(self, target: Target, x: Array, key: Array) -> tuple[Array, Array]:
        total = self._for(target).alpha + self.beta
        return self.alpha / total, jnp.sqrt(self.alpha / total * self.beta / total / (total + 1))

    def quantile(self, target: Target, x: Array, key: Array, q: Array) -> Array:
        if self._are_small:
            return super().quantile(target, x, key, q)
        return beta_quantiles(self._for(target).alpha, self.beta, ndtri(q))

    def marginals(self, target: Target, x: Array) -> best.Marginals:
        return best.beta_arms(self._for(target).alpha, self.beta)

    def _for(self, target: Target) -> "Betas":
        if not isinstance(target.structure, BetaArms):
            raise ValueError("Betas needs a model of Bernoulli arms with one Beta probability each")
        return self


class Particles(Posterior):
    """A fixed set of draws, such as a Markov chain's or an importance sampler's.

    Args:
        thetas: The draws, `[n, size]`. Copies of one count as one in `effective_draws`.
        weights: Their weights, `[n]`, or None if all are equal.
    """

    def __init__(self, thetas: Array, weights: Array | None = None) -> None:
        self.thetas, self.most_draws, self._is_even = thetas, len(thetas), weights is None
        weights = jnp.ones(len(thetas)) if weights is None else weights
        self.weights = weights / weights.sum()

    def draw(self, key: Array) -> Array:
        if self._is_even:
            return self.thetas[(random.uniforms(key, 1)[0] * len(self.thetas)).astype(jnp.int32)]
        return self.thetas[select.by_chances(self.weights, key).arm]

    @property
    def effective_draws(self) -> Array:
        return 1 / chance_of_a_repeat(self.thetas, self.weights)

    def weighted_draws(self, key: Array, n: int) -> tuple[Array, Array]:
        return self.thetas, self.weights

    def weighted_values(self, target: Target, x: Array, key: Array, n: int) -> tuple[Array, Array]:
        return jax.vmap(target.values, (0, None))(self.thetas, x), self.weights


def weighted_moments(values: Array, weights: Array) -> tuple[Array, Array]:
    mean = values[0] + matmul(weights, values - values[:1])
    freedom = (1 - (weights**2).sum()).clip(1e-6)
    return mean, jnp.sqrt(matmul(weights, (values - mean[None]) ** 2) / freedom)


def chance_of_a_repeat(thetas: Any, weights: Array) -> Array:
    """That two draws from these are the same point."""
    order = jnp.lexsort(thetas.T[:: max(1, thetas.shape[1] // 3)])
    group = jnp.pad((jnp.diff(thetas[order], axis=0) != 0).any(1), (1, 0)).cumsum(dtype=jnp.int32)
    return (jax.ops.segment_sum(weights[order], group, len(weights)) ** 2).sum()
