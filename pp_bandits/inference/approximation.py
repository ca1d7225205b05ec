"""A method whose posterior has a density, so that importance weights can check it."""

import functools
import math
from abc import abstractmethod
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax, nn

from pp_bandits.core.contracts import State
from pp_bandits.inference.base import Inference, Sample
from pp_bandits.kernels.random import fork
from pp_bandits.model.density import WIDE_ROWS
from pp_bandits.model.rows import Rows, sum_chunks
from pp_bandits.model.target import Target

BATCH, CLOSING_DRAWS = 400, 48
MOST_NATS, NATS_A_PARAMETER = 1.5, 0.02


def log_densities(target: Target, rows: Rows, thetas: Array) -> Array:
    """`target.log_density` at many points, laid out so that XLA vectorises over them."""
    rows, structure = target.prepared(rows), target.structure

    def likelihoods(batch: Array) -> Array:
        return sum_chunks(functools.partial(structure.log_likelihoods, batch), rows, 0, WIDE_ROWS)

    n_batches = -(-len(thetas) // BATCH)
    batches = jnp.resize(thetas, (n_batches, -(-len(thetas) // n_batches), target.size))
    return jax.vmap(target.log_prior)(thetas) + lax.map(likelihoods, batches).ravel()[: len(thetas)]


class Approximation(Inference):
    """Its fits carry a `log_weight` for each draw, and its loops are checked when they end."""

    forgets: ClassVar[bool] = True

    @abstractmethod
    def log_prob(self, target: Target, state: State, theta: Array) -> Array:
        """The log density of `draw`, up to a constant."""

    @abstractmethod
    def _careful(self) -> "Approximation":
        """The same method without the shortcuts that a loop needs."""

    def sample(
        self, target: Target, state: State, rows: Rows, key: Array, *, chains: int, draws: int
    ) -> Sample:
        state = self._careful().refit(target, state, rows, fork(key, 0))
        return self._sample_from(target, state, rows, fork(key, 1), chains, draws)

    def _sample_from(
        self, target: Target, state: State, rows: Rows, key: Array, chains: int, draws: int
    ) -> Sample:
        theta = self.draws(target, state, key, chains * draws)
        log_weight = self._log_weights(target, state, rows, theta)
        return Sample(
            theta=theta.reshape(chains, draws, -1),
            stats={"log_weight": log_weight.reshape(chains, draws)},
            health=self.health(state) | {"poor_fits": is_poor(log_weight, target.size)},
        )

    def _log_weights(self, target: Target, state: State, rows: Rows, thetas: Array) -> Array:
        own = jax.vmap(lambda theta: self.log_prob(target, state, theta))(thetas)
        return log_densities(target, rows, thetas) - own

    def _closing_health(
        self, target: Target, state: State, rows: Rows, key: Array
    ) -> dict[str, Array]:
        """A few draws suffice to see a gross misfit, which a convex model cannot have."""
        if target.structure.convex:
            return {}
        thetas = self.draws(target, state, key, CLOSING_DRAWS)
        return {"poor_fits": is_poor(self._log_weights(target, state, rows, thetas), target.size)}


def is_poor(log_weights: Array, size: int) -> Array:
    weights = jnp.where(jnp.isnan(log_weights), -jnp.inf, log_weights)
    # With the mean for the median, this would estimate the Kullback-Leibler divergence.
    gap = nn.logsumexp(weights) - math.log(weights.size) - jnp.median(weights)
    return (~(gap < MOST_NATS + NATS_A_PARAMETER * size)).astype(jnp.int32)
