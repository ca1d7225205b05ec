"""A Gaussian over `theta` whose blocks are independent, as those of separate arms are."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pp_bandits.core.trees import pytree
from pp_bandits.kernels import random
from pp_bandits.kernels.linalg import factorise, invert_upper, matmul, matvec, vecmat
from pp_bandits.kernels.slices import entry


@pytree("mean", "root")
@dataclass(frozen=True, eq=False)
class Gaussian:
    """Each block is `mean + root @ z`: `[blocks, width]`, and upper triangular matrices.

    `order` lists the entries of `theta` block by block; None means as they come.
    """

    mean: Any
    root: Any
    order: tuple[int, ...] | None = None

    def flat(self, blocks: Array) -> Array:
        return blocks.ravel() if self.order is None else blocks.ravel()[np.argsort(self.order)]

    def blocks(self, theta: Any) -> Array:
        ordered = theta if self.order is None else theta[np.array(self.order)]
        return ordered.reshape(self.mean.shape)

    def block(self, index: Array) -> "Gaussian":
        return Gaussian(entry(self.mean, index)[None], entry(self.root, index)[None])

    @property
    def centre(self) -> Array:
        return self.flat(self.mean)

    @property
    def sd(self) -> Array:
        return self.flat(jnp.sqrt((self.root**2).sum(-1)))

    def at(self, z: Array) -> Array:
        """The `theta` that lies `z` standard deviations from the mean."""
        return self.flat(self.mean + matvec(self.root, z.reshape(self.mean.shape)))

    def whiten(self, theta: Array) -> Array:
        """The inverse of `at`."""
        return matvec(invert_upper(self.root), self.blocks(theta) - self.mean).ravel()

    def draw(self, key: Array) -> Array:
        return self.at(random.normals(key, self.mean.size))

    def log_density(self, theta: Array) -> Array:
        """Up to a constant that depends only on the size."""
        return -(self.whiten(theta) ** 2).sum() / 2 - self.log_determinant()

    def log_determinant(self) -> Array:
        """Of the root: half that of the covariance."""
        return jnp.log(jnp.abs(jnp.diagonal(self.root, axis1=-2, axis2=-1))).sum()

    def along(self, x: Array) -> tuple[Array, Array]:
        """The mean and sd of each block's product with `x`, `[width]` or `[blocks, width]`."""
        x = jnp.broadcast_to(or_intercept(x), self.mean.shape)
        loadings = vecmat(x, self.root)
        return (self.mean * x).sum(-1), jnp.sqrt((loadings**2).sum(-1))

    def project(self, design: Array, members: Array) -> tuple[Array, Array]:
        """Each row's predictor is its mean `[n]` plus `z` times its loadings, `[width, n]`.

        `design` is `[n, width + 1]`: slopes, then an offset. `members` is `[blocks, n]`, and is 1
        at the block that a row reads.
        """
        n_blocks, width = self.mean.shape
        basis = jnp.concatenate([self.root, self.mean[..., None]], -1).reshape(n_blocks * width, -1)
        columns = spread(design.T[:-1], members)
        projected = matmul(columns.T, basis).T
        return projected[-1] + design[:, -1], projected[:-1]

    def fold(self, gradient: Array, hessian: Array) -> "Gaussian":
        """The product with `exp(-energy)`, given that energy's derivatives in `z` at 0."""
        shrink = factorise(jnp.eye(hessian.shape[-1])[None] + hessian)[1]
        root = matmul(self.root, shrink)
        return replace(self, mean=self.mean - matvec(root, vecmat(gradient, shrink)), root=root)


def or_intercept(x: Any) -> Any:
    """Rows of features; or where they have none, a column of ones."""
    return x if x.shape[-1] else x.sum(-1, keepdims=True) + 1


def sum_rows(
    loadings: Array, members: Array, loss: Array, slope: Array, bend: Array
) -> tuple[Array, Array, Array]:
    """The expansion in `z` of rows whose energies have these values and two derivatives."""
    width, n_rows = loadings.shape
    # One product makes all the sums. XLA vectorises its columns only in whole eights.
    padding = jnp.zeros((-(width + 2) % 8, n_rows))
    terms = jnp.vstack([loadings * bend[None], slope, loss, padding])
    sums = matmul(spread(jnp.vstack([loadings, jnp.ones(n_rows)]), members), terms.T)
    sums = sums.reshape(len(members), width + 1, -1)
    return sums[:, -1, width + 1].sum(), sums[:, :-1, width], sums[:, :-1, :width]


def spread(columns: Array, members: Array) -> Array:
    """`[blocks * width, n]`: each row's column in its own block, and 0 in the others."""
    return (members[:, None] * columns[None]).reshape(-1, columns.shape[-1])
