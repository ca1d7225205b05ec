"""Rules: from a posterior to an arm. All break ties at random."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, nn

from pp_bandits.core import validate
from pp_bandits.core.records import Choice
from pp_bandits.decide.rule import Rule
from pp_bandits.inference.belief import Belief
from pp_bandits.inference.posterior import DRAWS_FOR_MOMENTS
from pp_bandits.internals.programs import kernel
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
    scores = mean + sds * sd
    tolerance = 1e-4 * jnp.nan_to_num(sd, posinf=0).min()
    greedy = select.among(select.is_best(scores, tolerance, offered), fork(key, 0))
    return select.explore(greedy, epsilon, fork(key, 1), offered)


@dataclass(frozen=True)
class Thompson(Rule):
    """Thompson sampling: choose the best arm in a fresh draw from the posterior."""

    draws_needed: ClassVar[int] = 1

    def choose(self, belief: Belief, key: Array) -> Choice:
        return Choice(arm=belief.draw_best(key))

    def probs(self, belief: Belief, key: Array) -> Array:
        return belief.p_best


@dataclass(frozen=True)
class Greedy(Rule):
    """Choose the arm with the highest posterior mean."""

    draws_needed: ClassVar[int] = DRAWS_FOR_MOMENTS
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
    draws_needed: ClassVar[int] = DRAWS_FOR_MOMENTS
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
    draws_needed: ClassVar[int] = DRAWS_FOR_MOMENTS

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
        log_p = belief.log_p_best
        offered = belief.available
        # Row i is about the arms that may challenge arm i. A lone arm challenges itself.
        others = offered[None] & ~jnp.eye(belief.n_arms, dtype=bool)
        rivals = others | (offered[None] & ~others.any(1, keepdims=True))
        challenger = nn.softmax(jnp.where(rivals, log_p.clip(-1e30)[None], -jnp.inf), 1)
        leader = nn.softmax(log_p)
        beta = float(self.beta)
        second = (leader[:, None] * challenger).sum(0)
        return select.by_chances(beta * leader + (1 - beta) * second, key)


@dataclass(frozen=True)
class BayesUCB(Rule):
    """Bayes-UCB (Kaufmann et al. 2012): in round t, choose the highest quantile at 1 - 1/t."""

    def choose(self, belief: Belief, key: Array) -> Choice:
        # At the level 0 of the first round all arms would tie, whatever their priors.
        level = 1 - 1 / (belief.t + 1).clip(2).astype(float)
        return _best_score(belief.quantile(level), belief.sd, belief.available, key, 0.0, 0.0)


@dataclass(frozen=True)
class IDS(Rule):
    """Information-directed sampling, by variance (Russo and Van Roy 2018).

    It plays the mixture of two arms with the least squared regret for its information. An arm's
    information is the variance of its expected reward across which arm is the best.
    """

    def choose(self, belief: Belief, key: Array) -> Choice:
        p_best, rewards = belief.rewards_if_best
        p_best = p_best[:, None]
        regret = (p_best * abs(jnp.diagonal(rewards)[:, None] - rewards)).sum(0)
        information = (p_best * (rewards - (p_best * rewards).sum(0, keepdims=True)) ** 2).sum(0)
        return select.by_chances(_least_ratio(regret, information, belief.available), key)


@kernel()
def _least_ratio(regret: Array, information: Array, offered: Array) -> Array:
    """Each arm's chance. A pair `[i, j]` gives arm i its `share`, and arm j the rest."""
    unit = jnp.maximum(regret.max(), jnp.sqrt(information.max())).clip(1e-30)
    regret = regret / unit
    information = (jnp.sqrt(information) / unit) ** 2 + 1e-20
    more_regret = regret[:, None] - regret[None]
    more_information = information[:, None] - information[None]
    # Where the ratio's derivative in the share is 0.
    stationary = regret[None] / more_regret - 2 * information[None] / more_information
    share = jnp.nan_to_num(stationary).clip(0, 1)

    def mixed(by_arm: Array) -> Array:
        return share * by_arm[:, None] + (1 - share) * by_arm[None]

    cost = mixed(regret)
    gain = mixed(information)
    ratio = jnp.where(offered[:, None] & offered[None], jnp.nan_to_num(cost**2 / gain), jnp.inf)
    # The ratio is convex, so an even mixture of the pairs that tie does as well.
    is_least = (ratio <= ratio.min() * (1 + 1e-3)).astype(float)
    return ((is_least * share).sum(1) + (is_least * (1 - share)).sum(0)) / is_least.sum()


@dataclass(frozen=True, kw_only=True)
class Proportional(Rule):
    """Allocate at random, with chances in proportion to `p_best ** power`.

    Args:
        power: 0 for equal allocation, 1 for Thompson's, and between them to soften that.
    """

    power: float = 0.5

    def __post_init__(self) -> None:
        validate.between("power", self.power, 0)

    def choose(self, belief: Belief, key: Array) -> Choice:
        weights = belief.available.astype(float)
        if self.power:
            p_best = belief.p_best.clip(0)
            weights *= (p_best / p_best.max()) ** float(self.power)
        return select.by_chances(weights / weights.sum(), key)


@dataclass(frozen=True)
class Floored(Rule):
    """Another rule, with a minimum allocation probability for every available arm.

    Arms under the floor are raised to it, and the others share the rest in proportion.

    Args:
        rule: The rule to start from.
        floor: The least probability of an available arm: a number, or `[n_arms]`. The floors of
            all the arms may add up to 1 at most.

    Examples:
        >>> model = pb.models.BetaBernoulli(2, alpha=[1, 50], beta=[50, 1])
        >>> rule = pb.rules.Floored(pb.rules.Thompson(), floor=0.25)
        >>> agent = pb.Agent(pb.Bayes(model, pb.Conjugate(), rule), n_arms=2)
        >>> agent.choose().probs.round(2).tolist()
        [0.25, 0.75]
    """

    rule: Rule
    floor: float | Sequence[float]

    @property
    def needs_spread(self) -> bool:  # type: ignore[override]
        return self.rule.needs_spread

    def __post_init__(self) -> None:
        validate.instance("rule", self.rule, Rule)
        if isinstance(self.floor, Mapping):
            raise ValueError("a rule does not know the arms' names, so give floor as a list")
        if np.ndim(self.floor):
            floors = validate.numbers("floor", self.floor, 1).tolist()
            object.__setattr__(self, "floor", tuple(floors))
        else:
            floors = [self.floor]
        for floor in floors:
            validate.between("floor", floor, 0, 1)
        if (total := np.sum(floors)) > 1 + 1e-6:
            raise ValueError(f"the floors in floor= add up to {total:g}, which is more than 1")

    def choose(self, belief: Belief, key: Array) -> Choice:
        chances = self.rule.probs(belief, fork(key, 0))
        return select.by_chances(floored(self, chances, belief.available), fork(key, 1))


def floored(rule: Rule, chances: Array, offered: Array) -> Array:
    """These chances, raised to the rule's floors if it has any."""
    if not isinstance(rule, Floored):
        return chances
    n_arms = len(chances)
    if np.ndim(rule.floor) and np.size(rule.floor) != n_arms:
        raise ValueError(f"floor= has {np.size(rule.floor)} entries, but there are {n_arms} arms")
    floors = np.broadcast_to(rule.floor, n_arms)
    if floors.sum() > 1 + 1e-6:
        raise ValueError(
            f"floor= is {rule.floor:g}, but {n_arms} arms allow {1 / n_arms:.3g} at most"
        )
    return _raised(chances, offered, jnp.asarray(floors, float))


@kernel()
def _raised(chances: Array, offered: Array, floors: Array) -> Array:
    """`maximum(floors, factor * chances)`, with the factor that makes them add up to 1."""
    chances = jnp.where(offered, chances, 0)
    floors = jnp.where(offered, floors, 0)
    # Row k supposes that the arms nearer to their floor than arm k are the ones raised.
    is_raised = chances[None] * floors[:, None] < chances[:, None] * floors[None]
    rest = jnp.where(is_raised, 0, chances[None]).sum(1)
    room = (1 - jnp.where(is_raised, floors[None], 0).sum(1)).clip(0)
    factor = jnp.where(chances > 0, room / rest, jnp.inf).min()
    return jnp.maximum(floors, factor * chances)
