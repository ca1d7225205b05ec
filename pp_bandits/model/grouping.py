"""Add up rows a block at a time, so that a row costs the same however many arms there are."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.kernels.slices import entry, with_entry
from pp_bandits.model.rows import Rows


class _Queues(NamedTuple):
    """For each arm, the numbers of the rows that wait to be added."""

    next_row: Array
    lengths: Array
    rows: Array


def sum_by_arm(term: Callable[..., Any], at: Gaussian, rows: Rows, first: Any, size: int) -> Any:
    """As `sum_chunks`, for the expansion `term(block, chunk, weight)` of one arm's rows."""

    def fill(queues: _Queues) -> _Queues:
        def add(both: tuple[_Queues, Array]) -> tuple[_Queues, Array]:
            row, lengths, waiting = both[0]
            arm = entry(rows.arm, row)
            length = entry(lengths, arm)
            waiting = with_entry(waiting, row, arm, length)
            return _Queues(row + 1, with_entry(lengths, length + 1, arm), waiting), length + 1

        def has_room(both: tuple[_Queues, Array]) -> Array:
            return (both[0].next_row < rows.count) & (both[1] < size)

        return lax.while_loop(has_room, add, (queues, jnp.int32(0)))[0]

    def add_longest(both: tuple[_Queues, Any]) -> tuple[_Queues, Any]:
        queues, (energy, *sums) = fill(both[0]), both[1]
        arm = queues.lengths.argmax().astype(jnp.int32)
        index = entry(queues.rows, arm)
        chunk = jax.tree.map(lambda c: c.at[index].get(mode="clip") if c.ndim else c, rows)
        waits = jnp.arange(size, dtype=jnp.int32) < entry(queues.lengths, arm)
        weight = jnp.where(waits, 1.0 if rows.weight is None else chunk.weight, 0.0).astype(float)
        own, *parts = term(jax.tree.map(lambda each: entry(each, arm)[None], at), chunk, weight)
        sums = jax.tree.map(lambda a, b: with_entry(a, entry(a, arm) + b[0], arm), sums, parts)
        emptied = with_entry(queues.lengths, jnp.int32(0), arm)
        return queues._replace(lengths=emptied), (energy + own, *sums)

    def unfinished(both: tuple[_Queues, Any]) -> Array:
        return (both[0].next_row < rows.count) | (both[0].lengths.max() > 0)

    first, n_arms = jnp.asarray(first, jnp.int32), len(at.mean)
    empty = _Queues(first, jnp.zeros(n_arms, jnp.int32), jnp.full((n_arms, size), first))
    zero = jnp.zeros(()), jnp.zeros_like(at.mean), jnp.zeros_like(at.root)
    return lax.while_loop(unfinished, add_longest, (empty, zero))[1]
