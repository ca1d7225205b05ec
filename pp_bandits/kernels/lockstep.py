"""Control flow that stays cheap when runs advance together under vmap."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap


@custom_vmap
def largest_of_any_run(value: Array) -> Array:
    """One bound for all runs, so that a loop up to it can slice where it would have to gather."""
    return value


@largest_of_any_run.def_vmap
def _(size: int, batched: list[bool], value: Array) -> tuple[Array, bool]:
    return largest_of_any_run(value.max(0) if batched[0] else value), False


def when(condition: Array, change: Callable[[Any], Any], state: Any) -> Any:
    """`change(state)` if the condition holds. Unlike `lax.cond`, a loop updates in place."""
    return lax.fori_loop(jnp.int32(0), condition.astype(jnp.int32), lambda _, s: change(s), state)
