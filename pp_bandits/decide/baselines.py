"""Policies that work on sample means, and fixed references."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pp_bandits.core import validate
from pp_bandits.core.contracts import Policy
from pp_bandits.core.records import Choice, Context, Observation, Problem
from pp_bandits.gaussian.newton import where
from pp_bandits.internals.programs import kernel
from pp_bandits.kernels import random, select
from pp_bandits.kernels.random import fork
from pp_bandits.kernels.sums import Sum

NEWTON_STEPS = 3


class Tally(NamedTuple):
    """The number of observations, and each arm's pulls and total reward."""

    t: Array
    pulls: Array
    rewards: Sum

    @property
    def means(self) -> Array:
        return self.rewards.value / self.pulls.astype(float)


@dataclass(frozen=True, kw_only=True)
class _OnSampleMeans(Policy):
    random_ties: bool = False

    def init(self, problem: Problem, key: Array) -> Tally:
        pulls = jnp.zeros(problem.n_arms, jnp.int32)
        return Tally(t=jnp.zeros((), jnp.int32), pulls=pulls, rewards=Sum.zeros(pulls.shape))

    def update(self, state: Tally, observation: Observation) -> Tally:
        pulled = jnp.arange(len(state.pulls), dtype=jnp.int32) == observation.arm
        rewards = state.rewards.add(jnp.where(pulled, observation.reward, 0))
        return Tally(t=state.t + 1, pulls=state.pulls + pulled.astype(jnp.int32), rewards=rewards)

    def _scores(self, state: Tally) -> Array:
        return state.means

    def choose_in(self, state: Tally, context: Context, key: Array) -> Choice:
        scores = jnp.where(state.pulls > 0, self._scores(state), jnp.inf)
        offered = context.offered(len(scores))
        best = select.is_best(scores, among=offered)
        if self.random_ties or context.pending is not None:
            # The untried arms are numbered from 1, and take turns while their rewards are pending.
            place = jnp.cumsum((state.pulls == 0) & offered, dtype=jnp.int32)
            turn = 0 if context.pending is None else context.pending % place[-1].clip(1)
            best &= (place == turn + 1) | (place[-1] == 0)
        if self.random_ties:
            return select.among(best, key)
        return select.certain(select.first_of(best), len(scores))

    def recommend(self, state: Tally, context: Context, key: Array) -> Array:
        # An untried arm's mean is NaN, which never wins.
        return select.any_best(state.means, key, context.offered(len(state.pulls)))


@dataclass(frozen=True, kw_only=True)
class Greedy(_OnSampleMeans):
    """Pull each arm once, in order, and then the one with the highest sample mean.

    While their first rewards are pending, the untried arms take turns.

    Args:
        random_ties: Whether to break ties at random. Otherwise the first arm takes them.
    """


@dataclass(frozen=True, kw_only=True)
class EpsilonGreedy(_OnSampleMeans):
    """Pull each arm once, and then the best sample mean, but sometimes explore uniformly.

    Args:
        random_ties: Whether to break ties at random. Otherwise the first arm takes them.
        epsilon: The probability of a uniformly random arm, from 0 to 1.
        decay: Whether that probability is `max(epsilon, 1 / (t + 1))` after t observations.
    """

    epsilon: float = 0.1
    decay: bool = False

    def __post_init__(self) -> None:
        validate.between("epsilon", self.epsilon, 0, 1)

    def choose_in(self, state: Tally, context: Context, key: Array) -> Choice:
        decayed = jnp.maximum(float(self.epsilon), 1 / (state.t.astype(float) + 1))
        epsilon = decayed if self.decay else float(self.epsilon)
        epsilon = jnp.where(state.t < len(state.pulls), 0, epsilon)
        greedy = super().choose_in(state, context, fork(key, 0))
        return select.explore(greedy, epsilon, fork(key, 1), context.offered(len(state.pulls)))


@dataclass(frozen=True, kw_only=True)
class UCB1(_OnSampleMeans):
    """Pull each arm once, and then the one with the highest upper confidence bound.

    After t observations, the bound is the sample mean plus `c * sqrt(log(t + 1) / (2 * pulls))`.

    Args:
        random_ties: Whether to break ties at random. Otherwise the first arm takes them.
        c: The size of the bonus. The default is half that of Auer et al. (2002); 2 gives theirs.
    """

    c: float = 1.0

    def __post_init__(self) -> None:
        validate.between("c", self.c, 0)

    def _scores(self, state: Tally) -> Array:
        return _upper_bounds(state, float(self.c))


@kernel()
def _upper_bounds(state: Tally, c: float) -> Array:
    pulls = state.pulls.astype(float)
    t = state.t.astype(float)
    return state.means + c * jnp.sqrt(jnp.log(t + 1) / 2 / pulls)


@dataclass(frozen=True, kw_only=True)
class KLUCB(_OnSampleMeans):
    """KL-UCB (Garivier and Cappé 2011), for rewards from 0 to 1.

    It pulls each arm once. After t observations, an arm's bound is the highest mean q with
    `pulls * KL(sample mean, q) <= log(t + 1)`, where KL is the divergence of two Bernoullis.

    Args:
        random_ties: Whether to break ties at random. Otherwise the first arm takes them.
    """

    def accepts(self, state: Tally, reward: Array) -> Array:
        return (reward >= 0) & (reward <= 1)

    def _scores(self, state: Tally) -> Array:
        level = jnp.log(state.t.astype(float) + 1) / state.pulls.astype(float)
        return kl_upper_bound(state.means, level)


@kernel()
def kl_upper_bound(mean: Array, level: Array) -> Array:
    """The q above the mean p with KL(p, q) = level, by Newton's method.

    The divergence is convex in `u = log((1 - p) / (1 - q))`, so steps from above never overshoot.
    """

    def of_arm(arm: tuple[Array, Array]) -> Array:
        mean, level = arm
        p = mean.clip(1e-12, 1 - 2.0**-24)

        def newton_step(_: Array, u: Array) -> Array:
            gap = (p - 1) * jnp.expm1(-u)
            divergence = (1 - p) * u - p * jnp.log1p(gap / p)
            return u - (divergence - level) * (p + gap) / gap

        # Each of these bounds on q - p follows from a lower bound on the divergence.
        gap = jnp.minimum(level + jnp.sqrt(level * (level + 2 * p)), jnp.sqrt(2 * level * (1 - p)))
        start = jnp.fmin(-jnp.log1p(-gap / (1 - p)), (level - p * jnp.log(p)) / (1 - p))
        u = lax.fori_loop(0, NEWTON_STEPS, newton_step, start)
        return jnp.where(mean < 1, p + (p - 1) * jnp.expm1(-u), 1)

    return random.each(of_arm, (mean, level))


class _Stateless(Policy):
    """The state has an entry for each arm, only to tell `choose` how many there are."""

    learns: ClassVar[bool] = False

    def init(self, problem: Problem, key: Array) -> Array:
        return jnp.ones(problem.n_arms, bool)


@dataclass(frozen=True)
class Fixed(_Stateless):
    """Always choose the same arm. When it is unavailable, choose an available one at random.

    Args:
        arm: The arm's position, from 0.
    """

    arm: int

    def init(self, problem: Problem, key: Array) -> Array:
        arm = np.asarray(self.arm).tolist()
        validate.whole("the fixed arm", arm, low=0, high=problem.n_arms - 1)
        return super().init(problem, key)

    def choose_in(self, state: Array, context: Context, key: Array) -> Choice:
        # As a mask, so that all arms share one compiled loop.
        arm = select.first_of(jnp.asarray(np.arange(len(state)) == self.arm))
        fixed = select.certain(arm, len(state))
        if context.available is None:
            return fixed
        return where(context.available[arm], fixed, select.among(context.available, key))


@dataclass(frozen=True)
class Uniform(_Stateless):
    """Choose every available arm with the same probability."""

    def choose_in(self, state: Array, context: Context, key: Array) -> Choice:
        return select.among(context.offered(len(state)), key)


@dataclass(frozen=True)
class Oracle(_Stateless):
    """Choose the arm with the highest true mean in each round, as a reference in simulations."""

    sees_means: ClassVar[bool] = True

    def choose_in(self, state: Array, context: Context, key: Array) -> Choice:
        means = jnp.where(context.offered(len(state)), context.x, -jnp.inf)
        return select.certain(means.argmax(), len(state))

    def recommend(self, state: Array, context: Context, key: Array) -> Array:
        return self.choose_in(state, context, key).arm
