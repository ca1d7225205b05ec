"""The standard problems of `pb.scorecard`. Each breaks another kind of approximation.

A problem is a function that returns an environment, a model, and a number of steps. Copy one to
make your own.
"""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from pp_bandits import envs, models
from pp_bandits.core.contracts import Environment, Model
from pp_bandits.core.records import Round

__all__ = ["correlated", "dose", "hierarchy", "ordinal", "outliers", "rare", "sparse", "wide"]

VERSION = 1
"""It rises whenever a problem changes, or one is added. Every card records it."""
Problem = tuple[Environment, Model, int]


def rare() -> Problem:
    """Skew: one arm of ten pays 10% of the time and the rest 1%, under a wide prior."""
    return envs.Bernoulli([0.1] + [0.01] * 9), models.Logistic(10, 0, prior_scale=5), 1000


def dose() -> Problem:
    """The mild case: a logistic regression for each of three doses."""
    return envs.Dose(), models.Logistic(3, 6), 1000


class Correlated(Environment):
    """Linear arms, whose eight features have a variance of 1/8 and a correlation of 0.9."""

    n_arms = 4
    n_features = 8

    def init(self, key: Array) -> Array:
        return jax.random.normal(key, (4, 8))

    def step(self, state: Array, t: Array, key: Array) -> tuple[Array, Round]:
        shared, own, noise = jnp.split(jax.random.normal(key, (13,)), [1, 9])
        x = (0.9**0.5 * shared + 0.1**0.5 * own) / 8**0.5
        means = state @ x
        return state, Round(x=x, rewards=means + 0.5 * noise, means=means)


def correlated() -> Problem:
    """Covariance: a linear model, whose posterior is a Gaussian that is far from diagonal."""
    return Correlated(), models.Linear(4, 8, prior_scale=1, noise=0.5), 1000


def ordinal() -> Problem:
    """Two modes: a wrong medium dose does not say whether it was too low or too high."""
    return envs.Dose(), models.Ordinal(3, 6), 1000


def outliers() -> Problem:
    """Heavy tails: five centres, with rewards from Student's t on two degrees of freedom."""

    def model(x: Array, arm: Array, reward: Array | None = None) -> None:
        centre = jnp.asarray(numpyro.sample("centre", dist.Normal().expand((5,)).to_event()))
        numpyro.sample("reward", dist.StudentT(2.0, centre[arm], 0.5), obs=reward)

    return envs.FromPrior(model, n_arms=5), model, 1000


def hierarchy() -> Problem:
    """A learned scale: twelve logits round a common mean."""

    def model(x: Array, arm: Array, reward: Array | None = None) -> None:
        mu = numpyro.sample("mu", dist.Normal(-2.0, 1.0))
        tau = numpyro.sample("tau", dist.HalfNormal(1.0))
        z = jnp.asarray(numpyro.sample("z", dist.Normal().expand((12,)).to_event()))
        numpyro.sample("reward", dist.Bernoulli(logits=mu + tau * z[arm]), obs=reward)

    return envs.FromPrior(model, n_arms=12), model, 1000


class Clicks(Environment):
    """Five adverts, each clicked a few times in a hundred, by visitors with two traits."""

    n_arms = 5
    n_features = 3

    def init(self, key: Array) -> Array:
        return jnp.array([[-4.0, 0.0, 0.0]]) + jax.random.normal(key, (5, 3))

    def step(self, state: Array, t: Array, key: Array) -> tuple[Array, Round]:
        for_traits, for_clicks = jax.random.split(key)
        x = jnp.append(1.0, jax.random.normal(for_traits, (2,)))
        means = jax.nn.sigmoid(state @ x)
        return state, Round(x=x, rewards=jax.random.bernoulli(for_clicks, means), means=means)


def sparse() -> Problem:
    """Skew in several directions: rare rewards with features."""
    return Clicks(), models.Logistic(5, 3, prior_scale=3), 1000


def wide() -> Problem:
    """More weights than rows: six arms by twenty features, for a hundred steps."""
    model = models.Logistic(6, 20)
    return envs.FromPrior(model, n_arms=6, n_features=20), model, 100


STANDARD = {
    problem.__name__: problem
    for problem in (rare, dose, correlated, ordinal, outliers, hierarchy, sparse, wide)
}
