"""Policies that work on sample means, and fixed references."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from pp_bandits.core import validate
from pp_bandits.core.contracts import Choice, Observation, Policy, Problem
from pp_bandits.kernels import select
from pp_bandits.kernels.random import fork
from pp_bandits.kernels.sums import Sum


class Tally(NamedTuple):
    t: Array
    pulls: Array
    rewards: Sum


@dataclass(frozen=True, kw_only=True)
class Greedy(Policy):
    """Pull each arm once, in order, then the one with the highest sample mean.

    Ties go to the lowest index, unless `random_ties` is set.
    """

    random_ties: bool = False

    def init(self, problem: Problem, key: Array) -> Tally:
        pulls = jnp.zeros(problem.n_arms, jnp.int32)
        return Tally(jnp.zeros((), jnp.int32), pulls, Sum.zeros(pulls.shape))

    def update(self, state: Tally, observation: Observation) -> Tally:
        pulled = jnp.arange(len(state.pulls)) == observation.arm
        rewards = state.rewards.add(jnp.where(pulled, observation.reward, 0))
        return Tally(state.t + 1, state.pulls + pulled, rewards)

    def _scores(self, state: Tally) -> Array:
        return state.rewards.value / state.pulls

    def choose(self, state: Tally, x: Array, key: Array) -> Choice:
        scores = jnp.where(state.pulls > 0, self._scores(state), jnp.inf)
        if self.random_ties:
            best, untried = select.is_best(scores), state.pulls == 0
            return select.among(best & (jnp.cumsum(untried) <= 1), key)
        return select.certain(scores.argmax(), len(scores))


@dataclass(frozen=True, kw_only=True)
class EpsilonGreedy(Greedy):
    """Greedy, but after the first pulls a uniform arm with probability `epsilon`.

    With `decay`, the probability at step t is `max(epsilon, 1 / (t + 1))`.
    """

    epsilon: float = 0.1
    decay: bool = False

    def __post_init__(self) -> None:
        validate.between("epsilon", self.epsilon, 0, 1)

    def choose(self, state: Tally, x: Array, key: Array) -> Choice:
        epsilon = jnp.maximum(self.epsilon, 1 / (state.t + 1.0)) if self.decay else self.epsilon
        epsilon = jnp.where(state.t < len(state.pulls), 0, epsilon)
        return select.explore(super().choose(state, x, fork(key, 0)), epsilon, fork(key, 1))


@dataclass(frozen=True, kw_only=True)
class UCB1(Greedy):
    """Greedy on the sample mean plus `c * sqrt(log(t + 1) / (2 * pulls))`."""

    c: float = 1.0

    def __post_init__(self) -> None:
        validate.between("c", self.c, 0)

    def _scores(self, state: Tally) -> Array:
        bonus = jnp.sqrt(jnp.log(state.t + 1.0) / 2 / state.pulls)
        return super()._scores(state) + self.c * bonus


class _Stateless(Policy):
    """The state has an entry for each arm, only to tell `choose` how many there are."""

    learns: ClassVar[bool] = False

    def init(self, problem: Problem, key: Array) -> Array:
        return jnp.ones(problem.n_arms, bool)


@dataclass(frozen=True)
class Fixed(_Stateless):
    """Always the same arm."""

    arm: int

    def init(self, problem: Problem, key: Array) -> Array:
        validate.whole("the fixed arm", self.arm, low=0, high=problem.n_arms - 1)
        return super().init(problem, key)

    def choose(self, state: Array, x: Array, key: Array) -> Choice:
        return select.certain(jnp.asarray(self.arm), len(state))


@dataclass(frozen=True)
class Uniform(_Stateless):
    """Every arm with the same probability."""

    def choose(self, state: Array, x: Array, key: Array) -> Choice:
        return select.among(state, key)


@dataclass(frozen=True)
class Oracle(_Stateless):
    """The arm with the highest true mean in each round: a reference for simulations."""

    sees_means: ClassVar[bool] = True

    def choose(self, state: Array, x: Array, key: Array) -> Choice:
        return select.certain(x.argmax(), len(state))
