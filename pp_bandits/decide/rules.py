"""Rules: from a posterior to an arm. All break ties at random."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from pp_bandits.core import validate
from pp_bandits.core.contracts import Belief, Rule
from pp_bandits.core.records import Choice
from pp_bandits.core.settings import pytree
from pp_bandits.kernels import select
from pp_bandits.kernels.random import fork


@pytree("sds", "epsilon")
@dataclass(frozen=True)
class Scored(Rule):
    """Greedy, EpsilonGreedy and UCB in one, so that they can share a compiled loop."""

    sds: Any
    epsilon: Any

    def choose(self, belief: Belief, key: Array) -> Choice:
        # Arms with the same posterior differ by the fit's rounding error, and must still tie.
        tolerance = 1e-4 * jnp.nan_to_num(belief.sd, posinf=0).min()
        best = select.is_best(belief.mean + self.sds * belief.sd, tolerance)
        return select.explore(select.among(best, fork(key, 0)), self.epsilon, fork(key, 1))


@pytree()
@dataclass(frozen=True)
class Thompson(Rule):
    """The best arm in a fresh posterior draw."""

    def choose(self, belief: Belief, key: Array) -> Choice:
        return Choice(arm=belief.draw_best(key))


class _Scoring(Rule):
    def choose(self, belief: Belief, key: Array) -> Choice:
        return self._canonical().choose(belief, key)


@pytree()
@dataclass(frozen=True)
class Greedy(_Scoring):
    """The arm with the highest posterior mean."""

    def _canonical(self) -> Rule:
        return Scored(0.0, 0.0)


@pytree("epsilon")
@dataclass(frozen=True, kw_only=True)
class EpsilonGreedy(_Scoring):
    """With probability `epsilon` a uniform arm, else the highest posterior mean."""

    epsilon: float = 0.1

    def __post_init__(self) -> None:
        validate.between("epsilon", self.epsilon, 0, 1)

    def _canonical(self) -> Rule:
        return Scored(0.0, self.epsilon)


@pytree("c")
@dataclass(frozen=True, kw_only=True)
class UCB(_Scoring):
    """The arm with the highest posterior mean plus `c` standard deviations."""

    c: float = 1.0

    def __post_init__(self) -> None:
        validate.between("c", self.c, 0)

    def _canonical(self) -> Rule:
        return Scored(self.c, 0.0)
