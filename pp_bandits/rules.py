"""Decision rules for `pb.Bayes`, which turn a posterior into an arm. All break ties at random.

They compare arms on the model's site `value` if it has one, and otherwise on the mean reward.
"""

from pp_bandits.decide.rules import (
    IDS,
    UCB,
    BayesUCB,
    EpsilonGreedy,
    Floored,
    Greedy,
    Proportional,
    Thompson,
    TopTwo,
)

__all__ = ["IDS", "UCB", "BayesUCB", "EpsilonGreedy", "Greedy", "Thompson", "TopTwo"]
__all__ += ["Floored", "Proportional"]
