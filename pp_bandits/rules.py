"""Rules: from a posterior to an arm."""

from pp_bandits.decide.rules import UCB, EpsilonGreedy, Floored, Greedy, Thompson, TopTwo

__all__ = ["UCB", "EpsilonGreedy", "Floored", "Greedy", "Thompson", "TopTwo"]
