"""Sequential Monte Carlo over the rows (Chopin 2002), for each independent block by itself."""

import functools
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn

from pp_bandits.core import validate
from pp_bandits.inference.base import Inference, Sample
from pp_bandits.inference.gaussian import require_dense
from pp_bandits.inference.posterior import Posterior
from pp_bandits.inference.posteriors import chance_of_a_repeat
from pp_bandits.inference.tempering import Cloud, Path, bridge, pick
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels import random
from pp_bandits.kernels.lockstep import when
from pp_bandits.kernels.random import fork
from pp_bandits.kernels.slices import entry, with_entry
from pp_bandits.kernels.sums import running_totals
from pp_bandits.model.hierarchy import LearnedScale
from pp_bandits.model.rows import Rows, normalised
from pp_bandits.model.target import Target

FEWEST_PARTICLES, PARTICLES_AN_ENTRY = 1024, 8
THIN, THIN_IF_FORGETTING = 0.5, 0.9
"""The effective share under which particles move. No weight can show a tail that has grown."""


class SMCState(NamedTuple):
    clouds: Cloud
    cumulative: Array
    is_current: Array
    """False before the first fit, and after one that failed."""
    failed_fits: Array
    unmixed_fits: Array

    def health(self) -> dict[str, Array]:
        return {"failed_fits": self.failed_fits, "unmixed_fits": self.unmixed_fits}


@dataclass(frozen=True, kw_only=True)
class SMC(Inference):
    """Particles that are reweighted as rows arrive, and moved only when they thin out.

    It is exact as the particles grow, at a cost nearly linear in the horizon, and takes any model
    that NUTS does. Rows that say too much at once are let in by degrees. Independent arms each have
    particles of their own. In `pb.fit` each chain is a separate run, so R-hat compares them.

    Args:
        n_particles: The number in each block, which must be even. By default it is 1,024, or more
            where a trial reads more draws or a block has over 128 parameters.

    Examples:
        >>> log = pb.as_log(arm=[0] * 20, reward=[0] * 20, n_arms=1)
        >>> fit = pb.fit(pb.models.Logistic(1, 0, prior_scale=5), pb.SMC(), log)
        >>> round(fit["posterior"]["w"].mean().item())
        -6
    """

    n_particles: int | None = None
    forgets: ClassVar[bool] = True

    def __post_init__(self) -> None:
        n = self.n_particles
        if n is not None and validate.whole("n_particles", n, low=32, high=2**22) % 2:
            raise ValueError(f"n_particles must be even, not {n}")

    def lanes(self, target: Target) -> int:
        return 1

    def path(self, target: Target) -> str:
        return f"smc-{target.structure.name}"

    def init(self, target: Target, key: Array) -> SMCState:
        require_dense(target)
        width = target.blocks.shape[1]
        if self.n_particles and self.n_particles < (least := PARTICLES_AN_ENTRY * width):
            raise ValueError(f"{width:,} linked parameters need n_particles={least:,} or more")
        return _blank(target, self._count(target, target.draws_asked))

    def refit(self, target: Target, state: SMCState, rows: Rows, key: Array) -> SMCState:
        whole = replace(target, discount=None, window=None)
        return _advance(whole, state, normalised(rows), jnp.int32(0), key, THIN)

    def extend(
        self, target: Target, state: SMCState, rows: Rows, first: Array, key: Array
    ) -> SMCState:
        # A trial needs its looks to see a third of the draws that it asks for.
        for_a_trial = min(target.draws_asked / state.cumulative.shape[1] / 3, 0.9)
        thin = max(THIN_IF_FORGETTING if target.memory else THIN, for_a_trial)
        return _advance(target, state, normalised(rows), jnp.asarray(first, jnp.int32), key, thin)

    def draw(self, target: Target, state: SMCState, key: Array) -> Array:
        return _Clouds(target, state).draw(key)

    def posterior(self, target: Target, state: SMCState) -> Posterior:
        return _Clouds(target, state)

    def sample(
        self, target: Target, state: SMCState, rows: Rows, key: Array, *, chains: int, draws: int
    ) -> Sample:
        whole, n = replace(target, discount=None, window=None), self._count(target, 2 * draws)

        def run(key: Array) -> tuple[Array, dict[str, Array]]:
            # It ends on a move, which leaves the weights even and few particles alike.
            end = _advance(whole, _blank(target, n), normalised(rows), jnp.int32(0), key, 0.999)
            spaced = np.arange(draws) * n // draws
            kept = jax.random.permutation(fork(key, 2**31 - 1), spaced)
            return _Clouds(target, end).thetas[kept], end.health()

        theta, health = random.each(run, jax.random.split(key, chains))
        return Sample(theta=theta, health=jax.tree.map(jnp.sum, health))

    def _count(self, target: Target, draws: int) -> int:
        needed = max(FEWEST_PARTICLES, PARTICLES_AN_ENTRY * target.blocks.shape[1], draws)
        return self.n_particles or needed + needed % 2


class _Clouds(Posterior):
    def __init__(self, target: Target, state: SMCState) -> None:
        self.clouds = state.clouds
        self.cumulative = state.cumulative
        self.order = np.argsort(target.blocks.ravel())

    @property
    def most_draws(self) -> int:
        return self.cumulative.shape[1]

    @property
    def thetas(self) -> Array:
        return self.clouds.points.reshape(len(self.order), -1)[self.order].T

    def draw(self, key: Array) -> Array:
        picks = jax.vmap(pick)(self.cumulative, random.uniforms(key, len(self.cumulative)))
        return jax.vmap(lambda own, at: own[:, at])(self.clouds.points, picks).ravel()[self.order]

    @property
    def effective_draws(self) -> Array:
        weights = nn.softmax(self.clouds.log_weights)
        return 1 / jax.vmap(chance_of_a_repeat)(self.clouds.points.mT, weights).max()

    def weighted_draws(self, key: Array, n: int) -> tuple[Array, Array]:
        if len(self.cumulative) > 1:  # The product of the blocks' weights would waste most.
            return super().weighted_draws(key, max(n, FEWEST_PARTICLES))
        return self.thetas, nn.softmax(self.clouds.log_weights[0])

    def weighted_values(self, target: Target, x: Array, key: Array, n: int) -> tuple[Array, Array]:
        thetas, weights = self.weighted_draws(key, n)
        return jax.vmap(target.values, (0, None))(thetas, x), weights


def _stretched(target: Target, points: Array, turn: Array, steps: Array) -> tuple[Array, Array]:
    """Move a learned scale with its effects, which leads out of a funnel's neck; the Jacobian."""
    spans = {site.name: site.span for site in target.sites}

    def move(pair: LearnedScale) -> tuple[Array, Array]:
        effects, growth = points[spans[pair.effects]], pair.power * steps
        centre = effects.mean(0, keepdims=True)
        stretched = centre + (effects - centre) * jnp.exp(growth)[None]
        moved = points.at[spans[pair.effects]].set(stretched).at[spans[pair.scale]].add(steps[None])
        return moved, (len(effects) - 1) * growth

    moves = [functools.partial(move, pair) for pair in target.scales]
    return lax.switch(turn % len(moves), moves)


def _blank(target: Target, n: int) -> SMCState:
    n_blocks, none = len(target.blocks), jnp.zeros((), jnp.int32)
    centre = jnp.asarray(target.structure.prior.centre)[target.blocks]
    zeros, even = (
        jnp.zeros((n_blocks, n)),
        jnp.tile(jnp.arange(1, n + 1, dtype=float), (n_blocks, 1)),
    )
    clouds = Cloud(jnp.tile(centre[..., None], n), zeros, zeros, jnp.ones(n_blocks))
    return SMCState(clouds, even, jnp.array(False), none, none)


@kernel()
def _advance(
    target: Target, state: SMCState, rows: Rows, first: Array, key: Array, thin: float
) -> SMCState:
    """`state` stands for the rows before `first`."""
    is_fresh, n = (first == 0) | ~state.is_current, state.cumulative.shape[1]
    first, blocks = jnp.where(is_fresh, 0, first), target.blocks
    before, after = target.remembered(replace(rows, count=first)), target.remembered(rows)
    rough = jax.tree.map(jnp.asarray, target.structure.prior)
    is_drawable = not target.density.outline.undrawable

    def start(block: Array, points: Array) -> Array:
        """The density of the first particles: the prior's, if that can be drawn from."""
        prior = target.block_log_prior(block, points)
        if is_drawable:
            return prior
        centre, sd = (each[blocks][block][:, None] for each in (rough.centre, rough.sd))
        return jnp.where(is_fresh, -(((points - centre) / sd) ** 2).sum(0) / 2, prior)

    def scatter(now: SMCState) -> SMCState:
        def draw(key: Array) -> Array:
            if is_drawable:
                return target.draw_prior(key)
            return rough.centre + rough.sd * jax.random.normal(key, (target.size,))

        # Reading what it changes keeps XLA from doing this work outside its loop, at every refit.
        keys = jax.random.split(fork(fork(key, 2**31 - 2), now.is_current), n)
        points = jnp.nan_to_num(jax.vmap(draw, out_axes=1)(keys), posinf=30, neginf=-30)[blocks]
        index = jnp.arange(len(blocks), dtype=jnp.int32)
        densities = lax.map(lambda both: start(*both), (index, points))
        clouds = Cloud(points, densities, jnp.zeros(densities.shape), jnp.ones(len(blocks)))
        return now._replace(clouds=clouds, is_current=jnp.array(True))

    def advance(block: Array, now: SMCState) -> SMCState:
        def old(points: Array) -> Array:
            return start(block, points) + target.block_log_likelihood(block, points, before)

        def gain(points: Array, earlier: Array) -> Array:
            if target.memory:
                likelihood = target.block_log_likelihood(block, points, after)
                return target.block_log_prior(block, points) + likelihood - earlier
            rise = target.block_log_likelihood(block, points, rows, first)
            if is_drawable:
                return rise
            return rise + target.block_log_prior(block, points) - start(block, points)

        cloud = jax.tree.map(lambda each: entry(each, block), now.clouds)
        path = Path(old, gain, functools.partial(_stretched, target) if target.scales else None)
        cloud, failed, unmixed = bridge(cloud, path, fork(key, block), thin)
        cumulative = running_totals(jnp.exp(cloud.log_weights))
        both = (now.clouds, now.cumulative), (cloud, cumulative)
        placed = jax.tree.map(lambda whole, own: with_entry(whole, own, block), *both)
        counts = now.failed_fits + jnp.int32(failed), now.unmixed_fits + jnp.int32(unmixed)
        return SMCState(placed[0], placed[1], now.is_current & ~failed, *counts)

    def note(row: Array, pulled: Array) -> Array:
        return pulled | (jnp.minimum(entry(rows.arm, row), len(blocks) - 1) == index)

    index, everyone = jnp.arange(len(blocks), dtype=jnp.int32), is_fresh | bool(target.memory)
    is_due = lax.fori_loop(first, rows.count, note, jnp.full(len(blocks), everyone))

    def visit(block: Array, now: SMCState) -> SMCState:
        return when(entry(is_due, block), lambda now: advance(block, now), now)

    return lax.fori_loop(
        jnp.int32(0), jnp.int32(len(blocks)), visit, when(is_fresh, scatter, state)
    )
