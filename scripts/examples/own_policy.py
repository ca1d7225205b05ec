"""A policy with its own state: EXP3, which weights each reward by the chance of having seen it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

import pp_bandits as pb


@dataclass(frozen=True)
class EXP3(pb.Policy):
    gamma: float = 0.1

    def init(self, problem, key):
        return jnp.zeros(problem.n_arms)

    def choose(self, state, x, key):
        probs = (1 - self.gamma) * jax.nn.softmax(state) + self.gamma / len(state)
        return pb.Choice(arm=jax.random.choice(key, len(state), p=probs), probs=probs)

    def update(self, state, observation):
        gain = self.gamma / len(state) * observation.reward / observation.prob
        return state.at[observation.arm].add(gain)


env = pb.envs.Bernoulli([0.3, 0.5, 0.6])
pb.check(EXP3(), env)
runs = pb.simulate(env, {"exp3": EXP3(), "uniform": pb.policies.Uniform()}, steps=1000, seeds=200)
print(pb.metrics.regret(runs)[["mean", "se"]].reset_coords(drop=True).to_dataframe())
