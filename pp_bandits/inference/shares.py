"""What weighted draws say of the arms, where quadrature cannot answer."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.kernels.linalg import matmul


def p_best(values: Array, weights: Array, among: Array) -> Array:
    return matmul(_wins(values, among), weights)


def _wins(values: Array, among: Array) -> Array:
    """`[n_arms, n]`: each draw, shared among the arms that are best in it."""
    # XLA vectorises over the draws if they come last, and if no reduction runs across the arms.
    offered = among[:, None]
    scores = jnp.where(offered & ~jnp.isnan(values.T), values.T, -jnp.inf)
    is_best = (offered & (scores >= _over_arms(jnp.maximum, scores))).astype(float)
    return is_best / _over_arms(jnp.add, is_best)


def _over_arms(join: Callable[[Array, Array], Array], rows: Array) -> Array:
    joined, _ = lax.scan(lambda so_far, row: (join(so_far, row), None), rows[0], rows[1:])
    return joined[None]


def quantiles(values: Array, weights: Array, level: Array) -> Array:
    """For each arm, the least of its values at which the weights add up to `level`."""
    order = jnp.argsort(values, axis=0, stable=False)
    rank = (jnp.cumsum(weights[order], 0) < level).sum(0, jnp.int32).clip(max=len(weights) - 1)
    return jnp.take_along_axis(values, jnp.take_along_axis(order, rank[None], 0), 0)[0]


class Joint(NamedTuple):
    """The arms' values and mean rewards in the same draws, `[n, n_arms]`."""

    values: Array
    rewards: Array
    weights: Array

    def means_if_best(self, among: Array) -> Array:
        """Row k is arm k's chance of being best, then that times each arm's reward if it is."""
        terms = jnp.pad(self.rewards, ((0, 0), (1, 0)), constant_values=1)
        return matmul(_wins(self.values, among), self.weights[:, None] * terms)

    def ahead(self, margin: Array) -> Array:
        """The values say which arm is ahead, in case a lower reward is better."""
        side = jnp.sign(self.values[:, :, None] - self.values[:, None])
        gap = abs(self.rewards[:, :, None] - self.rewards[:, None]).clip(1e-30)
        return jnp.where(side * gap > margin, self.weights[:, None, None], 0).sum(0)

    def within(self, margin: Array, among: Array) -> Array:
        """The chance that the rewards of these arms all lie within the margin of each other."""

        def highest(sign: int) -> Array:
            return jnp.where(among[None], sign * self.rewards, -jnp.inf).max(1)

        spread = highest(1) + highest(-1)
        return jnp.where(spread < margin, self.weights, 0).sum()
