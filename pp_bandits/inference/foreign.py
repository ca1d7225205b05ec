"""A BlackJAX algorithm or a NumPyro kernel, behind one interface."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpyro.infer.mcmc import MCMCKernel

from pp_bandits.inference.chains import SHORT_WARMUP, Stretch
from pp_bandits.model.derivatives import LogDensity

Kernel = Callable[..., Any]
WHAT_KERNELS_ARE_LIKE = (
    "A kernel must move one unweighted position, given only a log density. Give a function from "
    "that density to an algorithm with init(position) and step(key, state) -> (state, info), whose "
    "state has a position, such as lambda log_density: blackjax.mala(log_density, 0.3); or the "
    "class of a NumPyro kernel that takes potential_fn and runs one chain, such as BarkerMH. "
    "Ensembles, weighted orbits and samplers that want minibatches do not fit"
)


class _Walk(NamedTuple):
    state: Any
    moves: Array
    diverged: Array


class _BlackJAX:
    least_warmup = 0

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def init(self, position: Array, key: Array, warmup: int) -> Any:
        if "rng_key" in inspect.signature(self.sampler.init).parameters:
            return self.sampler.init(position, rng_key=key)
        return self.sampler.init(position)

    def step(self, key: Array, state: Any) -> tuple[Any, Array]:
        """The next state, and whether the step diverged."""
        state, info = self.sampler.step(key, state)
        return state, jnp.asarray(getattr(info, "is_divergent", False))

    def position(self, state: Any) -> Array:
        return jnp.asarray(state.position)


class _NumPyro:
    least_warmup = SHORT_WARMUP
    """It keeps no tuning from one chain to the next."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def init(self, position: Array, key: Array, warmup: int) -> Any:
        return self.sampler.init(key, warmup, position, (), {})

    def step(self, key: Array, state: Any) -> tuple[Any, Array]:
        state = self.sampler.sample(state, (), {})
        return state, jnp.asarray(getattr(state, "diverging", False))

    def position(self, state: Any) -> Array:
        return jnp.asarray(getattr(state, self.sampler.sample_field))


def _built(kernel: Kernel, log_density: LogDensity) -> _BlackJAX | _NumPyro:
    kind = getattr(kernel, "func", kernel)
    if isinstance(kind, type) and issubclass(kind, MCMCKernel):
        sampler = kernel(potential_fn=lambda z: -log_density(z))
    else:
        sampler = kernel(log_density)
    if isinstance(sampler, MCMCKernel):
        if sampler.is_ensemble_kernel:
            raise ValueError(f"kernel {type(sampler).__name__} moves an ensemble of chains")
        return _NumPyro(sampler)
    if not (hasattr(sampler, "init") and hasattr(sampler, "step")):
        found = type(sampler).__name__
        raise ValueError(f"kernel must return an algorithm with init and step, not {found}")
    return _BlackJAX(sampler)


@jax.numpy_dtype_promotion("standard")
@jax.numpy_rank_promotion("allow")
def run_chain(
    kernel: Kernel,
    log_density: LogDensity,
    position: Array,
    key: Array,
    *,
    warmup: int,
    draws: int,
    thin: int | Array,
) -> Stretch:
    for_init, for_warmup, for_draws = jax.random.split(key, 3)
    sampler = _built(kernel, log_density)
    warmup = warmup or sampler.least_warmup
    state = sampler.init(position, for_init, warmup)
    if (shape := sampler.position(state).shape) != position.shape:
        raise ValueError(f"kernel keeps positions of shape {shape} for one of {position.shape}")

    def walk(state: Any, key: Array, steps: int | Array) -> _Walk:
        def one(number: Array, so_far: _Walk) -> _Walk:
            after, diverged = sampler.step(jax.random.fold_in(key, number), so_far.state)
            moved = (sampler.position(after) != sampler.position(so_far.state)).any()
            return _Walk(after, so_far.moves + moved, so_far.diverged | diverged)

        walked: _Walk = lax.fori_loop(0, steps, one, _Walk(state, jnp.zeros(()), jnp.array(False)))
        return walked

    def draw(state: Any, key: Array) -> tuple[Any, Stretch]:
        walked = walk(state, key, thin)
        stats = {"diverging": walked.diverged, "acceptance_rate": walked.moves / thin}
        return walked.state, Stretch(sampler.position(walked.state), stats)

    if warmup:
        state = walk(state, for_warmup, warmup).state
    return lax.scan(draw, state, jax.random.split(for_draws, draws))[1]
