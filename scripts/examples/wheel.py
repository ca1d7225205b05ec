"""The wheel bandit of Riquelme, Tucker and Snoek (2018), where only exploration pays.

The context is a point in the unit disc. The first arm pays 1.2 and the others 1, except beyond the
radius `delta`, where the arm of the point's quadrant pays 50.
"""

import jax
import jax.numpy as jnp

import pp_bandits as pb


class Wheel(pb.Environment):
    n_arms, n_features = 5, 3

    def __init__(self, delta):
        self.delta = delta

    def step(self, state, t, key):
        point_key, noise_key = jax.random.split(key)
        area, turn = jax.random.uniform(point_key, (2,))
        radius, angle = jnp.sqrt(area), 2 * jnp.pi * turn
        x = jnp.array([1.0, radius * jnp.cos(angle), radius * jnp.sin(angle)])
        pays = (jnp.arange(5) == 1 + jnp.floor(4 * turn)) & (radius > self.delta)
        means = jnp.where(pays, 50.0, jnp.array([1.2, 1, 1, 1, 1]))
        rewards = means + 0.01 * jax.random.normal(noise_key, (5,))
        return state, pb.Round(x=x, rewards=rewards, means=means)


if __name__ == "__main__":
    from neural_linear import policy_for

    env = Wheel(delta=0.7)
    policies = {
        "neural-linear": policy_for(env, noise=10.0, scale=100.0),
        "linear": pb.Bayes(pb.models.Linear(5, 3), pb.Conjugate(), pb.rules.Thompson()),
        "uniform": pb.policies.Uniform(),
    }
    print(pb.metrics.table(pb.simulate(env, policies, steps=2000, seeds=16)))
