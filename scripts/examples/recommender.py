"""A recommender: items are described by features, and half of them are out of stock."""

import numpy as np

import pp_bandits as pb

rng, taste, clicks = np.random.default_rng(0), np.array([2.0, -2.0, 0.0]), []
policy = pb.Bayes(pb.models.Logistic(20, 3, pooled=True), pb.Laplace(), pb.rules.Thompson())
agent = pb.Agent(policy, n_arms=20, n_arm_features=3)
for _ in range(300):
    items, in_stock = rng.normal(size=(20, 3)), rng.permutation(20) < 10
    choice = agent.choose(available=in_stock, arm_x=items)
    clicks.append(rng.logistic() < items[choice.arm] @ taste)
    agent.update(None, choice.arm, clicks[-1], prob=choice.prob, arm_x=items[choice.arm])
print(f"Click rate {np.mean(clicks):.2f}; any item at random would get 0.5")
