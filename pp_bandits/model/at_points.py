"""Sum a block's rows at many points at once, in chunks of a size that suits the device.

A chunk's work is its rows times the points. On a CPU that should fit the cache. A GPU waits for the
host after each chunk, so it takes large ones, unless few rows are expected.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from pp_bandits.core.runtime import on_cpu
from pp_bandits.model.rows import LARGEST_CHUNK, Rows, sum_chunks, sum_of_arm

ChunkTerm = Callable[[Rows, Array], Array]
"""From a chunk and its rows' weights, the chunk's total at each point."""

ROWS_ON_A_CPU = 10
NEW_ROWS_ON_A_CPU = 4
NEW_ROWS_ON_A_GPU = 16


def sum_all_rows(term: ChunkTerm, rows: Rows, arm: Array | None) -> Array:
    """Over one arm's rows, or with None over every arm's."""
    return _sum(term, rows, arm, 0, ROWS_ON_A_CPU if on_cpu() else LARGEST_CHUNK)


def sum_new_rows(term: ChunkTerm, rows: Rows, arm: Array | None, first: Array) -> Array:
    """The same from row `first` on, at a cost in proportion to those rows."""
    if on_cpu():
        return _sum(term, rows, arm, first, NEW_ROWS_ON_A_CPU)

    def masked(chunk: Rows, weight: Array) -> Array:
        # To pick out the arm's rows, a GPU would read the whole buffer.
        return term(chunk, weight if arm is None else jnp.where(chunk.arm == arm, weight, 0))

    return sum_chunks(masked, rows, first, NEW_ROWS_ON_A_GPU)


def _sum(term: ChunkTerm, rows: Rows, arm: Array | None, first: Array | int, size: int) -> Array:
    if arm is None or not len(rows.arm):
        return sum_chunks(term, rows, first, size)
    return sum_of_arm(term, rows, arm, first, size)
