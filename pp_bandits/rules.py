"""Decision rules for `pb.Bayes`, which turn a posterior into an arm. All break ties at random.

They compare arms on the model's site `value` if it has one, and otherwise on the mean reward.
"""

from pp_bandits.decide.rules import UCB, EpsilonGreedy, Floored, Greedy, Thompson, TopTwo

__all__ = ["UCB", "EpsilonGreedy", "Floored", "Greedy", "Thompson", "TopTwo"]
