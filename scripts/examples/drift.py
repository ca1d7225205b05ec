"""Arms whose means are reversed every 500 steps, with and without forgetting."""

import jax

import pp_bandits as pb


class Reversing(pb.Environment):
    n_arms = 3

    def step(self, state, t, key):
        means = 0.5 + jax.numpy.array([0.2, 0, -0.2]) * (1 - 2 * (t // 500 % 2))
        return state, pb.Round(x=means[:0], rewards=jax.random.bernoulli(key, means), means=means)


parts = pb.models.BetaBernoulli(3), pb.Conjugate(), pb.rules.Thompson()
policies = {"plain": pb.Bayes(*parts), "forgetful": pb.Bayes(*parts, discount=0.99)}
runs = pb.simulate(Reversing(), policies, steps=2000, seeds=2000, record_every=100)
print(pb.metrics.regret(runs)["mean"].to_pandas())
