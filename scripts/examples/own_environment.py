"""An environment that drifts: each arm's logit takes a random walk."""

import jax

import pp_bandits as pb


class Drifting(pb.Environment):
    n_arms = 3

    def init(self, key):
        return jax.random.normal(key, [self.n_arms])

    def step(self, state, t, key):
        drift_key, reward_key = jax.random.split(key)
        means = jax.nn.sigmoid(state)
        rewards = jax.random.bernoulli(reward_key, means)
        drifted = state + 0.05 * jax.random.normal(drift_key, state.shape)
        return drifted, pb.Round(x=jax.numpy.zeros(0), rewards=rewards, means=means)


policies = {"ucb": pb.policies.UCB1(), "uniform": pb.policies.Uniform()}
pb.check(policies["ucb"], Drifting())
runs = pb.simulate(Drifting(), policies, steps=1000, seeds=200)
print(pb.metrics.regret(runs)[["mean", "se"]].reset_coords(drop=True).to_dataframe())
