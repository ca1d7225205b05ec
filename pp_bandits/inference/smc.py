"""Sequential Monte Carlo over the rows: iterated batch importance sampling (Chopin 2002).

Particles start as draws from the prior. When rows arrive:

1. Reweight each particle by the likelihood of the new rows.
2. Test the weights for degeneracy, by their effective sample size (ESS). If they pass, stop.
3. Resample the particles in proportion to their weights.
4. Move them, by Metropolis-Hastings steps that leave the posterior invariant.

Beyond the paper, rows that would leave too few particles to resample are tempered: their likelihood
enters under an exponent that rises from 0 to 1, with steps 3 and 4 after each rise. A `Bridge` is
the densities on that way. Step 4 also goes on for as long as it needs, and has another proposal.

`add_rows` is the algorithm, and `advance` runs it for each independent block of parameters. The
densities are in `tempering.py`, the proposal in `moves.py` and the state in `populations.py`.
"""

import functools
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from pp_bandits.core import validate
from pp_bandits.inference import moves
from pp_bandits.inference.base import Inference, Sample
from pp_bandits.inference.gaussian import require_dense
from pp_bandits.inference.populations import (
    BlockParticles,
    Population,
    SMCState,
    draw_from_prior,
    inverse_cdf,
    unfitted,
    update_blocks,
)
from pp_bandits.inference.tempering import Bridge, LogTerms
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels import random
from pp_bandits.kernels.linalg import matmul
from pp_bandits.kernels.lockstep import when
from pp_bandits.kernels.queueing import queued_while_loop
from pp_bandits.kernels.random import fork
from pp_bandits.kernels.sums import running_totals
from pp_bandits.model.rows import Rows, normalised
from pp_bandits.model.target import Target


class Particles(NamedTuple):
    """Weighted draws from `previous posterior * likelihood of the new rows ** exponent`."""

    points: Array
    """`[width, n]`."""
    log_weights: Array
    log_terms: LogTerms
    """The logs of that posterior and of that likelihood, the `increment`, at each point."""
    exponent: Array
    step_size: Array
    stages: Array
    """How often they have been resampled and moved for these rows."""
    is_unmixed: Array
    """Whether the last move left them near where it found them."""


def add_rows(population: Population, bridge: Bridge, threshold: Array, key: Array) -> Population:
    """Take one block from the posterior before the new rows to that after them."""
    particles = _set_out(population, bridge)
    # while would_degenerate(particles): particles = stage(particles)
    # The test looks ahead to the weights that the new rows would give.
    particles = queued_while_loop(
        Partial(would_degenerate, threshold), Partial(stage, bridge, threshold, key), particles
    )
    # What is left of the rows, which is usually all, needs only a reweighting. If the stages have
    # run out, the exponent stays under 1, and `_arrive` counts a failure.
    left = 1 - particles.exponent
    particles = reweight(particles, jnp.where(particles.stages < MOST_STAGES, left, 0))
    return _arrive(population, particles)


def stage(bridge: Bridge, threshold: Array, key: Array, particles: Particles) -> Particles:
    key = fork(key, particles.stages)
    particles = reweight(particles, tempered_rise(particles))
    particles = resample(particles, fork(key, 0))
    particles = move(particles, bridge, threshold, fork(key, 1))
    return particles._replace(stages=particles.stages + 1)


def reweight(particles: Particles, rise: Array) -> Particles:
    """Step 1: `weight *= likelihood ** rise`. Without tempering, `rise` is 1."""
    log_likelihood = particles.log_terms.increment
    log_weights = particles.log_weights + rise * (log_likelihood - log_likelihood.max())
    return particles._replace(
        log_weights=log_weights - log_weights.max(), exponent=particles.exponent + rise
    )


def relative_ess(particles: Particles) -> Array:
    """The effective sample size, `sum(w)**2 / sum(w**2)`, as a share of the particles."""
    weights = jnp.exp(particles.log_weights)
    total = matmul(weights, jnp.ones_like(weights))  # A CPU does this faster than a sum.
    return total**2 / matmul(weights, weights) / len(weights)


def would_degenerate(threshold: Array, particles: Particles) -> Array:
    """Step 2: whether the ESS would be under the threshold, with the new rows at full weight."""
    ess = relative_ess(reweight(particles, 1 - particles.exponent))
    return (ess < threshold) & (particles.stages < MOST_STAGES)


def resample(particles: Particles, key: Array) -> Particles:
    """Step 3: systematic resampling, at evenly spaced levels with one random offset."""
    n = len(particles.log_weights)
    levels = (jnp.arange(n, dtype=float) + random.uniforms(key, 1)) / n
    ancestors = inverse_cdf(running_totals(jnp.exp(particles.log_weights)), levels)
    return particles._replace(
        points=particles.points[:, ancestors],
        log_terms=jax.tree.map(lambda term: term[ancestors], particles.log_terms),
        log_weights=jnp.zeros(n),
    )


class _Chains(NamedTuple):
    """A Markov chain from each particle."""

    points: Array
    whitened: Array
    log_terms: LogTerms
    step_size: Array
    steps: Array
    correlation: Array
    """With where they began."""


def move(particles: Particles, bridge: Bridge, threshold: Array, key: Array) -> Particles:
    """Step 4: Metropolis-Hastings steps, until the particles have forgotten where they began.

    The paper proposes independent draws from a Gaussian with the particles' mean and covariance.
    This proposal takes a Student's t with those, and shorter steps where too few are accepted.
    """
    width, n = particles.points.shape
    frame = moves.fit_frame(bridge.target, particles.points)
    origin = frame.whiten(particles.points)

    def metropolis_hastings(chains: _Chains) -> _Chains:
        noise = moves.draw_noise(fork(key, chains.steps), width, n)
        proposal = moves.propose(
            bridge.target,
            frame,
            noise,
            points=chains.points,
            whitened=chains.whitened,
            step_size=chains.step_size,
            turn=chains.steps,
        )
        log_terms = bridge.log_terms(proposal.points)
        log_ratio = (
            log_terms.log_density(particles.exponent)
            - chains.log_terms.log_density(particles.exponent)
            + proposal.log_hastings_ratio
        )
        is_accepted = jnp.log(noise.acceptance) < log_ratio

        def choose(proposed: Array, current: Array) -> Array:
            return jnp.where(jnp.broadcast_to(is_accepted, proposed.shape), proposed, current)

        whitened = choose(proposal.whitened, chains.whitened)
        return _Chains(
            points=choose(proposal.points, chains.points),
            whitened=whitened,
            log_terms=jax.tree.map(choose, log_terms, chains.log_terms),
            step_size=moves.adapt(chains.step_size, proposal, is_accepted),
            steps=chains.steps + 1,
            correlation=moves.largest_correlation(origin, whitened),
        )

    def is_correlated(chains: _Chains) -> Array:
        # A higher threshold asks for better particles, and so for longer chains too.
        allowed = (1 - threshold) * CORRELATION_A_LOST_ESS + moves.correlation_by_chance(width, n)
        return (chains.correlation > allowed) & (chains.steps < MOST_STEPS)

    chains = _Chains(
        points=particles.points,
        whitened=origin,
        log_terms=particles.log_terms,
        step_size=particles.step_size,
        steps=jnp.int32(0),
        correlation=jnp.ones(()),
    )
    chains = lax.while_loop(is_correlated, metropolis_hastings, chains)
    return particles._replace(
        points=chains.points,
        log_terms=chains.log_terms,
        step_size=chains.step_size,
        is_unmixed=~(chains.correlation < UNMIXED_CORRELATION),
    )


def tempered_rise(particles: Particles) -> Array:
    """Tempering: the largest rise of the exponent, up to 1, that leaves an ESS of `LEAST_ESS`."""
    left = 1 - particles.exponent

    def is_safe(rise: Array) -> Array:
        return relative_ess(reweight(particles, rise)) >= LEAST_ESS

    def bisect(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = jnp.sqrt(low) * jnp.sqrt(high)
        is_low = is_safe(middle)
        return jnp.where(is_low, middle, low), jnp.where(is_low, high, middle)

    def search() -> Array:
        low, _ = lax.fori_loop(0, BISECTIONS, bisect, (jnp.full_like(left, SMALLEST_RISE), left))
        return low

    return lax.cond(is_safe(left), lambda: left, search)


def _set_out(population: Population, bridge: Bridge) -> Particles:
    """At exponent 0. Only the new rows are read."""
    return Particles(
        points=population.points,
        log_weights=population.log_weights,
        log_terms=bridge.log_terms_given(population.points, population.log_density),
        exponent=jnp.zeros(()),
        step_size=population.step_size,
        stages=jnp.int32(0),
        is_unmixed=jnp.array(False),
    )


def _arrive(population: Population, particles: Particles) -> Population:
    """What to keep until the next rows, with any trouble counted."""
    has_failed = (particles.exponent < 1) | ~particles.log_terms.is_possible.any()
    return Population(
        points=particles.points,
        log_density=particles.log_terms.previous + particles.log_terms.increment,
        log_weights=particles.log_weights,
        cumulative_weights=running_totals(jnp.exp(particles.log_weights)),
        step_size=particles.step_size,
        has_failed=has_failed,
        failed_fits=population.failed_fits + has_failed.astype(jnp.int32),
        unmixed_fits=population.unmixed_fits + particles.is_unmixed.astype(jnp.int32),
    )


@kernel()
def advance(
    target: Target,
    state: SMCState,
    rows: Rows,
    first: Array,
    key: Array,
    *,
    threshold: float,
    is_wanted: Array | bool = True,
) -> SMCState:
    """Add the rows from `first` on to a state that stands for those before it, or start afresh.

    Under vmap, `is_wanted` spares the work of a run whose result will be thrown away.
    """
    rows = normalised(rows)
    is_fresh = ((first == 0) | ~state.is_current) & is_wanted
    start = jnp.where(is_fresh, 0, first).astype(jnp.int32)
    wanted_threshold = jnp.where(is_wanted, threshold, 0).astype(float)
    draw_afresh = functools.partial(draw_from_prior, target, fork(key, _PRIOR_STREAM))
    state = when(is_fresh, draw_afresh, state)

    def update(block: Array, population: Population) -> Population:
        bridge = Bridge(target=target, block=block, rows=rows, first=start, is_fresh=is_fresh)
        return add_rows(population, bridge, wanted_threshold, fork(key, block))

    all_change = is_fresh | bool(target.memory)
    populations = update_blocks(update, state.populations, rows, start, all_change=all_change)
    return SMCState(populations=populations, is_current=~populations.has_failed.any())


# Tuning. Every ESS is a share of the particles.

THRESHOLD = 0.5
"""The ESS under which particles are resampled and moved."""
THRESHOLD_IF_FORGETTING = 0.9
"""No weight can show a tail that has grown, so they move sooner."""
HIGHEST_THRESHOLD_IN_A_TRIAL = 0.9
THRESHOLD_IN_A_FIT = 0.999
"""A fit's draws have no weights, so it ends with weights that are even enough to ignore."""
LEAST_ESS = 0.3
"""What one rise of the exponent must leave."""
SMALLEST_RISE = 1e-30
BISECTIONS = 12
"""Of the logarithm, which find the rise within 2%."""
MOST_STAGES = 400
MOST_STEPS = 300
CORRELATION_A_LOST_ESS = 1 / 3
"""A rule of thumb: the correlation that a move may leave, over the ESS that may be lost."""
UNMIXED_CORRELATION = 0.6
FEWEST_PARTICLES = 1024
PARTICLES_A_PARAMETER = 8

# Each block takes the random stream of its own number, so the others count down from the last.
_SHUFFLE_STREAM = np.iinfo(np.int32).max
_PRIOR_STREAM = _SHUFFLE_STREAM - 1


def threshold_in_a_loop(target: Target, n_particles: int) -> float:
    usual = THRESHOLD_IF_FORGETTING if target.memory else THRESHOLD
    # A `pb.Trial` decides nothing from an ESS under a third of the draws that it asks for.
    for_a_trial = min(target.draws_asked / n_particles / 3, HIGHEST_THRESHOLD_IN_A_TRIAL)
    return max(usual, for_a_trial)


@dataclass(frozen=True, kw_only=True)
class SMC(Inference):
    """Particles that are reweighted as rows arrive, and moved only when their weights degenerate.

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
        least = PARTICLES_A_PARAMETER * width
        if self.n_particles and self.n_particles < least:
            raise ValueError(f"{width:,} linked parameters need n_particles={least:,} or more")
        return unfitted(target, self._particles_for(target, target.draws_asked))

    def refit(self, target: Target, state: SMCState, rows: Rows, key: Array) -> SMCState:
        whole = replace(target, discount=None, window=None)
        return advance(whole, state, rows, jnp.int32(0), key, threshold=THRESHOLD)

    def extend(
        self, target: Target, state: SMCState, rows: Rows, first: Array, key: Array
    ) -> SMCState:
        threshold = threshold_in_a_loop(target, state.n_particles)
        return advance(target, state, rows, first, key, threshold=threshold)

    def draw(self, target: Target, state: SMCState, key: Array) -> Array:
        return BlockParticles(target, state.populations).draw(key)

    def posterior(self, target: Target, state: SMCState) -> BlockParticles:
        return BlockParticles(target, state.populations)

    def sample(
        self, target: Target, state: SMCState, rows: Rows, key: Array, *, chains: int, draws: int
    ) -> Sample:
        whole = replace(target, discount=None, window=None)
        n = self._particles_for(target, 2 * draws)

        def run_chain(key: Array) -> tuple[Array, dict[str, Array]]:
            start = unfitted(target, n)
            end = advance(whole, start, rows, jnp.int32(0), key, threshold=THRESHOLD_IN_A_FIT)
            # Copies of one ancestor lie side by side, so those that are kept are spaced apart.
            spaced = np.arange(draws) * n // draws
            kept = jax.random.permutation(fork(key, _SHUFFLE_STREAM), spaced)
            return BlockParticles(target, end.populations).thetas[kept], end.health()

        theta, health = random.each(run_chain, jax.random.split(key, chains))
        return Sample(theta=theta, health=jax.tree.map(jnp.sum, health))

    def _particles_for(self, target: Target, draws: int) -> int:
        needed = max(FEWEST_PARTICLES, PARTICLES_A_PARAMETER * target.blocks.shape[1], draws)
        return self.n_particles or needed + needed % 2
