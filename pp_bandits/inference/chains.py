"""What the Markov chain methods share: they run in the coordinates that a Laplace fit whitens."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core import validate
from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.inference import modes
from pp_bandits.inference.base import Inference, Sample
from pp_bandits.inference.laplace import Laplace
from pp_bandits.inference.posteriors import Particles
from pp_bandits.inference.schedule import GaussianState
from pp_bandits.kernels import random
from pp_bandits.kernels.random import fork
from pp_bandits.model.rows import Rows, normalised
from pp_bandits.model.structure import Structure
from pp_bandits.model.target import Target

FEWEST_DRAWS, SETTLING_DRAWS = 12, 2
MANY_DRAWS, SHORT_WARMUP = 1000, 150
"""Beside so many draws a warm-up costs little, so each refit starts a chain of its own."""
SEARCHES = 16
NEGLIGIBLE_ENERGY = 10.0


class ChainState(NamedTuple):
    laplace: GaussianState
    position: Array
    """In whitened coordinates, so the chain moves with the posterior as rows arrive."""
    step_size: Array
    pool: Array
    divergences: Array
    stuck_refits: Array

    def health(self) -> dict[str, Array]:
        return {"divergences": self.divergences, "stuck_refits": self.stuck_refits}


class Start(NamedTuple):
    position: Array
    key: Array
    step_size: Any


class Stretch(NamedTuple):
    """Positions `[draws, size]`, and statistics that include `diverging` and `acceptance_rate`."""

    positions: Array
    stats: dict[str, Array]


@dataclass(frozen=True, kw_only=True)
class ChainMethod(Inference):
    """A subclass says how a chain moves, with `_run`."""

    warmup: int = 500
    draws_per_refit: int | None = None
    forgets: ClassVar[bool] = True

    def __post_init__(self) -> None:
        # A shorter warm-up can end on a step size that freezes the chain.
        validate.whole("warmup", self.warmup, low=100)
        if self.draws_per_refit is not None:
            validate.whole("draws_per_refit", self.draws_per_refit, low=2)

    @abstractmethod
    def _run(self, problem: "Whitened", start: Start, warmup: int, draws: int) -> Stretch: ...

    def _next_step_size(self, step_size: Array, acceptance: Array) -> Array:
        return step_size

    def lanes(self, target: Target) -> int:
        return 1

    def init(self, target: Target, key: Array) -> ChainState:
        laplace, none = Laplace().init(target, fork(key, 0)), jnp.zeros((), jnp.int32)
        draws = self.draws_per_refit or max(FEWEST_DRAWS, target.draws_needed)
        pool = jnp.tile(laplace.gaussian.centre, (draws, 1))
        step_size = jnp.full((), (0.5 if target.scales else 1) * target.size**-0.2, float)
        position = random.normals(fork(key, 1), target.size)
        return ChainState(laplace, position, step_size, pool, none, none)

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
        if afresh := len(state.pool) >= MANY_DRAWS:
            frame, (start,) = _frame_and_modes(target, laplace.gaussian, rows, fork(key, 0), 1)
        else:
            laplace = laplace if target.scales else whiten(target, laplace, *given, fork(key, 0))
            frame, start = laplace.gaussian, state.position
        begin = Start(start, fork(key, 1), 0.5 if afresh else state.step_size)
        lengths = SHORT_WARMUP * afresh, SETTLING_DRAWS + len(state.pool)
        positions, stats = self._run(Whitened(target.structure, rows, frame), begin, *lengths)
        theta, position = jax.vmap(frame.at)(positions), positions[-1]
        stuck = (theta[0] == theta[-1]).all() | ~jnp.isfinite(theta).all()
        # The step size changes only between refits, so each stretch is a valid Markov chain.
        step_size = self._next_step_size(state.step_size, stats["acceptance_rate"])
        return ChainState(
            laplace=laplace,
            position=jnp.where(stuck, position / 2, position),
            step_size=state.step_size if afresh else step_size,
            pool=jnp.where(stuck, state.pool, theta[SETTLING_DRAWS:]),
            divergences=state.divergences + stats["diverging"][SETTLING_DRAWS:].sum(dtype="int32"),
            stuck_refits=state.stuck_refits + stuck.astype(jnp.int32),
        )

    def draw(self, target: Target, state: ChainState, key: Array) -> Array:
        return Particles(state.pool).draw(key)

    def posterior(self, target: Target, state: ChainState) -> Particles:
        return Particles(state.pool)

    def starts_anew(self, draws: int) -> bool:
        """Whether a refit owes nothing to the last, so that a batch of rows needs only one."""
        return (self.draws_per_refit or draws) >= MANY_DRAWS

    def health(self, state: ChainState) -> dict[str, Array]:
        return state.health()

    def sample(
        self, target: Target, state: ChainState, rows: Rows, key: Array, *, chains: int, draws: int
    ) -> Sample:
        rows, prior = normalised(rows), state.laplace.gaussian
        frame, centres = _frame_and_modes(target, prior, rows, fork(key, 0), chains)
        starts = centres + jax.random.uniform(fork(key, 1), centres.shape, minval=-2, maxval=2)

        def chain(arguments: tuple[Array, Array]) -> Any:
            problem = Whitened(target.structure, rows, frame)
            positions, stats = self._run(problem, Start(*arguments, 0.5), self.warmup, draws)
            return jax.vmap(frame.at)(positions), stats

        theta, stats = random.each(chain, (starts, jax.random.split(fork(key, 2), chains)))
        stuck = (theta[:, 0] == theta[:, -1]).all(-1).sum()
        health = {"divergences": stats["diverging"].sum(), "stuck_chains": stuck}
        return Sample(theta=theta, stats=stats, health=health)


class Whitened(NamedTuple):
    structure: Structure
    rows: Rows
    frame: Gaussian

    def log_density(self) -> Callable[[Array], Array]:
        """Of a whitened position. It has one derivative."""
        likelihood = self.structure.likelihood_on(self.rows)

        def at(z: Array) -> Array:
            # The likelihood's tangent, which has the same value and gradient here.
            theta = self.frame.at(z)
            here = lax.stop_gradient(theta)
            value, gradient = likelihood(here)
            prior = self.structure.density.log_prior(theta)
            return prior + value + (gradient * (theta - here)).sum()

        return at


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
