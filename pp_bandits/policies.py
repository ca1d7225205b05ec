"""Policies that need no model, and wrappers. For a policy with a model, see `pb.Bayes`."""

from pp_bandits.decide.baselines import KLUCB, UCB1, EpsilonGreedy, Fixed, Greedy, Oracle, Uniform
from pp_bandits.decide.batched import Batched
from pp_bandits.decide.wrapper import Wrapper

__all__ = ["KLUCB", "UCB1", "EpsilonGreedy", "Fixed", "Greedy", "Oracle", "Uniform"]
__all__ += ["Batched", "Wrapper"]
