"""The contract of a decision rule."""

from abc import ABC, abstractmethod
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.core.conformance import is_choice
from pp_bandits.core.errors import explained
from pp_bandits.core.overrides import reset_shortcuts
from pp_bandits.core.records import Choice
from pp_bandits.inference.belief import Belief, NoSpreadError
from pp_bandits.inference.posterior import DRAWS_FOR_CHANCES
from pp_bandits.kernels.random import fork


class Rule(ABC):
    """The base class of decision rules, which turn a posterior into an arm for `pb.Bayes`.

    Attributes:
        draws_needed: How many different draws a sampler must keep for the rule: 1 for one draw at
            each choice, 128 for a mean or an sd, and by default 1,024, for chances and quantiles.
        needs_spread: False if the rule reads `sd` or `p_best`, and yet is meant to work on a
            posterior that is a single point.

    Examples:
        >>> class Cautious(pb.Rule):
        ...     def choose(self, belief, key):
        ...         return pb.Choice(arm=(belief.mean - belief.sd).argmax())
        >>> model = pb.models.BetaBernoulli(2, alpha=[1, 50], beta=[1, 50])
        >>> pb.Agent(pb.Bayes(model, pb.Conjugate(), Cautious()), n_arms=2).choose().arm
        1
    """

    draws_needed: ClassVar[int] = DRAWS_FOR_CHANCES
    needs_spread: ClassVar[bool] = True

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        # What a parent class says of its own `choose` may be untrue of a new one.
        reset_shortcuts(
            cls, Rule, probs=("choose",), draws_needed=("choose",), needs_spread=("choose",)
        )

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
        arms = jax.vmap(lambda repeat: self.choose(belief, fork(key, repeat)).arm)(repeats)
        return jax.nn.one_hot(arms, belief.n_arms, axis=0, dtype=float).mean(1)


def checked_choice(rule: Rule, belief: Belief, key: Array) -> Choice:
    name = type(rule).__name__
    try:
        with explained(f"{name}.choose"):
            choice = rule.choose(belief, key)
    except NoSpreadError:
        raise ValueError(
            f"{name} reads the posterior's spread, but every draw of this method is the same point"
        ) from None
    is_choice(f"{name}.choose", choice, belief.n_arms)
    return choice
