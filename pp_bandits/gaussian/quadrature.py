"""Fixed points on which to average under a standard normal: no noise, and so no learning rate."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy import special

from pp_bandits.gaussian.blocks import Derivatives, sum_rows


@functools.lru_cache(maxsize=32)
def points(size: int, at_least: int) -> NDArray[np.float64]:
    """`[n, size]` equally weighted points, whose first three moments are a standard normal's."""
    pairs = max(at_least // 2, 2 * size)
    generator = np.random.RandomState(0)
    levels = special.ndtri((np.arange(pairs) + 0.5) / (2 * pairs))
    half = np.stack([generator.permutation(levels) for _ in range(size)], 1)
    half *= generator.choice([-1, 1], half.shape)
    left, _, right = np.linalg.svd(half, full_matrices=False)
    half = np.sqrt(pairs) * left @ right
    return np.concatenate([half, -half])


class Nodes(NamedTuple):
    """Gauss-Hermite nodes and their weights, as columns, `[nodes, 1]`."""

    z: Array
    weights: Array

    @property
    def powers(self) -> Array:
        """1, z and z**2, `[3, nodes]`. Sums by a product with it are ones that XLA vectorises."""
        return jnp.hstack([jnp.ones_like(self.z), self.z, self.z**2]).T


def hermite(n: int) -> Nodes:
    z, weights = special.roots_hermitenorm(n)
    return Nodes(
        jnp.asarray(z[:, None], float), jnp.asarray(weights[:, None] / weights.sum(), float)
    )


class Site(NamedTuple):
    """For each row, the quadratic `slope * z + bend * z**2 / 2` that stands in for its loss.

    Here `z` is the row's predictor, in sds from its mean under the Gaussian.
    """

    slope: Array
    bend: Array


class Predictors(NamedTuple):
    """The linear predictors of some rows, under a Gaussian. See `Gaussian.project`."""

    mean: Array
    loadings: Array
    members: Array
    loss: Callable[[Array], Array]
    """Minus each row's log likelihood at values of its predictor, `[nodes, n]`."""

    @property
    def sd(self) -> Array:
        return jnp.sqrt((self.loadings**2).sum(0))

    def losses_at(self, nodes: Nodes, weight: Array) -> Array:
        """Each row's weighted loss at the nodes of its own predictor, `[nodes, n]`."""
        losses = weight[None] * self.loss(self.mean[None] + self.sd[None] * nodes.z)
        return jnp.where(weight[None] > 0, losses, 0)

    def sum_sites(self, loss: Array, site: Site) -> Derivatives:
        """The rows' total loss, and the derivatives of their sites in the Gaussian's own `z`."""
        sd = self.sd
        directions = self.loadings / jnp.where(sd > 0, sd, 1)[None]
        return sum_rows(directions, self.members, loss, site.slope, site.bend)
