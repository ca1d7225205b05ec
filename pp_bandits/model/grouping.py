"""Add up one arm's rows, so that a row's arithmetic is the same however many arms there are."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.kernels.slices import entry, with_entry
from pp_bandits.model.rows import Rows


def rows_at(rows: Rows, index: Array) -> Rows:
    return jax.tree.map(lambda c: c.at[index].get(mode="clip") if c.ndim else c, rows)


def sum_of_arm(
    term: Callable[[Rows, Array], Any], rows: Rows, arm: Array, first: Any, size: int
) -> Any:
    """As `sum_chunks`, over the rows of this arm alone."""
    term, first = jax.jit(term), jnp.asarray(first, jnp.int32)

    def pick(so_far: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # Every row is written, and the next overwrites it if it is another arm's.
        row, length, index = so_far
        own = (entry(rows.arm, row) == arm).astype(jnp.int32)
        return row + 1, length + own, with_entry(index, row, length)

    def chunk_from(row: Array) -> tuple[Array, Any]:
        empty = row, jnp.int32(0), jnp.full(size, row)
        row, length, index = lax.while_loop(
            lambda so_far: (so_far[0] < rows.count) & (so_far[1] < size), pick, empty
        )
        picked = jnp.arange(size, dtype=jnp.int32) < length
        chunk = rows_at(rows, jnp.where(picked, index, 0))  # Padding may hold anything.
        weight = jnp.where(picked, 1.0 if rows.weight is None else chunk.weight, 0.0)
        return row, term(chunk, weight.astype(float))

    def add(both: tuple[Array, Any]) -> tuple[Array, Any]:
        row, own = chunk_from(both[0])
        return row, jax.tree.map(jnp.add, both[1], own)

    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(chunk_from, first)[1])
    return lax.while_loop(lambda both: both[0] < rows.count, add, (first, zero))[1]
