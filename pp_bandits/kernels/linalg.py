"""Linear algebra on stacks of small matrices."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from pp_bandits.core.runtime import on_cpu
from pp_bandits.internals.programs import kernel

Result = TypeVar("Result")
SMALL = 24
"""Up to this size, calling LAPACK for each matrix costs more than the arithmetic."""
SHORT_SUM_ON_A_CPU = 8
"""A CPU's kernel with many more terms is no longer vectorised."""
JACOBI_SWEEPS = 8
SETTLED = 1e-6
"""Jacobi's rotations stop when nothing off the diagonal is over this share of the largest entry."""


def matmul(left: Array, right: Array) -> Array:
    """In full precision, even where a user's own code does the tracing."""
    return jnp.matmul(left, right, precision="highest")


def short_matmul(left: Array, right: Array) -> Array:
    """Of two matrices. XLA stores a product, but does a short sum in the kernel that reads it."""
    if not 0 < len(right) <= (SHORT_SUM_ON_A_CPU if on_cpu() else SMALL):
        return matmul(left, right)
    terms = (left[:, at, None] * right[at][None] for at in range(len(right)))
    return functools.reduce(jnp.add, terms)


def matvec(matrices: Array, vectors: Array) -> Array:
    return (matrices * vectors[..., None, :]).sum(-1)


def vecmat(vectors: Array, matrices: Array) -> Array:
    """A sum down the columns is several times slower than a product, once they are long."""
    if matrices.shape[-1] <= SMALL:
        return matvec(matrices.mT, vectors)
    return matmul(vectors[..., None, :], matrices)[..., 0, :]


def _one_at_a_time(function: Callable[[Array], Result], matrices: Array, signature: str) -> Result:
    """On a CPU, give LAPACK single matrices even under vmap: see `execute.compiled`."""
    each = jnp.vectorize(sequential_vmap(function), signature=signature)
    return lax.platform_dependent(matrices, cpu=each, default=function)


def _identity(like: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(like.shape[-1]), like.shape)


@kernel(inline=True)
def invert_upper(matrices: Array) -> Array:
    size = matrices.shape[-1]
    if size > SMALL:
        solve = functools.partial(lax.linalg.triangular_solve, left_side=True)
        return _one_at_a_time(lambda each: solve(each, _identity(each)), matrices, "(n,n)->(n,n)")
    rows = jnp.arange(size).reshape(*[1] * (matrices.ndim - 2), size, 1)

    def substitute(done: Array, inverse: Array) -> Array:
        at = size - 1 - done
        column = lax.dynamic_index_in_dim(matrices, at, -1)
        row = lax.dynamic_index_in_dim(inverse, at, -2) / lax.dynamic_index_in_dim(column, at, -2)
        return jnp.where(rows == at, row, inverse - column * row)

    return lax.fori_loop(0, size, substitute, _identity(matrices))


def factorise(matrices: Array) -> tuple[Array, Array]:
    """The upper `factor` with `factor.T @ factor` equal to each matrix, and its inverse.

    The factor holds NaN if the matrix is not positive definite.
    """
    size = matrices.shape[-1]
    if size > SMALL:
        lower = functools.partial(lax.linalg.cholesky, symmetrize_input=False)
        factor = _one_at_a_time(lower, matrices, "(n,n)->(n,n)").mT
        return factor, invert_upper(factor)
    rows = jnp.arange(size).reshape(*[1] * (matrices.ndim - 2), size, 1)

    def eliminate(at: Array, both: Array) -> Array:
        row = lax.dynamic_index_in_dim(both, at, -2)
        pivot = lax.dynamic_index_in_dim(row, at, -1)
        row /= jnp.sqrt(jnp.where(pivot > 0, pivot, jnp.nan))
        below = both - row[..., :size].mT * row
        return jnp.where(rows > at, below, jnp.where(rows == at, row, both))

    both = lax.fori_loop(0, size, eliminate, jnp.concatenate([matrices, _identity(matrices)], -1))
    return jnp.triu(both[..., :size]), both[..., size:].mT


def narrowed(matrix: Array) -> Array:
    """One with the same `matrix @ matrix.T`, and no more columns than rows, by Gram and Schmidt.

    Unlike a Cholesky factor, it keeps small differences between large rows, and equal rows equal.
    """
    n_rows, n_columns = matrix.shape
    if n_columns <= n_rows:
        return matrix

    def project_out(left: Array, at: Array) -> tuple[Array, Array]:
        row = lax.dynamic_index_in_dim(left, at, keepdims=False)
        length = jnp.sqrt((row**2).sum())
        direction = jnp.where(length > 0, row / length, 0)
        column = matvec(left, direction)
        return left - jnp.outer(column, direction), column

    return lax.scan(project_out, matrix, jnp.arange(n_rows))[1].T


def _by_lapack(matrix: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(matrix)
    return values, vectors


class _Rotated(NamedTuple):
    """A matrix on its way to a diagonal one, and the product of the rotations so far."""

    matrix: Array
    vectors: Array


class _Swept(NamedTuple):
    sweeps: Array
    rotated: _Rotated


def eigen(matrices: Array) -> tuple[Array, Array]:
    """The eigenvalues of symmetric matrices, in any order, and the eigenvectors as columns.

    A LAPACK call keeps a loop from fusing, so small ones take Jacobi's rotations (Brent, Luk 1985).
    """
    size = matrices.shape[-1]
    if size > SMALL:
        return _one_at_a_time(_by_lapack, matrices, "(n,n)->(n),(n,n)")
    index = jnp.arange(size, dtype=jnp.int32)
    identity = jnp.eye(size)

    def rotate(turn: Array, before: _Rotated) -> _Rotated:
        # In `size` turns, each index meets every other once.
        matrix = before.matrix
        partner = (turn - index) % size
        pairs = ((index[None] == partner[:, None]) & (index != partner)[:, None]).astype(float)
        diagonal = (matrix * identity).sum(1)
        link = ((matrix + matrix.T) * pairs).sum(1)
        gap = matvec(pairs, diagonal) - diagonal
        side = jnp.where(gap == 0, (partner - index).astype(float), gap)
        tangent = jnp.where(link == 0, 0, jnp.sign(side) * link / (abs(gap) + jnp.hypot(gap, link)))
        rotation = (identity + tangent[:, None] * pairs) * lax.rsqrt(1 + tangent**2)[:, None]
        return _Rotated(
            matrix=matmul(rotation.T, matmul(matrix, rotation)),
            vectors=matmul(before.vectors, rotation),
        )

    def sweep(before: _Swept) -> _Swept:
        rotated = lax.fori_loop(jnp.int32(0), jnp.int32(size), rotate, before.rotated)
        return _Swept(before.sweeps + 1, rotated)

    def solve(matrix: Array) -> tuple[Array, Array]:
        def is_unsettled(now: _Swept) -> Array:
            off_diagonal = abs(now.rotated.matrix * (1 - identity)).max()
            return (now.sweeps < JACOBI_SWEEPS) & (off_diagonal > SETTLED * abs(matrix).max())

        start = _Swept(jnp.int32(0), _Rotated(matrix, identity))
        diagonal, vectors = lax.while_loop(is_unsettled, sweep, start).rotated
        return jnp.diagonal(diagonal), vectors

    return jnp.vectorize(solve, signature="(n,n)->(n),(n,n)")(matrices)
