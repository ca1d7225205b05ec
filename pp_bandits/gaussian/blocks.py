"""A Gaussian over `theta` whose blocks are independent, as those of separate arms are."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pp_bandits.core.runtime import on_cpu
from pp_bandits.core.trees import pytree
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels import random
from pp_bandits.kernels.linalg import SMALL, factorise, invert_upper, matmul, matvec, vecmat
from pp_bandits.kernels.slices import entry


class Derivatives(NamedTuple):
    """An energy, which is minus a log density, with its gradient and Hessian for each block."""

    energy: Array
    gradient: Array
    hessian: Array

    def plus(self, other: "Derivatives") -> "Derivatives":
        return Derivatives(
            energy=self.energy + other.energy,
            gradient=self.gradient + other.gradient,
            hessian=self.hessian + other.hessian,
        )


@pytree("mean", "root")
@dataclass(frozen=True, eq=False)
class Gaussian:
    """Each block is `mean + root @ z`: `[blocks, width]`, and upper triangular matrices.

    `order` lists the entries of `theta` block by block; None means as they come.
    """

    mean: Any
    root: Any
    order: tuple[int, ...] | None = None

    @classmethod
    def of_covariance(cls, mean: Array, covariance: Array) -> "Gaussian":
        # Reversing the entries makes Cholesky's lower triangle an upper one.
        reversed_factor, _ = factorise(jnp.flip(covariance, (-2, -1)))
        return cls(mean, jnp.flip(reversed_factor.mT, (-2, -1)))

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

    @property
    def covariance(self) -> Array:
        """Of each block."""
        return matmul(self.root, self.root.mT)

    @kernel(inline=True)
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

    @kernel(inline=True)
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
        mean = projected[-1] + design[:, -1]
        # Stored, since a CPU's kernel is not vectorised if it reads these columns itself.
        return lax.optimization_barrier(mean) if on_cpu() else mean, projected[:-1]

    def unwhitened(self, in_z: "Gaussian") -> "Gaussian":
        """A Gaussian over this one's `z`, as one over `theta`."""
        mean = self.mean + matvec(self.root, in_z.mean)
        return replace(self, mean=mean, root=matmul(self.root, in_z.root))


Expansion = Callable[[Gaussian], Derivatives]
"""An energy at a Gaussian's mean, and its derivatives in `z`, where `theta = mean + root @ z`."""


def from_natural(precision: Array, shift: Array) -> Gaussian:
    """The Gaussian with these natural parameters. Its mean is `shift` over the precision."""
    _, root = factorise(precision)
    return Gaussian(mean=matvec(root, vecmat(shift, root)), root=root)


def quadratic(mean: Array, factor: Array) -> Expansion:
    """The energy of the Gaussian with this mean, and the precision `factor.T @ factor`."""

    def expansion(at: Gaussian) -> Derivatives:
        residual = matvec(factor, at.mean - mean)
        axes = matmul(factor, at.root)
        return Derivatives(
            energy=(residual**2).sum() / 2,
            gradient=vecmat(residual, axes),
            hessian=matmul(axes.mT, axes),
        )

    return expansion


def identity_like(matrices: Array) -> Array:
    """`[1, width, width]`, to go with a matrix for each block."""
    return jnp.eye(matrices.shape[-1])[None]


def or_intercept(x: Any) -> Any:
    """Rows of features; or where they have none, a column of ones."""
    return x if x.shape[-1] else x.sum(-1, keepdims=True) + 1


def sum_rows(
    loadings: Array, members: Array, loss: Array, slope: Array, bend: Array
) -> Derivatives:
    """The expansion in `z` of rows whose energies have these values and two derivatives."""
    width, n_rows = loadings.shape
    if width <= SMALL and not on_cpu():
        # A GPU stores both sides of a product of matrices, but takes plain sums from their parts.
        in_blocks = members[:, None] * loadings[None]
        return Derivatives(
            energy=(members * loss[None]).sum(),
            gradient=(in_blocks * slope[None, None]).sum(-1),
            hessian=(in_blocks[:, :, None] * (loadings * bend[None])[None, None]).sum(-1),
        )
    # One product makes all the sums. XLA vectorises its columns only in whole eights.
    padding = jnp.zeros((-(width + 2) % 8, n_rows))
    terms = jnp.vstack([loadings * bend[None], slope, loss, padding])
    sums = matmul(spread(jnp.vstack([loadings, jnp.ones(n_rows)]), members), terms.T)
    sums = sums.reshape(len(members), width + 1, -1)
    return Derivatives(
        energy=sums[:, -1, width + 1].sum(),
        gradient=sums[:, :-1, width],
        hessian=sums[:, :-1, :width],
    )


def spread(columns: Array, members: Array) -> Array:
    """`[blocks * width, n]`: each row's column in its own block, and 0 in the others."""
    return (members[:, None] * columns[None]).reshape(-1, columns.shape[-1])
