"""The contract of a posterior. All that a rule, a trial or a fit can do follows from it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.core.attributes import register_attributes
from pp_bandits.core.overrides import reset_shortcuts
from pp_bandits.inference import shares
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels import best, select, tails
from pp_bandits.kernels.linalg import matmul
from pp_bandits.kernels.random import fork
from pp_bandits.model.target import Target

DRAWS_FOR_MOMENTS = 128
"""These put a mean within 0.1 sd."""
DRAWS_FOR_CHANCES = 1024
"""These put a chance within 2%."""


class Posterior(ABC):
    """The base class of posteriors over `theta`, which `Inference.posterior` returns.

    A subclass needs only `draw`. The other members are shortcuts, which by default use draws. A
    class that writes `draw` loses the shortcuts that it inherits, so that none passes it by. Every
    posterior is a pytree of its attributes, and so can pass through `jit` and `vmap`.

    Attributes:
        log_prob: The log density at a `theta`, up to a constant; None if there is none.
        static: The names of the attributes that hold no arrays.
    """

    log_prob: Callable[[Array], Array] | None = None
    static: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        register_attributes(cls, static=cls.static)
        of_values = "draw", "draw_values"
        reset_shortcuts(
            cls,
            Posterior,
            draws=("draw",),
            log_prob=("draw",),
            draw_values=("draw",),
            formula=("draw", "draws"),
            weighted_draws=("draw", "draws"),
            theta_mean=("draw", "draws"),
            marginals=(*of_values, "draw_best"),
            draw_best=of_values,
            weighted_values=of_values,
            moments=of_values,
            quantile=of_values,
        )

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
    def most_draws(self) -> float:
        """The most different draws that it can give, as a Python number."""
        return math.inf

    @property
    def has_scale(self) -> Array | bool:
        """False while the data say nothing of its width. A trial then decides nothing."""
        return True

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

    def theta_mean(self, key: Array) -> Array:
        """Return the mean of `theta`, `[size]`.

        Args:
            key: A JAX random key.
        """
        thetas, weights = self.weighted_draws(key, DRAWS_FOR_CHANCES)
        return matmul(weights, thetas)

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


@kernel(inline=True)
def weighted_moments(values: Array, weights: Array) -> tuple[Array, Array]:
    mean = values[0] + matmul(weights, values - values[:1])
    freedom = (1 - (weights**2).sum()).clip(1e-6)
    return mean, jnp.sqrt(matmul(weights, (values - mean[None]) ** 2) / freedom)
