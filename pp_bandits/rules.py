"""Rules: from a posterior to an arm."""

from pp_bandits.decide.rules import UCB, EpsilonGreedy, Greedy, Thompson

__all__ = ["UCB", "EpsilonGreedy", "Greedy", "Thompson"]
