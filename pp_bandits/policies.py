"""Policies that need no model, and `Wrapper`. For a policy with a model, see `pb.Bayes`."""

from pp_bandits.decide.baselines import UCB1, EpsilonGreedy, Fixed, Greedy, Oracle, Uniform
from pp_bandits.decide.wrapper import Wrapper

__all__ = ["UCB1", "EpsilonGreedy", "Fixed", "Greedy", "Oracle", "Uniform", "Wrapper"]
