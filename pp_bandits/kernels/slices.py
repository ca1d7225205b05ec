"""Read and write at an index that is known to be in range, in a way that XLA does in place."""

import jax.numpy as jnp
from jax import Array, lax


def _corner(array: Array, index: tuple[Array, ...]) -> tuple[Array, ...]:
    return *index, *[jnp.int32(0)] * (array.ndim - len(index))


def entry(array: Array, *index: Array) -> Array:
    shape = array.shape[len(index) :]
    sizes = (1,) * len(index) + shape
    found = lax.dynamic_slice(array, _corner(array, index), sizes, allow_negative_indices=False)
    return found.reshape(shape)


def with_entry(array: Array, value: Array, *index: Array) -> Array:
    value, corner = lax.expand_dims(value, range(len(index))), _corner(array, index)
    return lax.dynamic_update_slice(array, value, corner, allow_negative_indices=False)
