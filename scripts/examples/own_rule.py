"""Your own rule: optimistic Thompson, which never rates an arm below its posterior mean."""

import jax.numpy as jnp

import pp_bandits as pb


class Optimistic(pb.Rule):
    def choose(self, belief, key):
        return pb.Choice(arm=jnp.maximum(belief.draw(key), belief.mean).argmax())


env = pb.envs.Bernoulli([0.3, 0.5, 0.6])
policy = pb.Bayes(pb.models.BetaBernoulli(n_arms=3), pb.Conjugate(), Optimistic())
pb.check(policy, env)
runs = pb.simulate(
    env, {"optimistic": policy, "uniform": pb.policies.Uniform()}, steps=1000, seeds=200
)
print(pb.metrics.regret(runs)[["mean", "se"]].reset_coords(drop=True).to_dataframe())
