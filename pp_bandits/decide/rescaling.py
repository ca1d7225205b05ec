"""Keep a policy's `Units` up to date with its rewards, at a cost linear in the horizon."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core.contracts import State
from pp_bandits.core.records import Observation
from pp_bandits.inference.base import Inference
from pp_bandits.inference.forgetting import remembered
from pp_bandits.kernels.lockstep import when
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target
from pp_bandits.model.units import Units, measure


class Rescaling(NamedTuple):
    """The units are measured again once the rows, or their sum of squares, grow by a tenth."""

    units: Units
    rows: Rows
    """As they came."""
    mean: Array
    rows_left: Array
    squares_left: Array
    measured: Array
    health: dict[str, Array]
    """The counts of the posteriors in earlier units."""

    @classmethod
    def start(cls, units: Units, rows: Rows, health: dict[str, Array]) -> "Rescaling":
        units, none = jax.tree.map(lambda each: jnp.asarray(each, float), units), jnp.zeros(())
        counts = jax.tree.map(lambda each: jnp.zeros((), jnp.result_type(each)), health)
        return cls(units, rows, none, jnp.int32(1), none, jnp.array(False), counts)

    def after(self, target: Target, row: Observation) -> "Rescaling":
        return self._replace(
            rows=target.append(self.rows, row),
            rows_left=self.rows_left - 1,
            squares_left=self.squares_left - (row.reward - self.mean) ** 2,
        )


def rescaled(
    now: Rescaling, target: Target, method: Inference, rows: Rows, posterior: State, key: Array
) -> tuple[Rescaling, Rows, State]:
    """If the units have moved: the rows in the new ones, and a posterior to be fitted afresh."""

    def measured(both: tuple[Rescaling, Units]) -> tuple[Rescaling, Units]:
        kept = remembered(method, now.rows)
        units, mean, squares = measure(now.units, kept)
        rows_left, squares_left = kept.count // 10 + 1, squares / 10
        after = both[0]._replace(mean=mean, rows_left=rows_left, squares_left=squares_left)
        return after._replace(measured=jnp.array(True)), units

    def converted(before: tuple[Rescaling, Rows, State]) -> tuple[Rescaling, Rows, State]:
        raw = now.rows
        x, reward = units.features(raw.x), units.reward(raw.x, raw.reward)

        def update(at: Array, state: State) -> State:
            row = Observation(x=x[at], arm=raw.arm[at], reward=reward[at], prob=jnp.nan * x[0, 0])
            return method.update(target, state, row)

        start = lax.fori_loop(jnp.int32(0), raw.count, update, method.init(target, key))
        health = jax.tree.map(jnp.add, now.health, dict(method.health(before[2])))
        anew = target.rows_from(x, raw.arm, reward, raw.count) if len(rows.arm) else rows
        return before[0]._replace(units=units, health=health), anew, start

    due = (now.rows_left <= 0) | (now.squares_left < 0)
    after, units = when(due, measured, (now, now.units))
    moved = due & (~now.measured | units.is_far_from(now.units))
    return when(moved, converted, (after, rows, posterior))
