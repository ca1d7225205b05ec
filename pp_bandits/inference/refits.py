"""Carry out the schedule's plan with a method's `fit`.

A task that fails gives way to the next dearer one: a fold to a full fit, and that to a restart. So
does a fold that has moved the predictors far. A CPU takes the blocks that have a task one by one. A
GPU folds all the blocks at once, without waiting for the host, and then makes the full fits.

`fit` may be a user's code, so the functions that call it are traced afresh. The rest are kernels.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from pp_bandits.core.runtime import on_cpu
from pp_bandits.core.trees import pytree
from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.gaussian.newton import Optimum, where
from pp_bandits.inference.block import Block, Fit, Purpose
from pp_bandits.inference.restarts import best_start
from pp_bandits.inference.schedule import FOLD, FULL, REST, RESTART, GaussianState, Plan
from pp_bandits.internals.programs import Program, kernel, traced
from pp_bandits.kernels.lockstep import largest_of_any_run
from pp_bandits.kernels.queueing import queued_while_loop
from pp_bandits.kernels.slices import entry, with_entry
from pp_bandits.model.rows import Rows, latest_rows
from pp_bandits.model.structure import Drift, Structure

MOST_DRIFT = 0.2
"""How far a block's predictors may move by folds alone."""
SAMPLED_ROWS = 32
"""How many old rows that is measured on."""


@pytree("structure", "rows", "first", "oldest", "key")
@dataclass(frozen=True, eq=False, kw_only=True)
class Refit:
    """What all the blocks share in one refit."""

    structure: Structure
    rows: Rows
    first: Array
    """The first new row."""
    oldest: Array
    """The first row that a full fit visits."""
    key: Array
    purpose: Purpose
    searches: int
    """How many a restart makes. There are none if the energy is convex."""
    max_steps: int
    fold_rows: int | None
    """On a GPU, the fixed number of latest rows that a fold looks at."""


class Progress(NamedTuple):
    """Of one block; or of each, along a first axis."""

    number: Array
    mean: Array
    root: Array
    anchor: Array
    task: Array
    """What it has yet to do."""
    done: Array
    """The last task that it tried, which is the dearest."""
    failed: Array
    flat: Array

    @property
    def gaussian(self) -> Gaussian:
        return Gaussian(self.mean[None], self.root[None])

    def moved_to(self, gaussian: Gaussian) -> "Progress":
        return self._replace(mean=gaussian.mean[0], root=gaussian.root[0])


def carry_out(plan: Plan, fit: Fit, refit: Refit, state: GaussianState) -> GaussianState:
    """The state after every block has done its task."""
    blocks, drift = _begin(plan, refit, state)
    work_through = _one_by_one if on_cpu() else _all_at_once
    return _end(plan, state, work_through(fit, refit, drift, blocks))


def _one_by_one(fit: Fit, refit: Refit, drift: Drift, blocks: Progress) -> Progress:
    def attempt_dearest(blocks: Progress) -> Progress:
        return _put_back(blocks, _attempt(fit, refit, drift, _dearest(blocks)))

    return lax.while_loop(_has_work, attempt_dearest, blocks)


def _all_at_once(fit: Fit, refit: Refit, drift: Drift, blocks: Progress) -> Progress:
    def attempt_all(refit: Refit, drift: Drift, blocks: Progress) -> Progress:
        attempted = jax.vmap(functools.partial(_attempt, fit, refit, drift))(blocks)
        return jax.vmap(where)(blocks.task > REST, attempted, blocks)

    if refit.purpose is Purpose.LOOP:
        blocks = jax.vmap(functools.partial(_fold_quickly, fit, refit, drift))(blocks)
    # Between rounds, few runs need a full fit, so they queue for it. The queue is built later,
    # when the runs are batched, so `fit` is traced now.
    attempt = traced(attempt_all, refit, drift, blocks)
    step = Partial(Program.__call__, attempt, refit, drift)
    return queued_while_loop(Partial(_has_work), step, blocks)


@kernel(inline=True)
def _has_work(progress: Progress) -> Array:
    return (progress.task > REST).any()


def _attempt(fit: Fit, refit: Refit, drift: Drift, progress: Progress) -> Progress:
    """Try one block's task."""
    block = _block_for_task(refit, progress)
    if refit.searches:
        is_restart = progress.task == RESTART
        search = functools.partial(best_start, fit, block, refit.key, refit.searches)
        best = lax.cond(largest_of_any_run(is_restart), search, lambda: block.start)
        block = replace(block, start=where(is_restart, best, block.start))
    return _judge(refit, drift, progress, fit(block))


def _fold_quickly(fit: Fit, refit: Refit, drift: Drift, progress: Progress) -> Progress:
    """Fold, whatever the block's task. That costs a GPU no more, and a full fit starts nearer."""
    optimum = fit(_block_of_latest_rows(refit, progress))
    is_nearer = (progress.task > FOLD) & optimum.converged
    unjudged = where(is_nearer, progress.moved_to(optimum.gaussian), progress)
    return where(progress.task == FOLD, _judge(refit, drift, progress, optimum), unjudged)


@kernel()
def _begin(plan: Plan, refit: Refit, state: GaussianState) -> tuple[Progress, Drift]:
    n_blocks = len(plan.tasks)
    blocks = Progress(
        number=jnp.arange(n_blocks, dtype=jnp.int32),
        mean=state.latest.mean,
        root=state.latest.root,
        anchor=state.anchor,
        task=plan.tasks,
        done=jnp.full(n_blocks, REST, jnp.int32),
        failed=jnp.zeros(n_blocks, bool),
        flat=jnp.zeros(n_blocks, bool),
    )
    old_rows = jnp.linspace(
        refit.oldest.astype(float), refit.first.astype(float), SAMPLED_ROWS, endpoint=False
    )
    return blocks, refit.structure.drift_on(refit.rows, old_rows.astype(jnp.int32))


@kernel()
def _dearest(blocks: Progress) -> Progress:
    index = blocks.task.argmax().astype(jnp.int32)
    return jax.tree.map(lambda each: entry(each, index), blocks)._replace(number=index)


@kernel()
def _put_back(blocks: Progress, block: Progress) -> Progress:
    return jax.tree.map(lambda each, new: with_entry(each, new, block.number), blocks, block)


@kernel()
def _block_for_task(refit: Refit, progress: Progress) -> Block:
    is_fold = progress.task == FOLD
    is_restart = progress.task == RESTART
    can_fold = refit.purpose is Purpose.LOOP and refit.fold_rows is None
    block = Block(
        whole=refit.structure,
        arm=_arm_of(refit, progress),
        rows=refit.rows,
        first_row=jnp.where(is_fold, refit.first, refit.oldest) if can_fold else refit.oldest,
        start=progress.gaussian,
        is_fold=is_fold if can_fold else None,
        is_cold=is_restart,
        purpose=refit.purpose,
        # A block at rest is only here in lockstep with others, and must not hold them up.
        max_steps=jnp.where(progress.task == REST, 0, refit.max_steps),
    )
    if not refit.structure.convex:
        return block
    prior = replace(block.structure.start(refit.key), order=None)
    return replace(block, start=where(is_restart, prior, block.start))


@kernel()
def _block_of_latest_rows(refit: Refit, progress: Progress) -> Block:
    assert refit.fold_rows is not None
    latest = latest_rows(refit.rows, refit.fold_rows)
    n_new = refit.rows.count - refit.first
    return Block(
        whole=refit.structure,
        arm=_arm_of(refit, progress),
        rows=latest,
        first_row=jnp.maximum(latest.count - n_new, 0),
        start=progress.gaussian,
        is_fold=jnp.array(True),
        purpose=Purpose.QUICK,
        max_steps=refit.max_steps,
    )


def _arm_of(refit: Refit, progress: Progress) -> Array | None:
    return progress.number if len(refit.structure.prior.mean) > 1 else None


@kernel()
def _judge(refit: Refit, drift: Drift, progress: Progress, optimum: Optimum) -> Progress:
    """The block after a try at its task, with the next one if that was not enough."""
    task = progress.task
    failed = ~optimum.converged
    # A fold keeps the curvature that old rows had where they were last visited. If a surprise has
    # since moved the predictors far, as a rare success does, they are visited again.
    has_drifted = (task == FOLD) & (drift(optimum.gaussian, progress.anchor[None])[0] > MOST_DRIFT)
    next_task = jnp.where((failed | has_drifted) & (task < RESTART), task + 1, REST)
    # A failed search from the prior must not undo what earlier ones have gained.
    is_setback = failed & (task == RESTART) & refit.structure.convex
    moved = progress.moved_to(where(is_setback, progress.gaussian, optimum.gaussian))
    return moved._replace(task=next_task, done=task, failed=failed, flat=optimum.flat)


@kernel()
def _end(plan: Plan, state: GaussianState, blocks: Progress) -> GaussianState:
    latest = replace(state.latest, mean=blocks.mean, root=blocks.root)
    has_failed = blocks.failed.any()
    return state._replace(
        gaussian=jax.vmap(where)(blocks.failed, state.gaussian, latest),
        latest=latest,
        anchor=jnp.where((blocks.done >= FULL)[:, None], latest.mean, state.anchor),
        failed=blocks.failed,
        counters=state.counters.after(plan, blocks.done),
        failed_fits=state.failed_fits + has_failed.astype(jnp.int32),
        flat_fits=state.flat_fits + (blocks.flat.any() & ~has_failed).astype(jnp.int32),
    )
