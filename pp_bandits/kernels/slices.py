"""Read and write at an index that is known to be in range, in a way that XLA does in place."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

Tree = TypeVar("Tree")


def _corner(array: Array, index: tuple[Array, ...]) -> tuple[Array, ...]:
    return *index, *[jnp.int32(0)] * (array.ndim - len(index))


def entry(array: Array, *index: Array) -> Array:
    shape = array.shape[len(index) :]
    sizes = (1,) * len(index) + shape
    block = lax.dynamic_slice(array, _corner(array, index), sizes, allow_negative_indices=False)
    return block.reshape(shape)


def with_entry(array: Array, value: Array, *index: Array) -> Array:
    value = lax.expand_dims(value, range(len(index)))
    corner = _corner(array, index)
    return lax.dynamic_update_slice(array, value, corner, allow_negative_indices=False)


def with_slot(series: Tree, values: Tree, slot: Array | int) -> Tree:
    """`values` in one place along the first axis of each of a pytree's arrays."""

    def put(array: Array, value: Array) -> Array:
        return lax.dynamic_update_index_in_dim(array, value, slot, 0)

    return jax.tree.map(put, series, values)
