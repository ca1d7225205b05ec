"""A loop that few of the runs in a batch need at any one time.

Under vmap, `lax.while_loop` runs its body for every lane until the last one is done. Where one lane
in fifty has work, and another does at the next call, nearly all of that is thrown away. Here the
lanes that have work queue for a small number of slots instead. No lane's result depends on another.
"""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.tree_util import Partial

from pp_bandits.core.runtime import on_cpu

State = TypeVar("State")
Result = TypeVar("Result")

LANES_A_SLOT = 32
FEWEST_SLOTS = 256
"""With a thousand rows or particles each, so many fill a GPU. Fewer would only add turns."""


class _Loop(NamedTuple):
    goes_on: Partial
    step: Partial


class _Axis(NamedTuple):
    """One enclosing vmap."""

    size: int
    varies: tuple[bool, ...]
    """Whether each array of the `_Loop` has this axis. Those that do not are never copied."""


class _Queue(NamedTuple, Generic[State]):
    states: State
    is_waiting: Array


def queued_while_loop(goes_on: Partial, step: Partial, state: State) -> State:
    """As `lax.while_loop`. The functions close over no array: they hold theirs as a `Partial`."""
    if on_cpu():  # It advances such runs one at a time.
        return lax.while_loop(goes_on, step, state)
    return _within((), _Loop(goes_on, step), state)


def _within(axes: tuple[_Axis, ...], loop: _Loop, states: State) -> State:
    """The loop within these vmaps, outermost first, ready for another to be put round it."""

    @custom_vmap
    def run(loop: _Loop, states: State) -> State:
        if not axes:
            return lax.while_loop(loop.goes_on, loop.step, states)
        return _serve(axes, loop, states)

    @run.def_vmap
    def _(
        size: int, batched: tuple[_Loop, State], loop: _Loop, states: State
    ) -> tuple[State, State]:
        def for_every_lane(leaf: Array, is_batched: bool) -> Array:
            return leaf if is_batched else jnp.broadcast_to(leaf, (size, *jnp.shape(leaf)))

        outer = _Axis(size=size, varies=tuple(jax.tree.leaves(batched[0])))
        states = jax.tree.map(for_every_lane, states, batched[1])
        return _within((outer, *axes), loop, states), jax.tree.map(lambda _: True, states)

    return run(loop, states)


def _serve(axes: tuple[_Axis, ...], loop: _Loop, states: State) -> State:
    """At each turn, take one step in as many of the waiting lanes as there are slots."""
    shape = tuple(axis.size for axis in axes)
    n_lanes = math.prod(shape)
    n_slots = min(n_lanes, max(FEWEST_SLOTS, n_lanes // LANES_A_SLOT))

    def step_in(lane: Array, state: State) -> _Queue[State]:
        of_lane = _loop_in(lane, axes, loop)
        state = of_lane.step(state)
        return _Queue(states=state, is_waiting=of_lane.goes_on(state))

    def turn(queue: _Queue[State]) -> _Queue[State]:
        lanes = jnp.flatnonzero(queue.is_waiting, size=n_slots, fill_value=n_lanes)
        # A spare slot repeats the first, so that it keeps none waiting, and its result is dropped.
        sources = jnp.where(lanes < n_lanes, lanes, lanes[0])
        served = jax.vmap(step_in)(sources, jax.tree.map(lambda leaf: leaf[sources], queue.states))
        return jax.tree.map(lambda old, new: old.at[lanes].set(new, mode="drop"), queue, served)

    is_waiting = _in_every_lane(lambda loop, state: loop.goes_on(state), axes, loop)(loop, states)
    queue = _Queue(states=states, is_waiting=is_waiting)
    queue = jax.tree.map(lambda leaf: leaf.reshape(n_lanes, *leaf.shape[len(shape) :]), queue)
    queue = lax.while_loop(lambda queue: queue.is_waiting.any(), turn, queue)
    return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), queue.states)


def _loop_in(lane: Array, axes: tuple[_Axis, ...], loop: _Loop) -> _Loop:
    """With one lane's own arrays."""
    place = jnp.unravel_index(lane, [axis.size for axis in axes])
    leaves, structure = jax.tree.flatten(loop)
    for number, leaf in enumerate(leaves):
        index = tuple(at for at, axis in zip(place, axes, strict=True) if axis.varies[number])
        leaves[number] = leaf[index] if index else leaf
    return jax.tree.unflatten(structure, leaves)


def _in_every_lane(
    function: Callable[[_Loop, State], Result], axes: tuple[_Axis, ...], loop: _Loop
) -> Callable[[_Loop, State], Result]:
    for axis in reversed(axes):
        mapped = [0 if varies else None for varies in axis.varies]
        function = jax.vmap(function, (jax.tree.unflatten(jax.tree.structure(loop), mapped), 0))
    return function
