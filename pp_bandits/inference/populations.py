"""What SMC keeps between refits, a population of particles for each block, and their posterior."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn

from pp_bandits.core.runtime import on_cpu
from pp_bandits.inference.posterior import DRAWS_FOR_CHANCES, Posterior
from pp_bandits.inference.posteriors import chance_of_a_repeat
from pp_bandits.inference.tempering import draw_start, log_start
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels import random
from pp_bandits.kernels.linalg import matmul
from pp_bandits.kernels.lockstep import when
from pp_bandits.kernels.slices import entry, with_entry
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target

FARTHEST_START = 30
"""Stands for an infinite draw, which is one that was rounded to the edge of its support."""


class Population(NamedTuple):
    """One block's weighted particles. Those of all the blocks are stacked along a first axis."""

    points: Array
    """`[width, n]`."""
    log_density: Array
    """Of the posterior that they stand for, at each point."""
    log_weights: Array
    cumulative_weights: Array
    step_size: Array
    """Of the proposal, as last adapted."""
    has_failed: Array
    """Whether they fell short of the last posterior."""
    failed_fits: Array
    unmixed_fits: Array


class SMCState(NamedTuple):
    populations: Population
    is_current: Array
    """False before the first fit, and after one that failed."""

    @property
    def n_particles(self) -> int:
        return self.populations.log_weights.shape[-1]

    def health(self) -> dict[str, Array]:
        return {
            "failed_fits": self.populations.failed_fits.sum(-1, jnp.int32),
            "unmixed_fits": self.populations.unmixed_fits.sum(-1, jnp.int32),
        }


def unfitted(target: Target, n_particles: int) -> SMCState:
    n_blocks = len(target.blocks)
    centre = jnp.asarray(target.structure.prior.centre)[target.blocks]
    populations = Population(
        points=jnp.tile(centre[..., None], n_particles),
        log_density=jnp.zeros((n_blocks, n_particles)),
        log_weights=jnp.zeros((n_blocks, n_particles)),
        cumulative_weights=jnp.tile(jnp.arange(1, n_particles + 1, dtype=float), (n_blocks, 1)),
        step_size=jnp.ones(n_blocks),
        has_failed=jnp.zeros(n_blocks, bool),
        failed_fits=jnp.zeros(n_blocks, jnp.int32),
        unmixed_fits=jnp.zeros(n_blocks, jnp.int32),
    )
    return SMCState(populations=populations, is_current=jnp.array(False))


def draw_from_prior(target: Target, key: Array, state: SMCState) -> SMCState:
    """The state with new particles, of even weight. Its counts of trouble are kept."""
    # Reading the state keeps XLA from doing this work outside `when`, at every refit.
    keys = jax.random.split(random.fork(key, state.is_current), state.n_particles)
    thetas = jax.vmap(lambda key: draw_start(target, key), out_axes=1)(keys)
    points = jnp.nan_to_num(thetas, posinf=FARTHEST_START, neginf=-FARTHEST_START)[target.blocks]
    blocks = jnp.arange(len(points), dtype=jnp.int32)
    even = unfitted(target, state.n_particles).populations
    populations = even._replace(
        points=points,
        log_density=lax.map(lambda block: log_start(target, block, entry(points, block)), blocks),
        failed_fits=state.populations.failed_fits,
        unmixed_fits=state.populations.unmixed_fits,
    )
    return SMCState(populations=populations, is_current=jnp.array(True))


def update_blocks(
    update: Callable[[Array, Population], Population],
    populations: Population,
    rows: Rows,
    first: Array,
    *,
    all_change: Array,
) -> Population:
    """`update(block, population)` for each block that the rows from `first` on may have changed.

    A GPU takes all the blocks at once, so `update` must do no harm to one with no new rows.
    """
    n_blocks = len(populations.points)
    blocks = jnp.arange(n_blocks, dtype=jnp.int32)
    if not on_cpu():
        return jax.vmap(update)(blocks, populations)

    def note_row(row: Array, is_changed: Array) -> Array:
        return is_changed | (jnp.minimum(entry(rows.arm, row), n_blocks - 1) == blocks)

    is_changed = lax.fori_loop(first, rows.count, note_row, jnp.full(n_blocks, all_change))

    def visit(block: Array, populations: Population) -> Population:
        def update_in_place(stacked: Population) -> Population:
            updated = update(block, jax.tree.map(lambda field: entry(field, block), stacked))
            return jax.tree.map(lambda field, new: with_entry(field, new, block), stacked, updated)

        return when(entry(is_changed, block), update_in_place, populations)

    return lax.fori_loop(jnp.int32(0), jnp.int32(n_blocks), visit, populations)


@kernel(inline=True)
def inverse_cdf(cumulative_weights: Array, levels: Array) -> Array:
    """The particle at each of these shares of the total weight."""
    # On a GPU, each turn of a loop would launch kernels of its own.
    method = "scan" if on_cpu() else "scan_unrolled"
    return jnp.searchsorted(cumulative_weights, levels * cumulative_weights[-1], method=method)


@kernel(inline=True)
def _draw_of_each(points: Array, cumulative_weights: Array, key: Array) -> Array:
    """One particle of each block, `[n_blocks, width]`."""
    chosen = jax.vmap(inverse_cdf)(cumulative_weights, random.uniforms(key, len(points)))
    return jax.vmap(lambda of_block, particle: of_block[:, particle])(points, chosen)


class BlockParticles(Posterior):
    """Independent blocks, each with weighted particles of its own.

    Attributes:
        points: The particles, `[n_blocks, width, n]`.
        log_weights: Their log weights, up to a constant in each block, `[n_blocks, n]`.
        cumulative_weights: The running totals of the weights, `[n_blocks, n]`.
        order: Where each entry of `theta` lies among those of the blocks, `[size]`.
    """

    def __init__(self, target: Target, populations: Population) -> None:
        self.points = populations.points
        self.log_weights = populations.log_weights
        self.cumulative_weights = populations.cumulative_weights
        self.order = np.argsort(target.blocks.ravel())

    @property
    def thetas(self) -> Array:
        """The blocks' particles side by side, `[n, size]`."""
        return self.points.reshape(len(self.order), -1)[self.order].T

    @property
    def weights(self) -> Array:
        """`[n_blocks, n]`. Each block's add up to 1."""
        return nn.softmax(self.log_weights)

    @property
    def most_draws(self) -> int:
        return self.points.shape[-1]

    @property
    def effective_draws(self) -> Array:
        return 1 / jax.vmap(chance_of_a_repeat)(self.points.mT, self.weights).max()

    def draw(self, key: Array) -> Array:
        return _draw_of_each(self.points, self.cumulative_weights, key).ravel()[self.order]

    def theta_mean(self, key: Array) -> Array:
        return jax.vmap(matmul)(self.points, self.weights).ravel()[self.order]

    def weighted_draws(self, key: Array, n: int) -> tuple[Array, Array]:
        if len(self.points) > 1:  # The product of the blocks' weights would waste most.
            return super().weighted_draws(key, max(n, DRAWS_FOR_CHANCES))
        return self.thetas, self.weights[0]

    def weighted_values(self, target: Target, x: Array, key: Array, n: int) -> tuple[Array, Array]:
        thetas, weights = self.weighted_draws(key, n)
        return jax.vmap(target.values, (0, None))(thetas, x), weights
