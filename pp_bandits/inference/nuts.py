"""NumPyro's No-U-Turn sampler, run in the coordinates that a Laplace fit whitens."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpyro.infer.hmc import hmc

from pp_bandits.core import validate
from pp_bandits.core.programs import kernel
from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.inference import modes
from pp_bandits.inference.base import Inference, Sample
from pp_bandits.inference.gaussian import require_dense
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


class NUTSState(NamedTuple):
    laplace: GaussianState
    position: Array
    """In whitened coordinates, so the chain moves with the posterior as rows arrive."""
    step_size: Array
    pool: Array
    divergences: Array
    stuck_refits: Array

    def health(self) -> dict[str, Array]:
        return {"divergences": self.divergences, "stuck_refits": self.stuck_refits}


@dataclass(frozen=True, kw_only=True)
class NUTS(Inference):
    """NumPyro's No-U-Turn sampler, for any differentiable model. It is the usual reference.

    `pb.fit` runs several chains from dispersed starts. In a policy, one chain carries on from refit
    to refit; from 1,000 draws a refit, each starts a new one.

    Args:
        warmup: The number of adaptation steps for each chain in `pb.fit`, at least 100.
        draws_per_refit: The number of draws that each refit leaves a policy to act on. By default
            it follows what is read: 12 for Thompson's choice, 128 for a mean or an sd, and 1,024
            or more for probabilities, such as an agent's propensities or a trial's.
        target_accept: The acceptance rate to adapt to. Raise it if there are divergences.
        max_tree_depth: The most doublings of one trajectory, up to 15.

    Examples:
        >>> log = pb.as_log(x=np.ones((20, 1)), arm=[0] * 20, reward=[0] * 20, n_arms=1)
        >>> fit = pb.fit(pb.models.Logistic(1, 1, prior_scale=5), pb.NUTS(), log)
        >>> round(fit["posterior"]["w"].mean().item())
        -6
    """

    warmup: int = 500
    draws_per_refit: int | None = None
    target_accept: float = 0.9
    max_tree_depth: int = 10
    forgets: ClassVar[bool] = True

    def __post_init__(self) -> None:
        # A shorter warm-up can end on a step size that freezes the chain.
        validate.whole("warmup", self.warmup, low=100)
        if self.draws_per_refit is not None:
            validate.whole("draws_per_refit", self.draws_per_refit, low=2)
        validate.between("target_accept", self.target_accept, 0.5, 0.999)
        validate.whole("max_tree_depth", self.max_tree_depth, high=15)

    def specialise(self, target: Target) -> Inference:
        require_dense(target)
        return self

    def lanes(self, target: Target) -> int:
        return 1

    def path(self, target: Target) -> str:
        return f"nuts-{target.structure.name}"

    def init(self, target: Target, key: Array) -> NUTSState:
        laplace, none = Laplace().init(target, fork(key, 0)), jnp.zeros((), jnp.int32)
        draws = self.draws_per_refit or max(FEWEST_DRAWS, target.draws_needed)
        pool = jnp.tile(laplace.gaussian.centre, (draws, 1))
        step_size = jnp.full((), (0.5 if target.scales else 1) * target.size**-0.2, float)
        position = random.normals(fork(key, 1), target.size)
        return NUTSState(laplace, position, step_size, pool, none, none)

    def refit(self, target: Target, state: NUTSState, rows: Rows, key: Array) -> NUTSState:
        return self._advance(target, state, rows, key, Laplace().refit, rows)

    def extend(
        self, target: Target, state: NUTSState, rows: Rows, first: Array, key: Array
    ) -> NUTSState:
        kept = target.remembered(rows)
        return self._advance(target, state, kept, key, Laplace().extend, rows, first)

    def _advance(
        self, target: Target, state: NUTSState, rows: Rows, key: Array, whiten: Any, *given: Any
    ) -> NUTSState:
        """`whiten(target, laplace, *given, key)` brings the Laplace fit up to date."""
        laplace, rows = state.laplace, normalised(rows)
        if afresh := len(state.pool) >= MANY_DRAWS:
            frame, (start,) = _frame_and_modes(target, laplace.gaussian, rows, fork(key, 0), 1)
        else:
            laplace = laplace if target.scales else whiten(target, laplace, *given, fork(key, 0))
            frame, start = laplace.gaussian, state.position
        sizes = SHORT_WARMUP * afresh, SETTLING_DRAWS + len(state.pool), self.max_tree_depth
        begin = start, fork(key, 1), 0.5 if afresh else state.step_size, self.target_accept
        theta, stats, position = _chain(target.structure, rows, frame, begin, sizes)
        stuck = (theta[0] == theta[-1]).all() | ~jnp.isfinite(theta).all()
        # The step size changes only between refits, so each stretch is a valid Markov chain.
        shortfall = self.target_accept - jnp.nan_to_num(stats["acceptance_rate"]).mean()
        return NUTSState(
            laplace=laplace,
            position=jnp.where(stuck, position / 2, position),
            step_size=state.step_size * (1 if afresh else jnp.exp(-shortfall)),
            pool=jnp.where(stuck, state.pool, theta[SETTLING_DRAWS:]),
            divergences=state.divergences + stats["diverging"][SETTLING_DRAWS:].sum(dtype="int32"),
            stuck_refits=state.stuck_refits + stuck.astype(jnp.int32),
        )

    def draw(self, target: Target, state: NUTSState, key: Array) -> Array:
        return Particles(state.pool).draw(key)

    def posterior(self, target: Target, state: NUTSState) -> Particles:
        return Particles(state.pool)

    def refits_afresh(self, draws: int) -> bool:
        return (self.draws_per_refit or draws) >= MANY_DRAWS

    def health(self, state: NUTSState) -> dict[str, Array]:
        return state.health()

    def sample(
        self, target: Target, state: NUTSState, rows: Rows, key: Array, *, chains: int, draws: int
    ) -> Sample:
        rows, sizes = normalised(rows), (self.warmup, draws, self.max_tree_depth)
        prior = state.laplace.gaussian
        frame, centres = _frame_and_modes(target, prior, rows, fork(key, 0), chains)
        starts = centres + jax.random.uniform(fork(key, 1), centres.shape, minval=-2, maxval=2)

        def chain(arguments: tuple[Array, Array]) -> Any:
            begin = *arguments, 0.5, self.target_accept
            return _chain(target.structure, rows, frame, begin, sizes)[:2]

        theta, stats = random.each(chain, (starts, jax.random.split(fork(key, 2), chains)))
        stuck = (theta[:, 0] == theta[:, -1]).all(-1).sum()
        health = {"divergences": stats["diverging"].sum(), "stuck_chains": stuck}
        return Sample(theta=theta, stats=stats, health=health)


@kernel("sizes")
@jax.numpy_dtype_promotion("standard")  # NumPyro's sampler relies on it.
def _chain(
    structure: Structure, rows: Rows, frame: Gaussian, setting: Any, sizes: tuple[int, int, int]
) -> tuple[Array, dict[str, Array], Array]:
    (start, key, step_size, target_accept), (warmup, draws, max_tree_depth) = setting, sizes
    likelihood = structure.likelihood_on(rows)

    def energy(z: Array) -> Array:
        # The likelihood's tangent, which has the same value and gradient here.
        theta = frame.at(z)
        here = lax.stop_gradient(theta)
        value, gradient = likelihood(here)
        return -(structure.density.log_prior(theta) + value + (gradient * (theta - here)).sum())

    # Built and started afresh: a carried state would keep the energy of the old data.
    begin, advance = hmc(energy)
    state = begin(
        start,
        warmup,
        step_size=step_size,
        adapt_step_size=warmup > 0,
        adapt_mass_matrix=warmup > 0,
        target_accept_prob=target_accept,
        max_tree_depth=max_tree_depth,
        trajectory_length=None,
        rng_key=key,
    )

    def transition(current: Any, _: None) -> tuple[Any, Any]:
        moved = advance(current)
        stats = {"diverging": moved.diverging, "acceptance_rate": moved.accept_prob}
        stats |= {"energy": moved.energy, "n_steps": moved.num_steps}
        return moved, (frame.at(moved.z), stats)

    state, kept = lax.scan(transition, state, length=warmup + draws)
    theta, stats = jax.tree.map(lambda series: series[warmup:], kept)
    return theta, stats, state.z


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
