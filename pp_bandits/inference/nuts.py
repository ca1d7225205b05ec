"""NumPyro's No-U-Turn sampler."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpyro.infer.hmc import hmc

from pp_bandits.core import validate
from pp_bandits.inference.chains import ChainMethod, Start, Stretch
from pp_bandits.inference.whitened import Whitened
from pp_bandits.internals.programs import kernel
from pp_bandits.model.target import Target


@dataclass(frozen=True, kw_only=True)
class NUTS(ChainMethod):
    """NumPyro's No-U-Turn sampler, for any differentiable model. It is the usual reference.

    `pb.fit` runs several chains from dispersed starts. In a policy, one chain carries on from refit
    to refit; from 1,000 draws a refit, each starts a new one, and thins it if its draws are too
    correlated.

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

    target_accept: float = 0.9
    max_tree_depth: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.between("target_accept", self.target_accept, 0.5, 0.999)
        validate.whole("max_tree_depth", self.max_tree_depth, high=15)

    def path(self, target: Target) -> str:
        return f"nuts-{target.structure.name}"

    def _run(self, problem: Whitened, start: Start, warmup: int, draws: int) -> Stretch:
        return _chain(problem, start, self.target_accept, (warmup, draws, self.max_tree_depth))

    def _next_step_size(self, step_size: Array, acceptance: Array) -> Array:
        return step_size * jnp.exp(jnp.nan_to_num(acceptance).mean() - self.target_accept)


@kernel("sizes")
@jax.numpy_dtype_promotion("standard")  # NumPyro's sampler relies on it.
def _chain(
    problem: Whitened, start: Start, target_accept: float, sizes: tuple[int, ...]
) -> Stretch:
    (warmup, draws, max_tree_depth), log_density = sizes, problem.log_density()
    # Built and started afresh: a carried state would keep the energy of the old data.
    begin, advance = hmc(lambda z: -log_density(z))
    state = begin(
        start.position,
        warmup,
        step_size=start.step_size,
        adapt_step_size=warmup > 0,
        adapt_mass_matrix=warmup > 0,
        target_accept_prob=target_accept,
        max_tree_depth=max_tree_depth,
        trajectory_length=None,
        rng_key=start.key,
    )

    def step(_: Array, current: Any) -> Any:
        moved = advance(current)
        return moved._replace(diverging=moved.diverging | current.diverging)

    def transition(current: Any, number: Array) -> tuple[Any, Stretch]:
        if start.stride is None:
            moved = advance(current)
        else:
            steps = jnp.where(number < warmup, 1, start.stride)
            moved = lax.fori_loop(0, steps, step, current._replace(diverging=jnp.array(False)))
        stats = {"diverging": moved.diverging, "acceptance_rate": moved.accept_prob}
        return moved, Stretch(moved.z, stats | {"energy": moved.energy, "n_steps": moved.num_steps})

    stretch = lax.scan(transition, state, jnp.arange(warmup + draws))[1]
    return jax.tree.map(lambda series: series[warmup:], stretch)
