"""Checks, made while tracing, of what an extension's methods return."""

from typing import cast

import jax
import jax.numpy as jnp

from pp_bandits.core.contracts import Policy, State
from pp_bandits.core.overrides import depth
from pp_bandits.core.records import Choice, Context


def has_shape(what: str, value: object, shape: tuple[int, ...]) -> None:
    if not (isinstance(value, int | float) or hasattr(value, "shape")):
        raise ValueError(f"{what} must be an array of shape {shape}, not {type(value).__name__}")
    actual = jnp.shape(cast(jax.Array, value))
    if actual != shape:
        raise ValueError(f"{what} must have shape {shape}, not {actual}")


def is_choice(method: str, choice: object, n_arms: int) -> None:
    if not isinstance(choice, Choice):
        raise ValueError(f"{method} must return pb.Choice(arm=...)")
    has_shape(f"the arm from {method}", choice.arm, ())
    if not jnp.issubdtype(jnp.result_type(choice.arm), jnp.integer):
        raise ValueError(f"the arm from {method} must be an integer")
    if choice.probs is not None:
        has_shape(f"the probs from {method}", choice.probs, (n_arms,))


def same_structure(method: str, before: State, after: State) -> None:
    """A compiled loop needs a state whose structure, shapes and types never change."""
    layout: object = jax.tree.structure(after)
    if layout != jax.tree.structure(before):
        given = "None; is a return missing?" if after is None else layout
        raise ValueError(f"{method} must return a state like the one it was given, not {given}")
    pairs = zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True)
    for (path, old), new in pairs:
        old = jax.typeof(old)
        new = jax.typeof(new)
        if old.shape != new.shape or (old.dtype != new.dtype and not old.weak_type):
            raise ValueError(
                f"{method} changes state{jax.tree_util.keystr(path)} from {old.dtype}"
                f"{list(old.shape)} to {new.dtype}{list(new.shape)}; shapes and types must stay "
                "as init made them"
            )


def choice_of(policy: Policy, state: State, context: Context, key: jax.Array) -> Choice:
    """A policy whose own `choose` would be passed over is refused, since it sees only `x`."""
    # The lower depth is that of the method which was written later.
    choose_depth = depth(type(policy), "choose")
    choose_in_depth = depth(type(policy), "choose_in")
    if context.available is None and context.arm_x is None:
        if choose_depth <= choose_in_depth or "choose" in vars(policy):
            return policy.choose(state, context.x, key)
    elif choose_depth < choose_in_depth:
        raise ValueError(
            f"{type(policy).__name__} cannot honour `available` or `arm_x`, since its choose sees "
            "only x; give it choose_in(state, context, key)"
        )
    return policy.choose_in(state, context, key)
