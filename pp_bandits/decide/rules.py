"""Rules: from a posterior to an arm. All break ties at random."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax, nn

from pp_bandits.core import validate
from pp_bandits.core.programs import kernel
from pp_bandits.core.records import Choice
from pp_bandits.decide.rule import Rule
from pp_bandits.inference.belief import Belief
from pp_bandits.kernels import select
from pp_bandits.kernels.random import fork


def _by_score(belief: Belief, key: Array, sds: float = 0, epsilon: float = 0) -> Choice:
    """Greedy, EpsilonGreedy and UCB in one, so that they trace alike and share a compiled loop."""
    return _best_score(belief.mean, belief.sd, belief.available, key, float(sds), float(epsilon))


@kernel()
def _best_score(
    mean: Array, sd: Array, offered: Array, key: Array, sds: float, epsilon: float
) -> Choice:
    # Arms with the same posterior differ by the fit's rounding error, and must still tie.
    best = select.is_best(mean + sds * sd, 1e-4 * jnp.nan_to_num(sd, posinf=0).min(), offered)
    return select.explore(select.among(best, fork(key, 0)), epsilon, fork(key, 1), offered)


@dataclass(frozen=True)
class Thompson(Rule):
    """Thompson sampling: choose the best arm in a fresh draw from the posterior."""

    def choose(self, belief: Belief, key: Array) -> Choice:
        return Choice(arm=belief.draw_best(key))

    def probs(self, belief: Belief, key: Array) -> Array:
        return belief.p_best


@dataclass(frozen=True)
class Greedy(Rule):
    """Choose the arm with the highest posterior mean."""

    needs_spread: ClassVar[bool] = False

    def choose(self, belief: Belief, key: Array) -> Choice:
        return _by_score(belief, key)


@dataclass(frozen=True, kw_only=True)
class EpsilonGreedy(Rule):
    """Choose the arm with the highest posterior mean, but sometimes explore uniformly.

    Args:
        epsilon: The probability of a uniformly random arm, from 0 to 1.
    """

    epsilon: float = 0.1
    needs_spread: ClassVar[bool] = False

    def __post_init__(self) -> None:
        validate.between("epsilon", self.epsilon, 0, 1)

    def choose(self, belief: Belief, key: Array) -> Choice:
        return _by_score(belief, key, epsilon=self.epsilon)


@dataclass(frozen=True, kw_only=True)
class UCB(Rule):
    """Choose the arm with the highest upper confidence bound, `mean + c * sd`, of its posterior.

    Args:
        c: The number of posterior standard deviations to add, at least 0.
    """

    c: float = 1.0

    def __post_init__(self) -> None:
        validate.between("c", self.c, 0)

    def choose(self, belief: Belief, key: Array) -> Choice:
        return _by_score(belief, key, sds=self.c)


@dataclass(frozen=True, kw_only=True)
class TopTwo(Rule):
    """Top-two Thompson sampling (Russo 2016), which gives up reward to find the best arm sooner.

    Args:
        beta: The probability of choosing Thompson's arm. Otherwise it draws again until another arm
            is the best. That arm's chances are computed, so a sure leader costs no more time.
    """

    beta: float = 0.5

    def __post_init__(self) -> None:
        validate.between("beta", self.beta, 0, 1)

    def choose(self, belief: Belief, key: Array) -> Choice:
        log_p, offered = belief.log_p_best, belief.available
        others = offered[None] & ~jnp.eye(belief.n_arms, dtype=bool)
        rivals = others | (offered[None] & ~others.any(1, keepdims=True))
        challenger = nn.softmax(jnp.where(rivals, log_p.clip(-1e30)[None], -jnp.inf), 1)
        leader, beta = nn.softmax(log_p), float(self.beta)
        second = (leader[:, None] * challenger).sum(0)
        return select.by_chances(beta * leader + (1 - beta) * second, key)


@dataclass(frozen=True)
class Floored(Rule):
    """Another rule, with a minimum allocation probability for every available arm.

    Arms under the floor are raised to it, and the others share the rest in proportion.

    Args:
        rule: The rule to start from.
        floor: The least probability of each available arm, from 0 to `1 / n_arms`.

    Examples:
        >>> model = pb.models.BetaBernoulli(2, alpha=[1, 50], beta=[50, 1])
        >>> rule = pb.rules.Floored(pb.rules.Thompson(), floor=0.25)
        >>> agent = pb.Agent(pb.Bayes(model, pb.Conjugate(), rule), n_arms=2)
        >>> agent.choose().probs.round(2).tolist()
        [0.25, 0.75]
    """

    rule: Rule
    floor: float

    @property
    def needs_spread(self) -> bool:  # type: ignore[override]
        return self.rule.needs_spread

    def __post_init__(self) -> None:
        validate.instance("rule", self.rule, Rule)
        validate.between("floor", self.floor, 0, 1)

    def choose(self, belief: Belief, key: Array) -> Choice:
        if self.floor * (n_arms := belief.n_arms) > 1 + 1e-6:
            most = f"{n_arms} arms allow {1 / n_arms:.3g} at most"
            raise ValueError(f"floor= is {self.floor:g}, but {most}")
        chances = self.rule.probs(belief, fork(key, 0))
        floored = _floored(chances, belief.available, float(self.floor))
        return select.by_chances(floored, fork(key, 1))


@kernel()
def _floored(chances: Array, offered: Array, floor: float) -> Array:
    def shares(raised: Array) -> Array:
        rest = jnp.where(raised | ~offered, 0, chances)
        room = 1 - floor * raised.sum(dtype=float)
        return jnp.where(raised, floor, rest * room / jnp.maximum(rest.sum(), 1e-30))

    def under(raised: Array) -> Array:
        return offered & ~raised & (shares(raised) < floor)

    # Raising some arms can push others under.
    none = jnp.zeros_like(offered)
    return shares(lax.while_loop(lambda r: under(r).any(), lambda r: r | under(r), none))
