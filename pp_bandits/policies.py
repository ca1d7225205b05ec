"""Policies that need no model. For one with a model, see `pb.Bayes`."""

from pp_bandits.decide.baselines import UCB1, EpsilonGreedy, Fixed, Greedy, Oracle, Uniform

__all__ = ["UCB1", "EpsilonGreedy", "Fixed", "Greedy", "Oracle", "Uniform"]
