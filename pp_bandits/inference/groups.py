"""A loop that few of a batch's runs need, and that only those pay for.

Under vmap, a plain loop does its work for every run as long as any has work left. Between rounds,
a few runs in a hundred need a full fit, so a wide batch would make one at nearly every refit.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from pp_bandits.core.programs import Program, traced

Given = TypeVar("Given")
State = TypeVar("State")

GROUP = 256
"""How many runs step together. Their rows are enough to fill a GPU."""


def while_in_groups(
    has_work: Callable[[State], Array],
    step: Callable[[Given, State], State],
    given: Given,
    state: State,
) -> State:
    """A `while` loop. Under vmap, each turn steps one group of the runs that have work.

    `step` must read nothing of a run but its arguments.
    """

    @custom_vmap
    def loop(program: Program, given: Given, state: State) -> State:
        return lax.while_loop(has_work, lambda now: program(given, now), state)

    @loop.def_vmap
    def _(
        n_runs: int, is_batched: list[Any], program: Program, given: Given, state: State
    ) -> tuple[State, Any]:
        _, given_is_batched, state_is_batched = is_batched
        given_axes = jax.tree.map(lambda batched: 0 if batched else None, given_is_batched)

        def for_each_run(leaf: Array, batched: bool) -> Array:
            return leaf if batched else jnp.broadcast_to(leaf, (n_runs, *leaf.shape))

        def step_group(states: State) -> State:
            # Spare places in the group repeat the last run, and their results are dropped.
            waiting = jax.vmap(has_work)(states)
            runs = jnp.flatnonzero(waiting, size=min(GROUP, n_runs), fill_value=n_runs)

            def of_group(leaf: Array, batched: bool = True) -> Array:
                return leaf.at[runs].get(mode="clip") if batched else leaf

            stepped = jax.vmap(program, (given_axes, 0))(
                jax.tree.map(of_group, given, given_is_batched), jax.tree.map(of_group, states)
            )
            return jax.tree.map(
                lambda old, new: old.at[runs].set(new, mode="drop"), states, stepped
            )

        def any_has_work(states: State) -> Array:
            return jax.vmap(has_work)(states).any()

        states = jax.tree.map(for_each_run, state, state_is_batched)
        return lax.while_loop(any_has_work, step_group, states), jax.tree.map(lambda _: True, state)

    # The rule runs later, so the step is traced now, and its numbers are passed as arguments.
    return loop(traced(step, given, state), given, state)
