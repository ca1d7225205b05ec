"""Control flow that stays cheap when runs advance together under vmap."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

State = TypeVar("State")


@custom_vmap
def largest_of_any_run(value: Array) -> Array:
    """One bound for all runs, so that a loop up to it can slice where it would have to gather."""
    return value


@largest_of_any_run.def_vmap
def _(size: int, batched: list[bool], value: Array) -> tuple[Array, bool]:
    return largest_of_any_run(value.max(0) if batched[0] else value), False


def when(condition: Array | bool, change: Callable[[State], State], state: State) -> State:
    """`change(state)` if the condition holds. Unlike `lax.cond`, a loop updates in place."""
    if isinstance(condition, bool):
        return change(state) if condition else state
    return lax.fori_loop(jnp.int32(0), condition.astype(jnp.int32), lambda _, s: change(s), state)


def repeat(
    change: Callable[[State], State],
    state: State,
    as_long_as: Callable[[State], Array],
    times: int | None,
) -> State:
    """A `while` loop. If it is known how many `times` it turns, a GPU need not ask the host."""
    if times is None:
        return lax.while_loop(as_long_as, change, state)
    if times <= 1:
        return when(times == 1, change, state)
    return lax.scan(lambda now, _: (change(now), None), state, length=times)[0]
