"""Rules: from a posterior to an arm. All break ties at random."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax, nn

from pp_bandits.core import validate
from pp_bandits.core.conformance import is_choice
from pp_bandits.core.contracts import Belief, Rule
from pp_bandits.core.records import Choice
from pp_bandits.core.settings import changed, is_builtin, pytree
from pp_bandits.kernels import select
from pp_bandits.kernels.random import fork

ALLOCATION_DRAWS = 1024


@pytree("sds", "epsilon")
@dataclass(frozen=True)
class Scored(Rule):
    """Greedy, EpsilonGreedy and UCB in one, so that they can share a compiled loop."""

    sds: Any
    epsilon: Any

    def choose(self, belief: Belief, key: Array) -> Choice:
        # Arms with the same posterior differ by the fit's rounding error, and must still tie.
        tolerance = 1e-4 * jnp.nan_to_num(belief.sd, posinf=0).min()
        best = select.is_best(belief.mean + self.sds * belief.sd, tolerance, belief.available)
        return select.explore(
            select.among(best, fork(key, 0)), self.epsilon, fork(key, 1), belief.available
        )


@pytree()
@dataclass(frozen=True)
class Thompson(Rule):
    """Thompson sampling: choose the best arm in a fresh draw from the posterior."""

    def choose(self, belief: Belief, key: Array) -> Choice:
        return Choice(arm=belief.draw_best(key))


class _Scoring(Rule):
    def choose(self, belief: Belief, key: Array) -> Choice:
        return self._canonical(belief.n_arms).choose(belief, key)


@pytree()
@dataclass(frozen=True)
class Greedy(_Scoring):
    """Choose the arm with the highest posterior mean."""

    def _canonical(self, n_arms: int) -> Rule:
        return Scored(0.0, 0.0)


@pytree("epsilon")
@dataclass(frozen=True, kw_only=True)
class EpsilonGreedy(_Scoring):
    """Choose the arm with the highest posterior mean, but sometimes explore uniformly.

    Args:
        epsilon: The probability of a uniformly random arm, from 0 to 1.
    """

    epsilon: float = 0.1

    def __post_init__(self) -> None:
        validate.between("epsilon", self.epsilon, 0, 1)

    def _canonical(self, n_arms: int) -> Rule:
        return Scored(0.0, self.epsilon)


@pytree("c")
@dataclass(frozen=True, kw_only=True)
class UCB(_Scoring):
    """Choose the arm with the highest upper confidence bound, `mean + c * sd`, of its posterior.

    Args:
        c: The number of posterior standard deviations to add, at least 0.
    """

    c: float = 1.0

    def __post_init__(self) -> None:
        validate.between("c", self.c, 0)

    def _canonical(self, n_arms: int) -> Rule:
        return Scored(self.c, 0.0)


@pytree("beta")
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
        leader = nn.softmax(log_p)
        probs = self.beta * leader + (1 - self.beta) * (leader[:, None] * challenger).sum(0)
        return select.by_chances(probs, key)


@pytree("rule", "floor")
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

    def __post_init__(self) -> None:
        validate.instance("rule", self.rule, Rule)
        validate.between("floor", self.floor, 0, 1)

    def choose(self, belief: Belief, key: Array) -> Choice:
        if not isinstance(self.floor, jax.core.Tracer):
            self._check(belief.n_arms)
        chances, offered = allocation(self.rule, belief, fork(key, 0)), belief.available

        def shares(raised: Array) -> Array:
            rest = jnp.where(raised | ~offered, 0, chances)
            room = 1 - self.floor * raised.sum(dtype=float)
            return jnp.where(raised, self.floor, rest * room / jnp.maximum(rest.sum(), 1e-30))

        def under(raised: Array) -> Array:
            return offered & ~raised & (shares(raised) < self.floor)

        # Raising some arms can push others under.
        none = jnp.zeros_like(offered)
        raised = lax.while_loop(lambda r: under(r).any(), lambda r: r | under(r), none)
        return select.by_chances(shares(raised), fork(key, 1))

    def _canonical(self, n_arms: int) -> Rule:
        self._check(n_arms)
        return changed(self, rule=self.rule._canonical(n_arms))

    def _check(self, n_arms: int) -> None:
        if self.floor * n_arms > 1 + 1e-6:
            raise ValueError(
                f"floor= is {self.floor:g}, but {n_arms} arms allow {1 / n_arms:.3g} at most"
            )


def allocation(rule: Rule, belief: Belief, key: Array) -> Array:
    """Each arm's chance under a rule: as it states them, or else from repeating its choice."""
    if type(rule) is Thompson and is_builtin(rule):
        return belief.p_best
    choice = rule.choose(belief, key)
    is_choice(f"{type(rule).__name__}.choose", choice, belief.n_arms)
    if choice.probs is not None:
        return jnp.asarray(choice.probs, float)
    arms = jax.vmap(lambda i: rule.choose(belief, fork(key, i)).arm)(jnp.arange(ALLOCATION_DRAWS))
    each_arm = jnp.arange(belief.n_arms, dtype=arms.dtype)[:, None]
    return (arms[None] == each_arm).sum(1, float) / ALLOCATION_DRAWS
