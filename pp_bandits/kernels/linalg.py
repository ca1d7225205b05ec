"""Linear algebra on stacks of small matrices."""

import jax.numpy as jnp
from jax import Array, lax


def matmul(left: Array, right: Array) -> Array:
    """In full precision: a GPU's default keeps ten bits, too few for a Hessian."""
    return jnp.matmul(left, right, precision="highest")


def matvec(matrices: Array, vectors: Array) -> Array:
    return (matrices * vectors[..., None, :]).sum(-1)


def invert_upper(matrices: Array) -> Array:
    identity = jnp.broadcast_to(jnp.eye(matrices.shape[-1]), matrices.shape)
    return lax.linalg.triangular_solve(matrices, identity, left_side=True)


def cholesky_upper(matrices: Array) -> Array:
    """`factor` with `factor.T @ factor` equal to each matrix; NaN if not positive definite."""
    return lax.linalg.cholesky(matrices, symmetrize_input=False).mT
