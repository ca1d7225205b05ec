"""Many joint draws of arms that share parameters, in as many dimensions as there are arms.

Where each arm's value follows from one predictor that is linear in a Gaussian `theta`, those
predictors are Gaussian themselves. They are drawn in place of `theta`.
"""

import jax
from jax import Array

from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.kernels import random
from pp_bandits.kernels.linalg import narrowed, short_matmul, vecmat
from pp_bandits.model.density import Density
from pp_bandits.model.predictor import Cut


def draw_values(
    gaussian: Gaussian, density: Density, cut: Cut, x: Array, key: Array, n: int
) -> Array:
    """`[n_arms, n]`. The draws come last, which is the axis that XLA vectorises."""
    rows = density.row_of_each_arm(x)

    def values(predictors: Array, *row: Array) -> Array:
        return jax.vmap(lambda each: cut.given(density, each, *row))(predictors)

    def line(*row: Array) -> tuple[Array, Array]:
        """An arm's predictor is `mean + loadings @ z`, for a standard normal `z`."""
        mean, slopes = jax.value_and_grad(cut.predictor, 1)(density, gaussian.centre, *row)
        return mean, vecmat(gaussian.blocks(slopes), gaussian.root).ravel()

    mean, loadings = jax.vmap(line)(*rows)
    loadings = narrowed(loadings)
    noise = random.normal_table(key, loadings.shape[1], n)
    return jax.vmap(values)(mean[:, None] + short_matmul(loadings, noise), *rows)
