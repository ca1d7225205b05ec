"""Rules: from a posterior to an arm. All break ties at random."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from pp_bandits import validate
from pp_bandits.contracts import Belief, Choice, Rule
from pp_bandits.kernels import select
from pp_bandits.kernels.random import fork

__all__ = ["UCB", "EpsilonGreedy", "Greedy", "Thompson"]


def _highest(belief: Belief, sds: float, key: Array) -> Choice:
    # Arms with the same posterior differ by the fit's rounding error, and must still tie.
    tolerance = 1e-4 * jnp.nan_to_num(belief.sd, posinf=0).min()
    return select.among(select.is_best(belief.mean + sds * belief.sd, tolerance), key)


@dataclass(frozen=True)
class Thompson(Rule):
    """The best arm in a fresh posterior draw."""

    def choose(self, belief: Belief, key: Array) -> Choice:
        return Choice(arm=belief.draw_best(key))


@dataclass(frozen=True)
class Greedy(Rule):
    """The arm with the highest posterior mean."""

    def choose(self, belief: Belief, key: Array) -> Choice:
        return _highest(belief, 0.0, key)


@dataclass(frozen=True, kw_only=True)
class EpsilonGreedy(Rule):
    """With probability `epsilon` a uniform arm, else the highest posterior mean."""

    epsilon: float = 0.1

    def __post_init__(self) -> None:
        validate.between("epsilon", self.epsilon, 0, 1)

    def choose(self, belief: Belief, key: Array) -> Choice:
        return select.explore(_highest(belief, 0.0, fork(key, 0)), self.epsilon, fork(key, 1))


@dataclass(frozen=True, kw_only=True)
class UCB(Rule):
    """The arm with the highest posterior mean plus `c` standard deviations."""

    c: float = 1.0

    def __post_init__(self) -> None:
        validate.between("c", self.c, 0)

    def choose(self, belief: Belief, key: Array) -> Choice:
        return _highest(belief, self.c, key)
