"""Any BlackJAX algorithm or NumPyro kernel, as an inference method."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpyro.infer.mcmc import MCMCKernel

from pp_bandits.core import validate
from pp_bandits.inference.chains import SHORT_WARMUP, ChainMethod, Start, Stretch, Whitened
from pp_bandits.model.target import Target

Step = Callable[[Array, Any], tuple[Any, Array]]
"""From a key and a state: the next state, and whether the step diverged."""


@dataclass(frozen=True)
class MCMC(ChainMethod):
    """Any BlackJAX algorithm or NumPyro kernel, in the coordinates that a Laplace fit whitens.

    There the posterior is near a standard normal, so one step size serves every model and log.
    `pb.fit` runs real chains from dispersed starts, and reports their R-hat and ESS. In a policy
    one chain carries on from refit to refit, and a NumPyro kernel adapts anew at each.

    Args:
        kernel: A function from a log density to an algorithm with BlackJAX's `init` and `step`;
            or a NumPyro kernel's class, or a `functools.partial` of one.
        thin: The number of steps from one draw to the next.
        warmup: The number of steps that each chain of `pb.fit` discards, at least 100.
        draws_per_refit: The number of draws that each refit leaves a policy, as in `pb.NUTS`.

    Examples:
        >>> log = pb.as_log(arm=[0] * 20, reward=[0] * 20, n_arms=1)
        >>> method = pb.MCMC(numpyro.infer.BarkerMH)
        >>> fit = pb.fit(pb.models.Logistic(1, 0, prior_scale=5), method, log)
        >>> round(fit["posterior"]["w"].mean().item())
        -6
    """

    kernel: Callable[..., Any]
    _: KW_ONLY
    thin: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.whole("thin", self.thin)
        if not callable(self.kernel):
            raise ValueError(
                "kernel must be a NumPyro kernel's class, or a function such as "
                f"lambda log_density: blackjax.mala(log_density, 0.3), not {self.kernel!r}"
            )

    def path(self, target: Target) -> str:
        return f"mcmc-{target.structure.name}"

    @jax.numpy_dtype_promotion("standard")
    @jax.numpy_rank_promotion("allow")
    def _run(self, problem: Whitened, start: Start, warmup: int, draws: int) -> Stretch:
        first, for_warmup, for_draws = jax.random.split(start.key, 3)
        sampler = self._sampler(problem.log_density())
        if isinstance(sampler, MCMCKernel):
            warmup, field = warmup or SHORT_WARMUP, sampler.sample_field
            state = sampler.init(first, warmup, start.position, (), {})
            step: Step = functools.partial(_numpyro_step, sampler)
        else:
            field, step = "position", functools.partial(_blackjax_step, sampler)
            takes_key = "rng_key" in inspect.signature(sampler.init).parameters
            state = sampler.init(start.position, **{"rng_key": first} if takes_key else {})

        def walk(state: Any, key: Array, steps: Any) -> tuple[Any, Array, Array]:
            def one(number: Array, so_far: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
                after, diverged = step(jax.random.fold_in(key, number), so_far[0])
                moved = (getattr(after, field) != getattr(so_far[0], field)).any()
                return after, so_far[1] + moved, so_far[2] | diverged

            return lax.fori_loop(0, steps, one, (state, jnp.zeros(()), jnp.array(False)))

        def draw(state: Any, key: Array) -> tuple[Any, Stretch]:
            state, moves, diverged = walk(state, key, self.thin)
            stats = {"diverging": diverged, "acceptance_rate": moves / self.thin}
            return state, Stretch(getattr(state, field), stats)

        state = walk(state, for_warmup, warmup)[0] if warmup else state
        return lax.scan(draw, state, jax.random.split(for_draws, draws))[1]

    def _sampler(self, log_density: Callable[[Array], Array]) -> Any:
        kind = getattr(self.kernel, "func", self.kernel)
        if isinstance(kind, type) and issubclass(kind, MCMCKernel):
            return self.kernel(potential_fn=lambda z: -log_density(z))
        sampler = self.kernel(log_density)
        if not (hasattr(sampler, "step") or isinstance(sampler, MCMCKernel)):
            found = type(sampler).__name__
            raise ValueError(f"kernel must return an algorithm with init and step, not {found}")
        return sampler


def _blackjax_step(sampler: Any, key: Array, state: Any) -> tuple[Any, Array]:
    state, info = sampler.step(key, state)
    return state, jnp.asarray(getattr(info, "is_divergent", False))


def _numpyro_step(sampler: Any, key: Array, state: Any) -> tuple[Any, Array]:
    state = sampler.sample(state, (), {})
    return state, jnp.asarray(getattr(state, "diverging", False))
