"""Keep a policy's `Units` up to date with its rewards, at a cost linear in the horizon."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core.contracts import State
from pp_bandits.core.records import Observation
from pp_bandits.gaussian.newton import where
from pp_bandits.inference.base import Inference
from pp_bandits.kernels.lockstep import when
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target
from pp_bandits.model.units import Units, measure

EPSILON = float(jnp.finfo(jnp.float32).eps)
"""A noise variance below this share of the rewards' is lost in rounding."""


class Rescaling(NamedTuple):
    """The units are measured again once the rows, or their sum of squares, grow by a tenth."""

    rows: Rows
    """As they came."""
    mean: Array
    rows_left: Array
    squares_left: Array
    measured: Array
    health: dict[str, Array]
    """The counts of the posteriors in earlier units."""

    @classmethod
    def start(cls, rows: Rows, health: dict[str, Array]) -> "Rescaling":
        none = jnp.zeros(())
        counts = jax.tree.map(lambda each: jnp.zeros((), jnp.result_type(each)), health)
        return cls(rows, none, jnp.int32(1), none, jnp.array(False), counts)

    @property
    def is_due(self) -> Array:
        return (self.rows_left <= 0) | (self.squares_left < 0)

    def after(self, target: Target, row: Observation) -> "Rescaling":
        rows = target.append(self.rows, row)
        left = self.squares_left - (row.reward - self.mean) ** 2
        return self._replace(rows=rows, rows_left=self.rows_left - 1, squares_left=left)


def rescaled(
    now: Rescaling, target: Target, method: Inference, rows: Rows, posterior: State, key: Array
) -> tuple[Any, ...]:
    """Whether the units have moved; then `now`, the units, the rows in them and the posterior."""
    last: Any = target.units

    def measured(both: tuple[Rescaling, Units]) -> tuple[Rescaling, Units]:
        # Both loops read what they change, or XLA would move their work out, to every refit.
        count = jnp.where(both[0].is_due, now.rows.count, 0)
        kept = target.remembered(replace(now.rows, count=count))
        units, mean, squares = measure(last, kept)
        rows_left, squares_left = kept.count // 10 + 1, squares / 10
        after = both[0]._replace(mean=mean, rows_left=rows_left, squares_left=squares_left)
        health = dict(after.health)
        if "rounded_fits" in health and mean.dtype == jnp.float32 and last.noise_is != "given":
            is_lost = units.noise**2 * kept.count.astype(float) < 2 * EPSILON * squares
            health["rounded_fits"] += is_lost.astype(jnp.int32)
        return after._replace(measured=jnp.array(True), health=health), units

    def converted(before: tuple[Any, ...]) -> tuple[Any, ...]:
        raw, units = now.rows, where(before[1].is_far_from(new) | ~now.measured, new, before[1])
        x, reward = units.features(raw.x), units.reward(raw.x, raw.reward)

        def update(at: Array, state: State) -> State:
            row = Observation(x=x[at], arm=raw.arm[at], reward=reward[at], prob=jnp.nan * x[0, 0])
            return method.update(target, state, row)

        start = lax.fori_loop(jnp.int32(0), raw.count, update, method.init(target, key))
        health = jax.tree.map(jnp.add, now.health, dict(method.health(posterior)))
        anew = replace(raw, x=x, reward=reward) if len(rows.arm) else rows
        return after._replace(health=health), units, anew, start

    after, new = when(now.is_due, measured, (now, last))
    moved = now.is_due & (~now.measured | new.is_far_from(last))
    kept = after, replace(last, freedom=new.freedom), rows, posterior
    return moved, *when(moved, converted, kept)
