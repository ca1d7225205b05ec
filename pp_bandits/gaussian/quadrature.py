"""Averages under a standard normal, on fixed points: no noise, and so no learning rate."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray
from scipy import special

from pp_bandits.gaussian.blocks import Gaussian, sum_rows
from pp_bandits.gaussian.newton import Expansion
from pp_bandits.kernels.linalg import matmul

NARROWEST = 0.1
"""The smallest variance that the nodes of a standard normal are believed to resolve."""


class Grade(NamedTuple):
    """How finely to average: `nodes` along a predictor, else `points` in all directions."""

    nodes: int
    points: int
    tilts: int = 0


@functools.lru_cache(maxsize=32)
def points(size: int, at_least: int) -> NDArray[Any]:
    """`[n, size]` equally weighted points, whose first three moments are a standard normal's."""
    pairs, generator = max(at_least // 2, 2 * size), np.random.RandomState(0)
    levels = special.ndtri((np.arange(pairs) + 0.5) / (2 * pairs))
    half = np.stack([generator.permutation(levels) for _ in range(size)], 1)
    half *= generator.choice([-1, 1], half.shape)
    left, _, right = np.linalg.svd(half, full_matrices=False)
    half = np.sqrt(pairs) * left @ right
    return np.concatenate([half, -half])


def hermite(n: int) -> tuple[Array, Array]:
    """Gauss-Hermite nodes and weights, as columns."""
    nodes, weights = special.roots_hermitenorm(n)
    return jnp.asarray(nodes[:, None], float), jnp.asarray(weights[:, None] / weights.sum(), float)


def sites(losses: Array, tilts: int) -> tuple[Array, ...]:
    """Each row's mean loss, and the `slope * z + bend * z**2 / 2` that stands in for its loss.

    `losses` is `[nodes, n]`, at the Hermite nodes `z` of each row's predictor. With no `tilts` the
    quadratic is the variational one. Tilts move it to expectation propagation's: the one that can
    be swapped for the true loss with no change to the mean and variance of `z`.
    """
    z, weights = hermite(len(losses))
    excess = losses - losses[len(losses) // 2][None]
    # Sums over the nodes are products of matrices, which XLA vectorises.
    powers = jnp.hstack([jnp.ones_like(z), z, z**2]).T
    mean, first, second = matmul(weights.T * powers, excess)
    mean, site = mean + losses[len(losses) // 2], (first, second - mean)
    if not tilts:
        return mean, *site

    def tilt(_: Array, site: tuple[Array, Array]) -> tuple[Array, Array]:
        # A bend above 1 would leave the other rows a negative precision.
        slope, bend = (each / jnp.maximum(site[1], 1) for each in site)
        log_ratio = slope[None] * z + bend[None] * z**2 / 2 - excess
        tilted = weights * jnp.exp(log_ratio - log_ratio.max(0, keepdims=True))
        # As a difference, so that the weights' own rounding does not add up over the rows.
        change = tilted / matmul(powers[:1], tilted) - weights
        shift, square = matmul(powers[1:], change)
        growth = jnp.maximum(square - shift**2, NARROWEST - 1)
        return slope - shift / (1 + growth), bend - growth / (1 + growth)

    return mean, *lax.fori_loop(0, tilts, tilt, site)


def along_predictors(
    losses: Callable[[Array], Array],
    mean: Array,
    loadings: Array,
    members: Array,
    weight: Array,
    grade: Grade,
) -> tuple[Array, ...]:
    """The averaged expansion of rows whose predictors `Gaussian.project` gave."""
    sd = jnp.sqrt((loadings**2).sum(0))
    at_nodes = weight[None] * losses(mean[None] + sd[None] * hermite(grade.nodes)[0])
    loss, slope, bend = sites(jnp.where(weight[None] > 0, at_nodes, 0), grade.tilts)
    directions = loadings / jnp.where(sd > 0, sd, 1)[None]
    return sum_rows(directions, members, loss, slope, bend)


def at_points(log_density: Callable[[Array], Array], at: Gaussian, grade: Grade) -> Any:
    """The averaged expansion of minus a log density. Stein's lemma spares second derivatives."""
    z = jnp.asarray(points(at.mean.size, grade.points), float)
    thetas = at.mean + matmul(z, at.root[0].T)
    values, slopes = jax.vmap(jax.value_and_grad(log_density))(thetas)
    slopes = -matmul(slopes, at.root[0])
    gradient = slopes.mean(0, keepdims=True)
    hessian = matmul(z.T, slopes - gradient) / len(z)
    return -values.mean(), gradient, (hessian + hessian.T)[None] / 2


def of_quadratic(expansion: Expansion) -> Expansion:
    """The averaged expansion of an energy that is exactly quadratic."""

    def averages(at: Gaussian) -> tuple[Array, ...]:
        energy, gradient, hessian = expansion(at)
        return energy + jnp.diagonal(hessian, axis1=-2, axis2=-1).sum() / 2, gradient, hessian

    return averages
