"""A pytree as a few arrays. Handing one to a compiled program costs more than a small step does."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp

from pp_bandits.core.trees import Packed

LARGEST_JOINED = 1024
"""Larger arrays stay apart, so that a program can update them in place."""


def bundled(value: Any) -> Packed:
    """Within a trace: join the small arrays of each type."""
    leaves, structure = jax.tree.flatten(value)
    members: dict[Any, list[int]] = {}
    for at, leaf in enumerate(leaves):
        kind = jax.typeof(leaf)
        is_key = jax.dtypes.issubdtype(kind.dtype, jax.dtypes.prng_key)
        apart = is_key or kind.weak_type or kind.size > LARGEST_JOINED
        members.setdefault((at,) if apart else kind.dtype.name, []).append(at)
    groups = tuple(map(tuple, members.values()))
    arrays = [
        jnp.concatenate([jnp.ravel(leaves[at]) for at in group]) if group[1:] else leaves[group[0]]
        for group in groups
    ]
    return Packed(arrays, _layout(structure, tuple(map(jnp.shape, leaves)), groups))


@functools.lru_cache(maxsize=256)
def _layout(structure: Any, shapes: Any, groups: Any) -> Any:
    """One object for equal layouts, so that comparing them is comparing identities."""

    def unpack(arrays: list[Any]) -> Any:
        leaves: dict[int, Any] = {}
        for array, group in zip(arrays, groups, strict=True):
            ends = list(itertools.accumulate(math.prod(shapes[at]) for at in group))
            parts = jnp.split(array, ends[:-1]) if group[1:] else [array]
            leaves |= {at: part.reshape(shapes[at]) for at, part in zip(group, parts, strict=True)}
        return structure.unflatten(leaves[at] for at in range(len(shapes)))

    return unpack
