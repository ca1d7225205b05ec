"""Neural-linear (Riquelme, Tucker and Snoek 2018) as your own inference method.

Optax trains a network, and each arm's last layer is a Bayesian regression on its features. Name
shuttle.trn to run on that table; otherwise it is the simulated dose.
"""

import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import optax

import pp_bandits as pb


def features(inner, x):
    return jax.nn.relu(x @ inner) / inner.shape[1] ** 0.5


@dataclass(frozen=True)
class NeuralLinear(pb.Inference):
    """`noise` is the sd of a reward, and `scale` the prior sd of the last layer's weights."""

    n_arms: int
    hidden: int = 32
    noise: float = 0.2
    scale: float = 1.0
    steps: int = 100
    optimiser = optax.adam(0.02)

    def model(self, x, arm, reward=None):
        inner = numpyro.sample("inner", dist.Normal().expand([x.shape[1], self.hidden]).to_event())
        last = dist.Normal(0, self.scale).expand([self.n_arms, self.hidden]).to_event()
        means = features(inner, x) @ numpyro.sample("outer", last).T
        mean = (means * jax.nn.one_hot(arm, self.n_arms)).sum(-1)
        numpyro.sample("reward", dist.Normal(mean, self.noise), obs=reward)

    def lanes(self, target):
        return 1

    def init(self, target, key):
        theta, roots = target.draw_prior(key), jnp.zeros((self.n_arms, self.hidden, self.hidden))
        return theta, self.optimiser.init(theta), theta, roots

    def refit(self, target, state, rows, key):
        def loss(theta, picks):
            batch = rows.x[picks], rows.arm[picks], rows.reward[picks]
            likelihood = rows.count * target.log_likelihood(theta, *batch).mean()
            return -(target.log_prior(theta) + likelihood) * (rows.count > 0)

        def train(both, picks):
            change, moments = self.optimiser.update(jax.grad(loss)(both[0], picks), both[1])
            return (both[0] + change, moments), None

        picks = jax.random.randint(key, (self.steps, 64), 0, rows.count)
        theta, moments = jax.lax.scan(train, state[:2], picks)[0]
        inner = target.constrain(theta)["inner"]
        found = features(inner, rows.x) / self.noise

        def regress(arm):
            own = found * ((rows.arm == arm) & (jnp.arange(len(found)) < rows.count))[:, None]
            precision = own.T @ own + jnp.eye(self.hidden) / self.scale**2
            root = jnp.linalg.inv(jnp.linalg.cholesky(precision)).T
            return root @ (root.T @ (own.T @ rows.reward)) / self.noise, root

        outer, roots = jax.lax.map(regress, jnp.arange(self.n_arms))
        return theta, moments, jnp.append(inner, outer), roots  # theta has the sites in order.

    def draw(self, target, state, key):
        *_, centre, roots = state
        spread = (roots * jax.random.normal(key, (self.n_arms, 1, self.hidden))).sum(-1)
        return centre.at[-spread.size :].add(spread.ravel())


def policy_for(env, **settings):
    method = NeuralLinear(env.n_arms, **settings)
    return pb.Bayes(method.model, method, pb.rules.Thompson(), refit_every=50)


if __name__ == "__main__":
    env = pb.tables.read_labelled(sys.argv[1], label=-1) if sys.argv[1:] else pb.envs.Dose()
    steps = 10_000 if sys.argv[1:] else 5000
    print(pb.metrics.table(pb.simulate(env, {"neural": policy_for(env)}, steps=steps, seeds=16)))
