"""The observations so far, in buffers of fixed size, so that nothing recompiles as they fill."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

LARGEST_CHUNK = 512


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Rows:
    """`x: [capacity, n_features]`, `arm` and `reward`. Only the first `count` rows are data.

    The rest repeat a harmless row. `design` is private to the GLM path.
    """

    x: Array
    arm: Array
    reward: Array
    count: Array
    design: Any = None


def capacity_for(n_rows: int) -> int:
    """Room for `n_rows`, and for a chunk that starts at the last of them."""
    return n_rows + LARGEST_CHUNK


def sum_chunks(
    term: Callable[[Rows, Array], Any], rows: Rows, start: Array | int, size: int
) -> Any:
    """Add up `term(chunk, is_data)` over rows `start` to `count`, at a cost linear in that span."""
    term = jax.jit(term)

    def chunk_at(first: Array) -> Any:
        def cut(column: Array) -> Array:
            return lax.dynamic_slice_in_dim(column, first, size) if column.ndim else column

        return term(jax.tree.map(cut, rows), first + jnp.arange(size) < rows.count)

    def add(index: Array, total: Any) -> Any:
        return jax.tree.map(jnp.add, total, chunk_at(start + index * size))

    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(chunk_at, rows.count))
    return lax.fori_loop(0, (rows.count - start + size - 1) // size, add, zero)
