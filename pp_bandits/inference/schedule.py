"""The one schedule on which a Gaussian follows its rows, at a cost linear in their number.

Each block is on its own: an arm's weights where arms are independent, else all the weights. New
rows are folded into a block. It visits all its rows again in a round of full fits, which comes when
the run's rows have grown by a tenth, and so at once for all the runs in lockstep. It does so sooner
if an arm's rows have grown by half, its predictors have moved far, or a fold fails. If that fails
too, it starts anew from the prior.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core.runtime import on_cpu
from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.gaussian.newton import Optimum, where
from pp_bandits.inference import modes
from pp_bandits.inference.weights import log_densities
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels.lockstep import largest_of_any_run
from pp_bandits.kernels.slices import entry, with_entry
from pp_bandits.model.rows import Rows, fading, rows_at
from pp_bandits.model.structure import Structure

REST, FOLD, FULL, RESTART = range(4)
"""What a block is to do next, from the cheapest."""
SAMPLED_ROWS, MOST_DRIFT = 32, 0.2
FADED_AT_FULL_FIT = 0.62
RESTART_ROWS, RESTART_STEPS = 192, 20


class Solver(NamedTuple):
    """`fit(solver, structure, rows, start, first_row, fold)` fits the rows from `first_row` on.

    Where `fold` holds, `start` stands for all before them. An `exact` solver gets None for it.
    """

    fit: Callable[..., Optimum]
    exact: bool
    restarts: int
    max_steps: int


class GaussianState(NamedTuple):
    gaussian: Gaussian
    latest: Gaussian
    """Where the last search ended, and the next begins. It is `gaussian` unless that fit failed."""
    failed: Array
    pulls: Array
    pulls_at_full_fit: Array
    rows_at_full_fit: Array
    rows_at_round: Array
    anchor: Array
    """The mean at each block's last full fit."""
    rows_at_restart: Array
    failed_fits: Array
    flat_fits: Array
    unsuited_fits: Array | None = None
    """1 for a model whose posterior no Gaussian is near."""

    @classmethod
    def at(cls, start: Gaussian, n_arms: int) -> "GaussianState":
        none, by_arm, by_block = (jnp.zeros(n, jnp.int32) for n in ((), n_arms, len(start.mean)))
        counts = by_arm, by_arm, by_block, none
        return cls(start, start, by_block > 0, *counts, start.mean, *[none] * 3)

    def health(self) -> dict[str, Array]:
        gaussian = self.gaussian
        rounded = jnp.finfo(gaussian.mean.dtype).eps * jnp.abs(gaussian.centre) > 2 * gaussian.sd
        counts = {"failed_fits": self.failed_fits, "flat_fits": self.flat_fits}
        if self.unsuited_fits is not None:
            counts["unsuited_fits"] = self.unsuited_fits
        return counts | {"rounded_fits": rounded.any().astype(jnp.int32)}


class _Work(NamedTuple):
    gaussian: Gaussian
    to_do: Array
    done: Array
    failed: Array
    flat: Array


def has_grown(count: Array, at_full_fit: Array, part: Any = 10) -> Array:
    return (count > at_full_fit) & (count - at_full_fit >= at_full_fit // part)


@kernel("solver", "room")
def advance(
    solver: Solver,
    structure: Structure,
    state: GaussianState,
    rows: Rows,
    first: Array,
    key: Array,
    discount: Any = None,
    room: int = 0,
) -> GaussianState:
    """`state` stands for the rows before `first`. A `discount` reaches the last `room` rows."""
    count, n_blocks, start, oldest = rows.count, len(state.failed), state.latest, jnp.int32(0)

    def pull(row: Array, pulls: Array) -> Array:
        return pulls + jax.nn.one_hot(entry(rows.arm, row), len(pulls), dtype=jnp.int32)

    before, is_round = jnp.where(first > 0, state.pulls, 0), has_grown(count, state.rows_at_round)
    pulls = lax.fori_loop(first, count, pull, before) if len(rows.arm) else before
    part = jnp.where(is_round, 20, 2).astype(jnp.int32)
    has_rows, is_due = pulls > before, has_grown(pulls, state.pulls_at_full_fit, part)
    if n_blocks == 1:
        has_rows, is_due = has_rows.any()[None], is_due.any()[None]
    if discount is not None:
        rows, oldest, start = _faded(structure, start, rows, first, discount, room)
        is_due |= fading(discount, count - state.rows_at_full_fit) < FADED_AT_FULL_FIT
    is_due |= state.failed | (first == 0) | solver.exact
    to_do = jnp.where(is_due, FULL, has_rows.astype(jnp.int32))
    if solver.restarts and not structure.convex:
        to_do = jnp.where(has_grown(count + 1, state.rows_at_restart, 2), RESTART, to_do)

    spaced = jnp.linspace(oldest.astype(float), first.astype(float), SAMPLED_ROWS, endpoint=False)
    drift = structure.drift_on(rows, spaced.astype(jnp.int32))
    dearest = RESTART if structure.convex or solver.restarts else FULL

    def attempt(part: Structure, at: Gaussian, level: Array, anchor: Array) -> _Work:
        """On some blocks. Those that are to rest take part as folds of no rows."""
        wanted = largest_of_any_run((level == RESTART).any())
        anew = lax.cond(wanted, lambda: _restart(solver, part, at, rows, key), lambda: at)
        fold, own_rows = level <= FOLD, rows
        first_rows = jnp.where(level == FOLD, first, jnp.where(fold, count, oldest))
        if len(level) > 1:  # Only the rows that some block needs, moved to the front.
            index, first_rows = jnp.arange(len(rows.arm), dtype=jnp.int32), first_rows[rows.arm]
            needed, first_rows = (index >= first_rows) & (index < count), jnp.zeros(1, jnp.int32)
            own_rows = rows_at(rows, jnp.flatnonzero(needed, size=len(needed)))
            own_rows = replace(own_rows, count=needed.sum(dtype=jnp.int32))
        folds = None if solver.exact else fold if len(level) > 1 else fold[0]
        begin = _by_block(level == RESTART, anew, at)
        found = solver.fit(solver, part, own_rows, begin, first_rows.min(), folds)
        # A fold keeps the curvature that old rows had where they were last visited. If a surprise
        # has since moved the predictors far, as a rare success does, they are visited again.
        moved = (level == FOLD) & (drift(found.gaussian, anchor) > MOST_DRIFT)
        failed = (level > REST) & ~found.converged
        again = jnp.where((moved | failed) & (level < dearest), level + 1, REST)
        # A failed search from the prior must not undo what earlier ones have gained.
        is_kept = (level > REST) & ~(failed & (level == RESTART) & structure.convex)
        return _Work(_by_block(is_kept, found.gaussian, at), again, level, failed, found.flat)

    def all_blocks(work: _Work) -> _Work:
        new = attempt(structure, work.gaussian, work.to_do, state.anchor)
        failed = jnp.where(work.to_do > REST, new.failed, work.failed)
        return new._replace(done=jnp.maximum(new.done, work.done), failed=failed)

    def next_block(work: _Work) -> _Work:
        arm = work.to_do.argmax().astype(jnp.int32)
        level, anchor = entry(work.to_do, arm)[None], entry(state.anchor, arm)[None]
        new = attempt(structure.of_arm(arm), work.gaussian.block(arm), level, anchor)
        own = replace(new.gaussian, order=start.order), *new[1:-1]
        placed = jax.tree.map(lambda a, b: with_entry(a, b[0], arm), work[:-1], own)
        return _Work._make((*placed, new.flat))

    # A GPU would rather spread each row over all the blocks than sort the rows.
    step = next_block if n_blocks > 1 and on_cpu() else all_blocks
    work = _Work(start, to_do, 0 * to_do, jnp.zeros(n_blocks, bool), jnp.array(False))
    work = lax.while_loop(lambda work: (work.to_do > REST).any(), step, work)
    full, restarted = work.done >= FULL, (work.done == RESTART).any()
    return GaussianState(
        gaussian=_by_block(work.failed, state.gaussian, work.gaussian),
        latest=work.gaussian,
        failed=work.failed,
        pulls=pulls,
        pulls_at_full_fit=jnp.where(full, pulls, state.pulls_at_full_fit),
        rows_at_full_fit=jnp.where(full, count, state.rows_at_full_fit),
        rows_at_round=jnp.where(is_round | (first == 0), count, state.rows_at_round),
        anchor=jnp.where(full[:, None], work.gaussian.mean, state.anchor),
        rows_at_restart=jnp.where(restarted, count + 1, state.rows_at_restart),
        failed_fits=state.failed_fits + work.failed.any().astype(jnp.int32),
        flat_fits=state.flat_fits + (work.flat & ~work.failed.any()).astype(jnp.int32),
        unsuited_fits=state.unsuited_fits,
    )


def _by_block(condition: Array, if_true: Gaussian, if_false: Gaussian) -> Gaussian:
    return jax.vmap(where)(condition, if_true, if_false)


def _faded(
    structure: Structure, last: Gaussian, rows: Rows, first: Array, discount: Array, room: int
) -> tuple[Rows, Array, Gaussian]:
    """The weighted rows, the oldest that matters, and the fit with its own rows faded.

    Under a Gaussian prior, fading the rows is blending the Gaussian with that prior.
    """
    count, room = rows.count, min(room, len(rows.arm))
    _, slope, bend = structure.prior_expansion()(last)
    lost = 1 - fading(discount, count - first)
    faded = last.fold(lost * slope, lost * (bend - jnp.eye(bend.shape[-1])[None]))
    offset = jnp.maximum(count - room, 0)
    latest = fading(discount, count - 1 - offset - jnp.arange(room, dtype=jnp.int32))
    weight = lax.dynamic_update_slice_in_dim(jnp.zeros(len(rows.arm)), latest, offset, 0)
    # Earlier rows have a five-hundredth of the weight.
    reach = jnp.minimum(jnp.log(0.002) / jnp.log(discount), count.astype(float)).astype(jnp.int32)
    return replace(rows, weight=weight), jnp.maximum(count - reach - 1, offset), faded


def _restart(solver: Solver, structure: Structure, now: Gaussian, rows: Rows, key: Array) -> Any:
    """Search on the latest rows, which is enough to find a basin, and judge on all of them."""
    if structure.convex:
        return structure.start(key)
    first_row = 0 if solver.exact else jnp.maximum(rows.count - RESTART_ROWS, 0)
    options = {"tolerance": 0.5, "max_steps": solver.max_steps if solver.exact else RESTART_STEPS}
    n = max(1, solver.restarts)
    found = modes.search_widely(structure, rows, key, n, first_row=first_row, **options)
    starts = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), now, found.gaussian)
    density = log_densities(structure, rows, jax.vmap(lambda start: start.centre)(starts))
    best = jnp.where(jnp.isnan(density), -jnp.inf, density).argmax()
    return jax.tree.map(lambda each: each[best], starts)
