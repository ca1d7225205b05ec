"""A Bayesian neural network in NumPyro, under stochastic gradient Langevin dynamics.

Thompson acts on where the chain stands, as in Xu et al. (2022), Langevin Monte Carlo for
contextual bandits. Name shuttle.trn to run on that table; otherwise it is the simulated dose.
"""

import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import pp_bandits as pb


def network(n_arms, hidden=32):
    def model(x, arm, reward=None):
        weight = dist.Normal(0, 2)
        inner = numpyro.sample("inner", weight.expand([x.shape[1], hidden]).to_event())
        outer = numpyro.sample("outer", weight.expand([hidden, n_arms]).to_event())
        logits = jax.nn.relu(x @ inner) @ outer / hidden**0.5
        logit = numpyro.deterministic("value", (logits * jax.nn.one_hot(arm, n_arms)).sum(-1))
        numpyro.sample("reward", dist.Bernoulli(logits=logit), obs=reward)

    return model


@dataclass(frozen=True)
class Langevin(pb.Inference):
    """Preconditioned as RMSprop is (Li et al. 2016). A temperature under 1 explores less."""

    steps: int = 20
    batch: int = 64
    step_size: float = 0.02
    temperature: float = 0.1

    def lanes(self, target):
        return 1

    def init(self, target, key):
        return target.draw_prior(key), jnp.ones(target.size)

    def refit(self, target, state, rows, key):
        def estimate(theta, picks):
            batch = rows.x[picks], rows.arm[picks], rows.reward[picks]
            likelihood = rows.count * target.log_likelihood(theta, *batch).mean()
            return target.log_prior(theta) + likelihood

        def step(state, luck):
            theta, squares = state
            slope = jax.grad(estimate)(theta, luck[0])
            squares = 0.95 * squares + 0.05 * slope**2
            size = self.step_size / (jnp.sqrt(squares) + 1)
            noise = jnp.sqrt(2 * size * self.temperature) * luck[1]
            return (theta + size * slope + noise, squares), None

        pick_key, noise_key = jax.random.split(key)
        picks = jax.random.randint(pick_key, (self.steps, self.batch), 0, rows.count)
        noises = jax.random.normal(noise_key, (self.steps, target.size))
        return jax.lax.scan(step, state, (picks, noises))[0]

    def draw(self, target, state, key):
        return state[0]


def policy_for(env):
    return pb.Bayes(network(env.n_arms), Langevin(), pb.rules.Thompson(), refit_every=10)


if __name__ == "__main__":
    env = pb.tables.read_labelled(sys.argv[1], label=-1) if sys.argv[1:] else pb.envs.Dose()
    logistic = pb.models.Logistic(env.n_arms, env.n_features)
    policies = {
        "network": policy_for(env),
        "logistic": pb.Bayes(logistic, pb.Laplace(), pb.rules.Thompson(), refit_every=10),
    }
    runs = pb.simulate(env, policies, steps=10_000 if sys.argv[1:] else 5000, seeds=16)
    print(pb.metrics.table(runs))
