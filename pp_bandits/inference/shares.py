"""What weighted draws say of the arms, where quadrature cannot answer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.kernels.linalg import matmul
from pp_bandits.kernels.select import is_best


def wins(values: Array, weights: Array, among: Array) -> Array:
    """`[n, n_arms]`: each draw's weight, at the arms that are best in it."""
    best = jax.vmap(lambda each: is_best(each, among=among))(values).astype(float)
    return best * (weights / best.sum(1))[:, None]


def quantiles(values: Array, weights: Array, level: Array) -> Array:
    order = jnp.argsort(values, axis=0, stable=False)
    rank = (jnp.cumsum(weights[order], 0) < level).sum(0, jnp.int32).clip(max=len(weights) - 1)
    return jnp.take_along_axis(values, jnp.take_along_axis(order, rank[None], 0), 0)[0]


class Joint(NamedTuple):
    """The arms' values and mean rewards in the same draws, `[n, n_arms]`."""

    values: Array
    rewards: Array
    weights: Array

    def means_if_best(self, among: Array) -> Array:
        """As `best.means_if_best`."""
        terms = jnp.pad(self.rewards, ((0, 0), (1, 0)), constant_values=1)
        return matmul(wins(self.values, self.weights, among).T, terms)

    def ahead(self, margin: Array) -> Array:
        """The values say which arm is ahead, in case a lower reward is better."""
        side = jnp.sign(self.values[:, :, None] - self.values[:, None])
        gap = abs(self.rewards[:, :, None] - self.rewards[:, None]).clip(1e-30)
        return jnp.where(side * gap > margin, self.weights[:, None, None], 0).sum(0)

    def within(self, margin: Array, among: Array) -> Array:
        top, bottom = (jnp.where(among[None], s * self.rewards, -jnp.inf).max(1) for s in (1, -1))
        return jnp.where(top + bottom < margin, self.weights, 0).sum()
