"""A BlackJAX algorithm or a NumPyro kernel, as an inference method."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.core import validate
from pp_bandits.inference.chains import ChainMethod, ChainState, Start, Stretch
from pp_bandits.inference.foreign import WHAT_KERNELS_ARE_LIKE, Kernel, run_chain
from pp_bandits.inference.mixing import FEW_DRAWS
from pp_bandits.inference.rehearsal import rehearse
from pp_bandits.inference.whitened import Whitened
from pp_bandits.model.target import Target

LEAST_THIN, MOST_THIN = 5, 250
STEEPEST_START = 4.0


@dataclass(frozen=True)
class MCMC(ChainMethod):
    """A BlackJAX algorithm or a NumPyro kernel, in the coordinates that a Laplace fit whitens.

    There the posterior is near a standard normal, so one step size serves every model without a
    learned scale. `pb.fit` runs real chains from dispersed starts, and reports their R-hat and ESS.
    In a policy one chain carries on from refit to refit, and a NumPyro kernel adapts anew at each.

    The kernel must move one unweighted position, given only the whole log posterior. It is first
    tried on known densities, and refused if it changes them. The tested kernels are BlackJAX's
    `mala`, `barker`, `hmc`, `dynamic_hmc`, `nuts`, `ghmc`, `rmhmc` and `normal_random_walk`, and
    NumPyro's `HMC`, `NUTS` and `BarkerMH`.

    Args:
        kernel: A function from a log density to an algorithm with BlackJAX's `init` and `step`;
            or a NumPyro kernel's class, or a `functools.partial` of one.
        thin: The least number of steps from one draw to the next. By default, as many as left the
            draws nearly independent on the known densities, from 5 to 250.
        warmup: The number of steps that each chain of `pb.fit` discards, at least 100.
        draws_per_refit: The number of draws that each refit leaves a policy, as in `pb.NUTS`.

    Examples:
        >>> log = pb.as_log(arm=[0] * 20, reward=[0] * 20, n_arms=1)
        >>> method = pb.MCMC(numpyro.infer.BarkerMH)
        >>> fit = pb.fit(pb.models.Logistic(1, 0, prior_scale=5), method, log)
        >>> round(fit["posterior"]["w"].mean().item())
        -6
    """

    kernel: Kernel
    _: KW_ONLY
    thin: int | None = None
    _is_exact: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.thin is not None:
            validate.whole("thin", self.thin)
        if not callable(self.kernel):
            wrong = f"kernel must be a function or a class, not {self.kernel!r}"
            raise ValueError(f"{wrong}. {WHAT_KERNELS_ARE_LIKE}")

    def path(self, target: Target) -> str:
        return f"mcmc-{target.structure.name}"

    def init(self, target: Target, key: Array) -> ChainState:
        rehearse(self.kernel, target.size)
        return super().init(target, key)

    def _run(self, problem: Whitened, start: Start, warmup: int, draws: int) -> Stretch:
        thin = self.thin or self._enough_steps(len(start.position), draws)
        return run_chain(
            self.kernel,
            problem.log_density(),
            start.position,
            start.key,
            warmup=warmup,
            draws=draws,
            thin=thin if start.stride is None else thin * start.stride,
        )

    def _dispersed(self, problem: Whitened, centre: Array, offset: Array) -> Array:
        # On a steep slope a kernel with a fixed step overshoots, and rejects every move.
        nearer = centre[None] + jnp.outer(0.5 ** jnp.arange(4.0), offset)
        slopes = lax.map(jax.grad(problem.log_density()), nearer)
        is_gentle = abs(slopes).max(1) <= STEEPEST_START
        return nearer[is_gentle.argmax()]

    def _enough_steps(self, size: int, draws: int) -> int:
        relaxation_time = rehearse(self.kernel, size) or LEAST_THIN
        # Among few draws each must count in full. Among many, a correlation of 0.2 costs little.
        steps = relaxation_time * (3 if draws < FEW_DRAWS else 1.5)
        return math.ceil(min(max(steps, LEAST_THIN), MOST_THIN))
