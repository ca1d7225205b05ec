"""The observations so far, in buffers of fixed size, so that nothing recompiles as they fill."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core.runtime import on_cpu
from pp_bandits.kernels.lockstep import largest_of_any_run
from pp_bandits.kernels.slices import entry, with_entry

LARGEST_CHUNK = 512
Total = TypeVar("Total")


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

    @property
    def weights(self) -> Array:
        """`weight`, or ones, `[capacity]`."""
        return jnp.ones(jnp.shape(self.arm)) if self.weight is None else self.weight


def by_column(function: Callable[[Array], Array], rows: Rows) -> Rows:
    return jax.tree.map(lambda column: function(column) if column.ndim else column, rows)


def rows_at(rows: Rows, index: Array) -> Rows:
    return by_column(lambda column: column.at[index].get(mode="clip"), rows)


def latest_rows(rows: Rows, n: int) -> Rows:
    """The last `n` rows, or as many as there are, in buffers of that size."""
    n = min(n, len(rows.arm))
    first = jnp.maximum(rows.count - n, 0)
    latest = by_column(lambda column: lax.dynamic_slice_in_dim(column, first, n), rows)
    return replace(latest, count=rows.count - first)


def padded(rows: Rows, is_data: Array) -> Rows:
    """With the first row. A model may be NaN on others, and a masked NaN spoils a gradient."""
    return by_column(lambda c: jnp.where(is_data.reshape(-1, *[1] * (c.ndim - 1)), c, c[:1]), rows)


def normalised(rows: Rows) -> Rows:
    """Rows that someone else built, in our types."""
    x, reward = jnp.asarray(rows.x, float), jnp.asarray(rows.reward, float)
    arm, count = jnp.asarray(rows.arm, jnp.int32), jnp.asarray(rows.count, jnp.int32)
    weight = None if rows.weight is None else jnp.asarray(rows.weight, float)
    return Rows(x=x, arm=arm, reward=reward, count=jnp.minimum(count, len(arm)), weight=weight)


def fading(discount: Array | float, age: Array) -> Array:
    """The weight of rows of this age. Unlike a power, it is vectorised."""
    return jnp.exp(jnp.log(discount) * jnp.maximum(age, 0).astype(float))


def sum_chunks(term: Callable[[Rows, Array], Any], rows: Rows, first: Any, size: int) -> Any:
    """Add up `term(chunk, weight)` over rows `first` to `count`, at a cost linear in that span.

    Rows outside the span have weight 0. Chunks go back from the last row, so a run's sum is
    rounded alike however far back the runs in lockstep with it must go.
    """
    if not len(rows.arm):
        rows = by_column(lambda column: jnp.zeros((1, *column.shape[1:]), column.dtype), rows)
    term, size = jax.jit(term), min(size, len(rows.arm))

    def chunk_before(end: Array) -> Any:
        start = jnp.maximum(end - size, 0)
        index = start + jnp.arange(size, dtype=jnp.int32)
        chunk = by_column(lambda column: lax.dynamic_slice_in_dim(column, start, size), rows)
        chunk, inside = padded(chunk, index < end), (index >= first) & (index < end)
        return term(chunk, jnp.where(inside, chunk.weights, 0.0).astype(float))

    def add(done: Array, total: Any) -> Any:
        return jax.tree.map(jnp.add, total, chunk_before(rows.count - done * size))

    if size == len(rows.arm) and not on_cpu():
        # One chunk needs no loop, at which a GPU would wait. With no rows, it may hold anything.
        total = chunk_before(rows.count)
        return jax.tree.map(lambda part: jnp.where(rows.count > first, part, 0), total)
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(chunk_before, rows.count))
    is_whole = isinstance(first, int) and not first
    span = rows.count if is_whole else largest_of_any_run(rows.count - first)
    return lax.fori_loop(jnp.int32(0), (span + size - 1) // size, add, zero)


def sum_of_arm(
    term: Callable[[Rows, Array], Total], rows: Rows, arm: Array, first: Array | int, size: int
) -> Total:
    """As `sum_chunks` over one arm's rows, at a cost that does not grow with the other arms."""
    term = jax.jit(term)

    def term_at(positions: Array, is_picked: Array) -> Total:
        chunk = rows_at(rows, jnp.where(is_picked, positions, 0))  # Padding may hold anything.
        return term(chunk, jnp.where(is_picked, chunk.weights, 0.0).astype(float))

    shapes = jax.eval_shape(term_at, jnp.zeros(size, jnp.int32), jnp.zeros(size, bool))
    zero = jax.tree.map(jnp.zeros_like, shapes)
    add_chunks = _pick_rows_singly if on_cpu() else _pick_rows_by_rank
    return add_chunks(term_at, zero, rows, arm, jnp.asarray(first, jnp.int32), size)


class _Picking(NamedTuple):
    next_row: Array
    n_picked: Array
    positions: Array


def _pick_rows_singly(
    term_at: Callable[[Array, Array], Total],
    zero: Total,
    rows: Rows,
    arm: Array,
    first: Array,
    size: int,
) -> Total:
    """It reads only the rows from `first` on, but a GPU would wait for the host at each."""

    def has_room(picking: _Picking) -> Array:
        return (picking.next_row < rows.count) & (picking.n_picked < size)

    def pick(picking: _Picking) -> _Picking:
        # Every row is written, and the next overwrites it if it is another arm's.
        is_arms = entry(rows.arm, picking.next_row) == arm
        return _Picking(
            next_row=picking.next_row + 1,
            n_picked=picking.n_picked + is_arms.astype(jnp.int32),
            positions=with_entry(picking.positions, picking.next_row, picking.n_picked),
        )

    def add_chunk(so_far: tuple[Array, Total]) -> tuple[Array, Total]:
        row, total = so_far
        empty = _Picking(next_row=row, n_picked=jnp.int32(0), positions=jnp.full(size, row))
        full = lax.while_loop(has_room, pick, empty)
        is_picked = jnp.arange(size, dtype=jnp.int32) < full.n_picked
        return full.next_row, jax.tree.map(jnp.add, total, term_at(full.positions, is_picked))

    _, total = lax.while_loop(lambda so_far: so_far[0] < rows.count, add_chunk, (first, zero))
    return total


def _pick_rows_by_rank(
    term_at: Callable[[Array, Array], Total],
    zero: Total,
    rows: Rows,
    arm: Array,
    first: Array,
    size: int,
) -> Total:
    """It ranks the arm's rows in one pass over the whole buffer, and waits once for each chunk."""
    position = jnp.arange(len(rows.arm), dtype=jnp.int32)
    is_arms = (rows.arm == arm) & (position >= first) & (position < rows.count)
    rank = jnp.cumsum(is_arms, dtype=jnp.int32)
    n_rows = rank[-1]

    def add_chunk(number: Array, total: Total) -> Total:
        wanted = number * size + jnp.arange(1, size + 1, dtype=jnp.int32)
        positions = jnp.searchsorted(rank, wanted, method="scan_unrolled")
        return jax.tree.map(jnp.add, total, term_at(positions, wanted <= n_rows))

    n_chunks = (largest_of_any_run(n_rows) + size - 1) // size
    return lax.fori_loop(jnp.int32(0), n_chunks, add_chunk, zero)
