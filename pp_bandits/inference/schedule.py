"""The plan by which a Gaussian follows its rows, at a cost linear in their number.

Each block is on its own: an arm's weights where arms are independent, else all the weights. New
rows are folded into a block. It visits all its rows again in a round of full fits, which comes when
the run's rows have grown by a tenth, and so at once for all the runs in lockstep. It does so sooner
if an arm's rows have grown by half. `refits.py` carries the plan out, and makes a task dearer if it
fails.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels.slices import entry
from pp_bandits.model.rows import Rows, fading, latest_rows

# A block's tasks, from the cheapest.
REST = 0
FOLD = 1
"""Fit the new rows alone, with the last fit as their prior."""
FULL = 2
"""Fit all the rows, starting from the last fit."""
RESTART = 3
"""Fit all the rows, starting from the prior or from the best of several searches."""

# Growth by one part in so many.
A_HALF = 2
A_TENTH = 10
A_TWENTIETH = 20

FADED_AT_FULL_FIT = 0.62
"""Under a discount, a full fit is due once the last one's rows weigh no more than this."""


class Counters(NamedTuple):
    """How many rows there were, when each kind of work was last done."""

    pulls: Array
    """Each arm's rows, at the last refit."""
    pulls_at_full_fit: Array
    rows_at_full_fit: Array
    """The run's rows, at each block's last full fit."""
    rows_at_round: Array
    rows_at_restart: Array
    """One more than the run's rows, so that 0 is never."""

    @classmethod
    def zeros(cls, n_arms: int, n_blocks: int) -> "Counters":
        return cls(
            pulls=jnp.zeros(n_arms, jnp.int32),
            pulls_at_full_fit=jnp.zeros(n_arms, jnp.int32),
            rows_at_full_fit=jnp.zeros(n_blocks, jnp.int32),
            rows_at_round=jnp.zeros((), jnp.int32),
            rows_at_restart=jnp.zeros((), jnp.int32),
        )

    def after(self, plan: "Plan", done: Array) -> "Counters":
        """`done` is the dearest task that each block came to."""
        was_full = done >= FULL
        has_restarted = (done == RESTART).any()
        return Counters(
            pulls=plan.pulls,
            pulls_at_full_fit=jnp.where(was_full, plan.pulls, self.pulls_at_full_fit),
            rows_at_full_fit=jnp.where(was_full, plan.n_rows, self.rows_at_full_fit),
            rows_at_round=jnp.where(plan.is_round, plan.n_rows, self.rows_at_round),
            rows_at_restart=jnp.where(has_restarted, plan.n_rows + 1, self.rows_at_restart),
        )


class GaussianState(NamedTuple):
    gaussian: Gaussian
    latest: Gaussian
    """Where the last search ended, and the next begins. It is `gaussian` unless that fit failed."""
    anchor: Array
    """The mean at each block's last full fit."""
    failed: Array
    """Whether each block's last fit failed."""
    counters: Counters
    failed_fits: Array
    flat_fits: Array
    unsuited_fits: Array | None = None
    """1 for a model whose posterior no Gaussian is near."""

    @classmethod
    def at(cls, start: Gaussian, n_arms: int) -> "GaussianState":
        n_blocks = len(start.mean)
        return cls(
            gaussian=start,
            latest=start,
            anchor=start.mean,
            failed=jnp.zeros(n_blocks, bool),
            counters=Counters.zeros(n_arms, n_blocks),
            failed_fits=jnp.zeros((), jnp.int32),
            flat_fits=jnp.zeros((), jnp.int32),
        )

    def health(self) -> dict[str, Array]:
        gaussian = self.gaussian
        rounding = jnp.finfo(gaussian.mean.dtype).eps * jnp.abs(gaussian.centre)
        counts = {"failed_fits": self.failed_fits, "flat_fits": self.flat_fits}
        if self.unsuited_fits is not None:
            counts["unsuited_fits"] = self.unsuited_fits
        return counts | {"rounded_fits": (rounding > 2 * gaussian.sd).any().astype(jnp.int32)}


class Plan(NamedTuple):
    tasks: Array
    """REST, FOLD, FULL or RESTART, for each block."""
    is_round: Array
    n_rows: Array
    pulls: Array


@kernel("searches", "fold_rows")
def plan(
    state: GaussianState,
    rows: Rows,
    first: Array,
    discount: Array | float | None,
    *,
    searches: bool,
    fold_rows: int | None,
) -> Plan:
    """What each block is to do, when `state` stands for the rows before `first`.

    `searches` says whether a better mode is to be sought from time to time. `fold_rows` is the most
    rows that a fold can take, if there is such a limit.
    """
    counters = state.counters
    is_afresh = first == 0
    pulls_before = jnp.where(is_afresh, 0, counters.pulls)
    pulls = _with_new_pulls(pulls_before, rows, first, fold_rows)

    is_round = has_grown(rows.count, counters.rows_at_round, A_TENTH)
    growth_for_full_fit = jnp.where(is_round, A_TWENTIETH, A_HALF).astype(jnp.int32)
    is_due = has_grown(pulls, counters.pulls_at_full_fit, growth_for_full_fit)
    has_new_rows = pulls > pulls_before
    if len(state.failed) == 1:  # One block has all the arms.
        is_due = is_due.any()[None]
        has_new_rows = has_new_rows.any()[None]

    is_due |= is_afresh | state.failed
    if discount is not None:
        is_due |= fading(discount, rows.count - counters.rows_at_full_fit) < FADED_AT_FULL_FIT
    if fold_rows is not None:
        is_due |= rows.count - first > fold_rows

    tasks = jnp.where(is_due, FULL, jnp.where(has_new_rows, FOLD, REST)).astype(jnp.int32)
    if searches:
        is_time_to_search = has_grown(rows.count + 1, counters.rows_at_restart, A_HALF)
        tasks = jnp.where(is_time_to_search, RESTART, tasks)
    return Plan(tasks=tasks, is_round=is_round | is_afresh, n_rows=rows.count, pulls=pulls)


def has_grown(count: Array, at_full_fit: Array, part: Array | int = A_TENTH) -> Array:
    """Whether a count has grown by one part in `part`."""
    return (count > at_full_fit) & (count - at_full_fit >= at_full_fit // part)


def _with_new_pulls(pulls: Array, rows: Rows, first: Array, fold_rows: int | None) -> Array:
    if not len(rows.arm):
        return pulls

    def one_hot(arm: Array) -> Array:
        return jax.nn.one_hot(arm, len(pulls), dtype=jnp.int32)

    if fold_rows is None:
        return lax.fori_loop(
            first, rows.count, lambda row, total: total + one_hot(entry(rows.arm, row)), pulls
        )
    # Rows beyond a fold's reach go uncounted. They get a full fit now, and counts that are too low
    # only bring the next ones sooner.
    latest = latest_rows(rows, fold_rows)
    age = latest.count - jnp.arange(len(latest.arm), dtype=jnp.int32)
    is_new = (age > 0) & (age <= rows.count - first)
    return pulls + jnp.where(is_new[:, None], one_hot(latest.arm), 0).sum(0, dtype=jnp.int32)
