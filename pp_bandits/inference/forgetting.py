"""Forget old rows: weigh them down by a discount, or keep only a window of the latest."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pp_bandits.core.contracts import State
from pp_bandits.core.settings import pytree
from pp_bandits.inference.base import Inference, Sample
from pp_bandits.inference.forwarding import Forwarding
from pp_bandits.model.rows import Rows, is_untouched
from pp_bandits.model.target import Target

NEGLIGIBLE_WEIGHT = 1e-4


def forgetful(method: Inference, discount: float | None, window: int | None) -> Inference:
    if window is None and discount in (None, 1):
        return method
    # All the rows beyond this many weigh, together, a negligible share of the whole.
    kept = window or math.ceil(math.log(NEGLIGIBLE_WEIGHT) / math.log(discount or 1))
    kept = min(kept, 2**30)
    weight = None if discount is None else float(discount)
    return Forgetting(method, weight, np.array(kept, np.int32), 1 << (kept - 1).bit_length())


def remembered(method: Inference, rows: Rows) -> Rows:
    return method._remembered(rows) if isinstance(method, Forgetting) else rows


@pytree("inner", "discount", "kept")
@dataclass(frozen=True, eq=False)
class Forgetting(Forwarding):
    """Refits `inner` on the last `kept` rows, each weighing `discount` times as much as the next.

    `room` is a round number of at least `kept`, so that similar settings share compiled code.
    """

    discount: Any
    kept: Any
    room: int

    def specialise(self, target: Target) -> Inference:
        inner = self.inner.specialise(target)
        if own_way := inner._forgetting(self.discount, self.kept, self.room):
            return own_way
        if not inner.forgets:
            raise ValueError(
                f"{type(inner).__name__} cannot forget; if its refit starts afresh from the rows "
                "that it is given and honours rows.weight, set forgets = True on it"
            )
        return replace(self, inner=inner)

    def refit(self, target: Target, state: State, rows: Rows, key: Array) -> State:
        if self.discount is not None and is_untouched(rows):
            quick = self.inner._refit_fading(
                target, state, rows, self.discount, self.kept, self.room
            )
            if quick is not None:
                return quick
        return self.inner.refit(target, state, self._remembered(rows), key)

    def sample(
        self, target: Target, state: State, rows: Rows, key: Array, *, chains: int, draws: int
    ) -> Sample:
        kept = self._remembered(rows)
        return self.inner.sample(target, state, kept, key, chains=chains, draws=draws)

    def _closing_health(
        self, target: Target, state: State, rows: Rows, key: Array
    ) -> dict[str, Array]:
        return self.inner._closing_health(target, state, self._remembered(rows), key)

    def _remembered(self, rows: Rows) -> Rows:
        room, count = min(self.room, len(rows.arm)), jnp.minimum(rows.count, self.kept)
        place = jnp.arange(room, dtype=jnp.int32)
        # Near the buffer's end a slice must start early, and is then turned into place.
        first = rows.count - count
        start = jnp.minimum(first, len(rows.arm) - room)

        def latest(column: Array) -> Array:
            return jnp.roll(lax.dynamic_slice_in_dim(column, start, room), start - first, 0)

        ages = jnp.maximum(count - 1 - place, 0).astype(float)
        return Rows(
            x=latest(rows.x),
            arm=latest(rows.arm),
            reward=latest(rows.reward),
            count=count,
            weight=None if self.discount is None else self.discount**ages,
        )
