"""What the Markov chain methods share: they run in the coordinates that a Laplace fit whitens."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core import validate
from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.gaussian.newton import where
from pp_bandits.inference import modes
from pp_bandits.inference.base import Inference, Sample
from pp_bandits.inference.laplace import Laplace
from pp_bandits.inference.mixing import Correlated, Jumps, worth_of_long
from pp_bandits.inference.posteriors import Particles
from pp_bandits.inference.schedule import GaussianState
from pp_bandits.inference.stein import Residuals
from pp_bandits.inference.whitened import Whitened
from pp_bandits.kernels import random
from pp_bandits.kernels.random import fork
from pp_bandits.model.rows import Rows, normalised
from pp_bandits.model.target import Target

FEWEST_DRAWS, SETTLING_DRAWS = 12, 2
MANY_DRAWS, SHORT_WARMUP = 1000, 150
"""Beside so many draws a warm-up costs little, so each refit starts a chain of its own."""
ENOUGH_SHARE, LONGEST_STRIDE = 0.3, 16
"""Such a chain is thinned until it is worth this share of its draws, which a trial's look needs."""
SEARCHES = 16
NEGLIGIBLE_ENERGY = 10.0
SLOW_SHARE, SLOW_STANDARD_ERRORS = 0.5, 3.0
"""A chain is slow if its draws are surely worth under this share of `FEWEST_DRAWS`."""


class Mixing(NamedTuple):
    jumps: Jumps
    worth: Array
    """Of the pool, in independent draws."""
    is_slow: Array


class Bias(NamedTuple):
    residuals: Residuals
    centre: Array
    """The mean of the last stretch, in whitened coordinates."""
    was_seen: Array


class ChainState(NamedTuple):
    laplace: GaussianState
    position: Array
    """In whitened coordinates, so the chain moves with the posterior as rows arrive."""
    step_size: Array
    pool: Array
    divergences: Array
    stuck_refits: Array
    mixing: Mixing
    bias: Bias | None
    """Kept unless the sampler is known to be exact."""

    @property
    def effective_draws(self) -> Array:
        return self.mixing.worth

    def health(self) -> dict[str, Array]:
        counts = {
            "divergences": self.divergences,
            "stuck_refits": self.stuck_refits,
            "slow_chains": self.mixing.is_slow.astype(jnp.int32),
        }
        if self.bias is not None:
            counts["biased_chains"] = self.bias.was_seen.astype(jnp.int32)
        return counts


class Start(NamedTuple):
    position: Array
    key: Array
    step_size: Any
    stride: Array | None = None
    """A factor on the steps from one draw to the next."""


class Stretch(NamedTuple):
    """Positions `[draws, size]`, and statistics that include `diverging` and `acceptance_rate`."""

    positions: Array
    stats: dict[str, Array]


class _Attempt(NamedTuple):
    stretch: Stretch
    worth: Array
    stride: Array


@dataclass(frozen=True, kw_only=True)
class ChainMethod(Inference):
    """A subclass says how a chain moves, with `_run`."""

    warmup: int = 500
    draws_per_refit: int | None = None
    forgets: ClassVar[bool] = True
    _is_exact: ClassVar[bool] = True
    """If not, its draws are held to Stein's identity, at the cost of a gradient each."""

    def __post_init__(self) -> None:
        # A shorter warm-up can end on a step size that freezes the chain.
        validate.whole("warmup", self.warmup, low=100)
        if self.draws_per_refit is not None:
            validate.whole("draws_per_refit", self.draws_per_refit, low=2)

    @abstractmethod
    def _run(self, problem: Whitened, start: Start, warmup: int, draws: int) -> Stretch: ...

    def _next_step_size(self, step_size: Array, acceptance: Array) -> Array:
        return step_size

    def _dispersed(self, problem: Whitened, centre: Array, offset: Array) -> Array:
        """Where a chain of `pb.fit` starts."""
        return centre + offset

    def lanes(self, target: Target) -> int:
        return 1

    def init(self, target: Target, key: Array) -> ChainState:
        laplace, none = Laplace().init(target, fork(key, 0)), jnp.zeros((), jnp.int32)
        draws = self.draws_per_refit or max(FEWEST_DRAWS, target.draws_needed)
        pool = jnp.tile(laplace.gaussian.centre, (draws, 1))
        step_size = jnp.full((), (0.5 if target.scales else 1) * target.size**-0.2, float)
        position = random.normals(fork(key, 1), target.size)
        no = jnp.zeros((), bool)
        mixing = Mixing(Jumps.none(target.size), worth=jnp.ones(()), is_slow=no)
        bias = Bias(Residuals.none(target.size), centre=jnp.zeros(target.size), was_seen=no)
        return ChainState(
            laplace=laplace,
            position=position,
            step_size=step_size,
            pool=pool,
            divergences=none,
            stuck_refits=none,
            mixing=mixing,
            bias=None if self._is_exact else bias,
        )

    def refit(self, target: Target, state: ChainState, rows: Rows, key: Array) -> ChainState:
        return self._advance(target, state, rows, key, Laplace().refit, rows)

    def extend(
        self, target: Target, state: ChainState, rows: Rows, first: Array, key: Array
    ) -> ChainState:
        kept = target.remembered(rows)
        return self._advance(target, state, kept, key, Laplace().extend, rows, first)

    def _advance(
        self, target: Target, state: ChainState, rows: Rows, key: Array, whiten: Any, *given: Any
    ) -> ChainState:
        """`whiten(target, laplace, *given, key)` brings the Laplace fit up to date."""
        laplace, rows = state.laplace, normalised(rows)
        draws = len(state.pool)
        if afresh := draws >= MANY_DRAWS:
            frame, (start,) = _frame_and_modes(target, laplace.gaussian, rows, fork(key, 0), 1)
            problem = Whitened(target.structure, rows, frame)
            stretch, worth = self._new_chain(problem, start, fork(key, 1), draws)
            mixing = state.mixing._replace(worth=worth, is_slow=worth < SLOW_SHARE * FEWEST_DRAWS)
            step_size = state.step_size
        else:
            laplace = laplace if target.scales else whiten(target, laplace, *given, fork(key, 0))
            problem = Whitened(target.structure, rows, laplace.gaussian)
            begin = Start(state.position, fork(key, 1), state.step_size)
            stretch = self._run(problem, begin, 0, SETTLING_DRAWS + draws)
            mixing = _mixing_after(state.mixing, stretch.positions)
            # The step size changes only between refits, so each stretch is a valid Markov chain.
            step_size = self._next_step_size(state.step_size, stretch.stats["acceptance_rate"])
        positions, stats = stretch
        theta = jax.vmap(problem.frame.at)(positions)
        stuck = (theta[0] == theta[-1]).all() | ~jnp.isfinite(theta).all()
        bias = state.bias and _bias_after(state.bias, problem, positions[SETTLING_DRAWS:], afresh)
        return ChainState(
            laplace=laplace,
            position=jnp.where(stuck, positions[-1] / 2, positions[-1]),
            step_size=step_size,
            pool=jnp.where(stuck, state.pool, theta[SETTLING_DRAWS:]),
            divergences=state.divergences + stats["diverging"][SETTLING_DRAWS:].sum(dtype="int32"),
            stuck_refits=state.stuck_refits + stuck.astype(jnp.int32),
            mixing=where(stuck, state.mixing, mixing),
            bias=where(stuck, state.bias, bias),
        )

    def _new_chain(
        self, problem: Whitened, position: Array, key: Array, draws: int
    ) -> tuple[Stretch, Array]:
        """A stretch and its worth. It is run again with longer strides while that is too little."""

        def is_wanting(last: _Attempt) -> Array:
            return (last.worth < ENOUGH_SHARE * draws) & (last.stride < LONGEST_STRIDE)

        def run(stride: Array) -> Stretch:
            start = Start(position, key, 0.5, stride)
            return self._run(problem, start, SHORT_WARMUP, SETTLING_DRAWS + draws)

        def attempt(last: _Attempt) -> _Attempt:
            wanted = jnp.ceil(last.stride * 2 * ENOUGH_SHARE * draws / last.worth)
            stride = wanted.clip(1, LONGEST_STRIDE).astype(jnp.int32)
            stretch = run(stride)
            return _Attempt(stretch, worth_of_long(stretch.positions[SETTLING_DRAWS:]), stride)

        # The first attempt is made in the loop too, so that the sampler is compiled once.
        none = jnp.zeros((), jnp.int32)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(run, none))
        last = lax.while_loop(is_wanting, attempt, _Attempt(blank, jnp.ones(()), none))
        return last.stretch, last.worth

    def draw(self, target: Target, state: ChainState, key: Array) -> Array:
        return Particles(state.pool).draw(key)

    def posterior(self, target: Target, state: ChainState) -> Particles:
        return Correlated(state.pool, state.effective_draws)

    def starts_anew(self, draws: int) -> bool:
        """Return whether a refit owes nothing to the last, so that a batch needs only one.

        Args:
            draws: The number of draws that the runner asks for.
        """
        return (self.draws_per_refit or draws) >= MANY_DRAWS

    def sample(
        self, target: Target, state: ChainState, rows: Rows, key: Array, *, chains: int, draws: int
    ) -> Sample:
        rows, prior = normalised(rows), state.laplace.gaussian
        frame, centres = _frame_and_modes(target, prior, rows, fork(key, 0), chains)
        offsets = jax.random.uniform(fork(key, 1), centres.shape, minval=-2, maxval=2)

        problem = Whitened(target.structure, rows, frame)

        def chain(arguments: tuple[Array, Array, Array]) -> Stretch:
            centre, offset, own_key = arguments
            start = Start(self._dispersed(problem, centre, offset), own_key, 0.5)
            return self._run(problem, start, self.warmup, draws)

        keys = jax.random.split(fork(key, 2), chains)
        positions, stats = random.each(chain, (centres, offsets, keys))
        theta = jax.vmap(jax.vmap(frame.at))(positions)
        stuck = (theta[:, 0] == theta[:, -1]).all(-1).sum()
        health = {"divergences": stats["diverging"].sum(), "stuck_chains": stuck}
        if not self._is_exact:
            pooled = positions.reshape(chains * draws, -1)
            residuals = Residuals.of(problem.log_density(), pooled, pooled.mean(0))
            health["biased_chains"] = chains * residuals.show_bias().astype(jnp.int32)
        return Sample(theta=theta, stats=stats, health=health)


def _mixing_after(before: Mixing, positions: Array) -> Mixing:
    draws = len(positions) - SETTLING_DRAWS
    jumps = before.jumps.after(positions)
    at_best = jumps.worth(len(positions), draws, SLOW_STANDARD_ERRORS)
    is_slow = at_best < SLOW_SHARE * min(draws, FEWEST_DRAWS)
    return Mixing(jumps, jumps.worth(len(positions), draws), is_slow)


def _bias_after(before: Bias, problem: Whitened, positions: Array, afresh: bool) -> Bias:
    centre = positions.mean(0)
    residuals = Residuals.of(problem.log_density(), positions, centre if afresh else before.centre)
    if not afresh:
        residuals = before.residuals.then(residuals, len(positions))
    return Bias(residuals, centre, was_seen=before.was_seen | residuals.show_bias())


def _frame_and_modes(
    target: Target, prior: Gaussian, rows: Rows, key: Array, chains: int
) -> tuple[Gaussian, Array]:
    """The Gaussian that whitens, and a point in it for each chain, spread over the modes."""
    centres = jnp.zeros((chains, target.size))
    options: dict[str, Any] = {"tolerance": 0.05, "max_steps": 100}
    if target.scales:
        return prior, centres
    found = modes.search_widely(target.structure, rows, key, SEARCHES, **options)
    energy = found.energy + jnp.where(found.converged, 0.0, 1.0)
    best = energy.argmin()
    frame = jax.tree.map(lambda each: each[best], found.gaussian)
    offsets = jax.vmap(lambda mode: frame.whiten(mode.centre))(found.gaussian)
    offsets = jnp.where((energy < energy[best] + NEGLIGIBLE_ENERGY)[:, None], offsets, 0)
    by_distance = offsets[jnp.argsort((offsets**2).sum(-1))]
    return frame, by_distance[jnp.linspace(0, len(offsets) - 1, chains).round().astype(int)]
