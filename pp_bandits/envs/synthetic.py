"""Environments with a truth that is given, or drawn from a model's prior."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from numpy.typing import ArrayLike

from pp_bandits.core import validate
from pp_bandits.core.arrays import Floats
from pp_bandits.core.contracts import Environment, Model, State
from pp_bandits.core.records import Round
from pp_bandits.kernels import random
from pp_bandits.kernels.random import fork
from pp_bandits.model import sites
from pp_bandits.model.reading import target_for


def _context(key: Array, n_features: int) -> Array:
    """An intercept, then standard normal features."""
    return random.normals(key, n_features).at[0].set(1) if n_features else jnp.zeros(0)


def _named(means: object) -> tuple[list[str] | None, Any]:
    """The arms' names, if a dict or a labelled Series gives them; and the means in order."""
    if isinstance(means, pd.Series) and not isinstance(means.index, pd.RangeIndex):
        return list(map(str, means.index)), means.to_numpy()
    if isinstance(means, Mapping):
        return list(means), list(means.values())
    return None, means


def _checked_noise(noise: ArrayLike, n_arms: int) -> float | Floats:
    if not np.ndim(noise):
        return validate.between("noise", noise, 0)
    by_arm = validate.numbers("noise", noise, 1)
    if len(by_arm) != n_arms:
        raise ValueError(f"noise has {len(by_arm)} entries, but there are {n_arms} arms")
    validate.between("noise", by_arm.min().item(), 0)
    return by_arm


class Bernoulli(Environment):
    """Arms that pay 1 with fixed probabilities, and otherwise 0. There is no context.

    One uniform random number in each round decides every arm's reward.

    Args:
        means: Each arm's probability of paying 1, `[n_arms]`; or a dict from names to them.
    """

    def __init__(self, means: ArrayLike | Mapping[str, float]) -> None:
        names, values = _named(means)
        if names:
            self.arm_names = names
        self.means = validate.numbers("means", values, 1)
        self.n_arms = validate.whole("the number of means", len(self.means))
        for arm, mean in enumerate(self.means.tolist()):
            validate.between(f"the mean of arm {arm}", mean, 0, 1)

    def step(self, state: State, t: Array, key: Array) -> tuple[State, Round]:
        means = jnp.asarray(self.means, float)
        rewards = (random.uniforms(key, 1) < means).astype(float)
        return state, Round(x=jnp.zeros(0), rewards=rewards, means=means)


class Gaussian(Environment):
    """Arms with normally distributed rewards, whose means are fixed or linear in a context.

    Args:
        means: Each arm's mean, `[n_arms]`; or weights, `[n_arms, n_features]`, on a context that
            is an intercept followed by standard normal features. A dict names the arms.
        noise: The standard deviation of a reward: a number, `[n_arms]`, or a dict by name.
    """

    def __init__(
        self,
        means: ArrayLike | Mapping[str, ArrayLike],
        *,
        noise: ArrayLike | Mapping[str, float] = 1.0,
    ) -> None:
        names, values = _named(means)
        noise_names, sds = _named(noise)
        if names:
            self.arm_names = names
        if noise_names:
            if set(noise_names) != set(names or ()):
                raise ValueError("noise names the arms, so means must give the same names")
            sds = [sds[noise_names.index(name)] for name in names or ()]
        self.means = validate.numbers("means", values, 2 if np.ndim(values) == 2 else 1)
        self.n_arms = validate.whole("the number of means", len(self.means))
        self.n_features = self.means.shape[1] if self.means.ndim == 2 else 0
        self.noise = _checked_noise(sds, self.n_arms)

    def step(self, state: State, t: Array, key: Array) -> tuple[State, Round]:
        x = _context(fork(key, 0), self.n_features)
        means = jnp.asarray(self.means, float)
        if means.ndim == 2:
            means = (means * x[None]).sum(-1)
        rewards = means + jnp.asarray(self.noise, float) * random.normals(fork(key, 1), self.n_arms)
        return state, Round(x=x, rewards=rewards, means=means)


class FromPrior(Environment):
    """A world in which a model is true, so that mean regret over seeds is Bayesian regret.

    Each run draws its parameters from the prior, and its rewards from the likelihood. The context
    is an intercept followed by standard normal features. Runs record each site as `true_<name>`.

    Args:
        model: A NumPyro function `model(x, arm, reward=None)` with a proper prior.
        n_arms: The number of arms.
        n_features: The length of the context, with its intercept.
    """

    def __init__(self, model: Model, *, n_arms: int, n_features: int = 0) -> None:
        self.model = model
        self.n_arms = validate.whole("n_arms", n_arms)
        self.n_features = validate.whole("n_features", n_features, low=0)
        jax.eval_shape(self.init, random.seed_key(0))

    def init(self, key: Array) -> Array:
        return target_for(self.model, self.n_arms, self.n_features).draw_prior(key)

    def true_parameters(self, state: Array) -> dict[str, Array]:
        return target_for(self.model, self.n_arms, self.n_features).constrain(state)

    def step(self, state: Array, t: Array, key: Array) -> tuple[State, Round]:
        outline = target_for(self.model, self.n_arms, self.n_features).density.outline
        x = _context(fork(key, 0), self.n_features)
        arms = jnp.arange(self.n_arms)
        rows = jnp.tile(x, (self.n_arms, 1)), arms, jnp.full(self.n_arms, outline.rewards[0], float)
        with sites.as_numpyro_expects():
            trace, _ = sites.run_at(self.model, outline.split(state), rows)
            reward = trace["reward"]["fn"].expand((self.n_arms,))
            rewards = reward.sample(fork(key, 1)).astype(float)
            means = jnp.broadcast_to(sites.mean(reward), rewards.shape).astype(float)
        return state, Round(x=x, rewards=rewards, means=means)
