"""The contract of a decision rule, and what can be found out about any rule."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.core.conformance import is_choice
from pp_bandits.core.errors import explained
from pp_bandits.core.overrides import reset_shortcuts
from pp_bandits.core.records import Choice
from pp_bandits.inference.belief import Belief
from pp_bandits.inference.posteriors import DRAWS_FOR_CHANCES, DRAWS_FOR_MOMENTS
from pp_bandits.kernels.random import fork, key_shape

CHANCES = {"p_best", "log_p_best", "rewards_if_best", "p_ahead", "p_within"}
SPREADS = CHANCES | {"sd", "quantile"}


class Rule(ABC):
    """The base class of decision rules, which turn a posterior into an arm for `pb.Bayes`.

    Examples:
        >>> class Cautious(pb.Rule):
        ...     def choose(self, belief, key):
        ...         return pb.Choice(arm=(belief.mean - belief.sd).argmax())
        >>> model = pb.models.BetaBernoulli(2, alpha=[1, 50], beta=[1, 50])
        >>> pb.Agent(pb.Bayes(model, pb.Conjugate(), Cautious()), n_arms=2).choose().arm
        1
    """

    needs_spread: ClassVar[bool] = True
    """False if the rule reads `sd` or `p_best`, and yet is meant to work on a single point."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        reset_shortcuts(cls, Rule, probs=("choose",), needs_spread=("choose",))

    @abstractmethod
    def choose(self, belief: Belief, key: Array) -> Choice:
        """Choose an arm. This must be a pure JAX function.

        Args:
            belief: The posterior of the arms' values in this round's context.
            key: A JAX random key for this choice.
        """

    def probs(self, belief: Belief, key: Array) -> Array:
        """Return each arm's chance, `[n_arms]`: as `choose` states them, or else by repeating it.

        Args:
            belief: The posterior of the arms' values in this round's context.
            key: A JAX random key.
        """
        if (stated := checked_choice(self, belief, key).probs) is not None:
            return jnp.asarray(stated, float)
        repeats = jnp.arange(DRAWS_FOR_CHANCES)
        arms = jax.vmap(lambda i: self.choose(belief, fork(key, i)).arm)(repeats)
        return jax.nn.one_hot(arms, belief.n_arms, axis=0, dtype=float).mean(1)


def checked_choice(rule: Rule, belief: Belief, key: Array) -> Choice:
    with explained(name := f"{type(rule).__name__}.choose"):
        choice = rule.choose(belief, key)
    is_choice(name, choice, belief.n_arms)
    return choice


def reads_of(rule: Rule, n_arms: int) -> list[str]:
    """The members of a belief that the rule reads, as often as it does."""
    reads: list[str] = []

    class Blank:
        def __getattr__(self, name: str) -> Any:
            reads.extend([name] * (name not in ("n_arms", "available", "among")))
            even, none = jnp.full(n_arms, 1 / n_arms, float), jnp.int32(0)
            known = {"n_arms": n_arms, "t": none, "available": even > 0, "effective_draws": even[0]}
            calls: Any = {"draw": lambda key: even, "draw_best": lambda key: none}
            calls |= {"among": lambda _: self, "quantile": lambda q: even}
            calls |= {"draws": lambda key, n: jnp.tile(even, (n, 1)), "p_within": lambda _: even[0]}
            square = jnp.tile(even, (n_arms, 1))
            calls |= {"rewards_if_best": (even, square), "p_ahead": lambda margin=0: square}
            return (known | calls).get(name, even)

    blank: Any = Blank()
    try:
        jax.eval_shape(lambda key: checked_choice(rule, blank, key), key_shape())
    except ValueError:
        return ["p_best", "t"]  # It needs a real posterior, and may read anything of that.
    return reads


def draws_needed_for(rule: Rule, n_arms: int) -> int:
    """How many different draws a posterior needs: to put a mean within 0.1 sd, or chances 2%."""
    asked = [name for name in reads_of(rule, n_arms) if name != "t"]
    if asked == ["draw_best"]:
        return 1
    return DRAWS_FOR_MOMENTS if {*asked} <= {"mean", "sd", "draw", "rewards"} else DRAWS_FOR_CHANCES
