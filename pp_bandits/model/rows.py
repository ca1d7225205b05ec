"""The observations so far, in buffers of fixed size, so that nothing recompiles as they fill."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.kernels.lockstep import largest_of_any_run

LARGEST_CHUNK = 512


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Rows:
    """The observations so far, in buffers of a fixed size, as an inference method receives them.

    Args:
        x: The rows' features, `[capacity, n_features]`.
        arm: The chosen arms, `[capacity]`.
        reward: The rewards, `[capacity]`.
        count: How many of the first rows are data, as an integer scalar. The rest are padding.
        weight: A factor on each row's log likelihood, `[capacity]`, or None for 1.
    """

    x: Array
    arm: Array
    reward: Array
    count: Array
    weight: Any = None


def normalised(rows: Rows) -> Rows:
    """Rows that someone else built, in our types."""
    return replace(
        rows,
        x=jnp.asarray(rows.x, float),
        arm=jnp.asarray(rows.arm, jnp.int32),
        reward=jnp.asarray(rows.reward, float),
        count=jnp.minimum(jnp.asarray(rows.count, jnp.int32), len(rows.arm)),
        weight=None if rows.weight is None else jnp.asarray(rows.weight, float),
    )


def fading(discount: Array | float, age: Array) -> Array:
    """The weight of rows of this age. Unlike a power, it is vectorised."""
    return jnp.exp(jnp.log(discount) * jnp.maximum(age, 0).astype(float))


def sum_chunks(term: Callable[[Rows, Array], Any], rows: Rows, first: Any, size: int) -> Any:
    """Add up `term(chunk, weight)` over rows `first` to `count`, at a cost linear in that span.

    Rows outside the span have weight 0. Chunks go back from the last row, so a run's sum is
    rounded alike however far back the runs in lockstep with it must go.
    """
    if not len(rows.arm):
        rows = jax.tree.map(lambda c: jnp.zeros((1, *c.shape[1:]), c.dtype) if c.ndim else c, rows)
    term, size = jax.jit(term), min(size, len(rows.arm))

    def chunk_before(end: Array) -> Any:
        start = jnp.maximum(end - size, 0)
        index = start + jnp.arange(size, dtype=jnp.int32)

        def cut(column: Array) -> Array:
            return lax.dynamic_slice_in_dim(column, start, size) if column.ndim else column

        def real(column: Array) -> Array:
            # A model may be NaN on padding, and even a masked NaN spoils a gradient.
            filled = (index < end).reshape(-1, *[1] * (column.ndim - 1))
            return jnp.where(filled, column, column[:1]) if column.ndim else column

        chunk = jax.tree.map(real, jax.tree.map(cut, rows))
        inside = (index >= first) & (index < end)
        return term(
            chunk,
            jnp.where(inside, 1.0 if rows.weight is None else chunk.weight, 0.0).astype(float),
        )

    def add(done: Array, total: Any) -> Any:
        return jax.tree.map(jnp.add, total, chunk_before(rows.count - done * size))

    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(chunk_before, rows.count))
    span = (
        rows.count
        if isinstance(first, int) and not first
        else largest_of_any_run(rows.count - first)
    )
    return lax.fori_loop(jnp.int32(0), (span + size - 1) // size, add, zero)


def weighted_sum(each_row: Array, weight: Array) -> Array:
    return jnp.where(weight > 0, weight * each_row, 0).sum()
