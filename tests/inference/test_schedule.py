"""In a loop, a Gaussian stays within 0.1 sd and 10% of its own full fit, at 99% of refits."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import plain_loop
import pytest
from helpers import states_along, thompson

import pp_bandits as pb


def table(n_arms, width):
    return pb.envs.Labelled(*plain_loop.wide_table(n_arms, width, 3000))


class Rare(pb.Environment):
    n_arms, n_features = 10, 1

    def step(self, state, t, key):
        means = jnp.array([0.1] + [0.01] * 9)
        return state, pb.Round(x=jnp.ones(1), rewards=jax.random.bernoulli(key, means), means=means)


def rare_counts(x, arm, reward=None):
    w = numpyro.sample("w", dist.Normal(0, 3).expand([10]))
    numpyro.sample("reward", dist.Poisson(jnp.exp(w[arm])), obs=reward)


DOSE, LOGISTIC = pb.envs.Dose(), pb.models.Logistic(3, 6)
CASES = {
    "dose": (DOSE, thompson(LOGISTIC)),
    "2 by 120": (table(2, 120), thompson(pb.models.Logistic(2, 120))),
    "20 by 10": (table(20, 10), thompson(pb.models.Logistic(20, 10))),
    "shared weights": (table(10, 6), thompson(pb.models.Hierarchical(10, 6))),
    "discount": (DOSE, replace(thompson(LOGISTIC), discount=0.99)),
    "slow discount": (table(20, 10), replace(thompson(pb.models.Logistic(20, 10)), discount=0.999)),
    "rare rewards": (Rare(), thompson(pb.models.Logistic(10, 1, prior_scale=5))),
    "rare rewards, EP": (Rare(), thompson(pb.models.Logistic(10, 1, prior_scale=5), pb.EP())),
    "rare counts": (Rare(), thompson(rare_counts)),
    "ordinal": (DOSE, thompson(pb.models.Ordinal(3, 6))),
}


@pytest.mark.parametrize("form", ["cpu", "gpu"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=pytest.mark.slow if n == "20 by 10" else pytest.mark.long)
        for n in CASES
    ],
)
def test_a_loop_tracks_the_full_fit(name, form, request):
    env, policy = CASES[name]
    logs = pb.simulate(env, {"p": policy}, steps=3000, seeds=2).sel(policy="p")
    if form == "gpu":
        request.getfixturevalue("as_on_a_gpu")

    def along(method):
        def read(state):
            return state.posterior.gaussian.centre, state.posterior.gaussian.sd

        own, key = replace(policy, inference=method), jax.random.key(0)
        found = [states_along(own, logs.sel(seed=seed), read, key) for seed in range(2)]
        return np.concatenate(found, 1)

    (mean, sd), (true_mean, true_sd) = map(
        along, (policy.inference, replace(policy.inference, exact=True))
    )
    errors = np.array([abs(mean - true_mean) / true_sd, abs(sd / true_sd - 1)]).max(-1)
    print(name, form, np.quantile(errors, 0.99, axis=1).round(3))
    assert (errors < 0.1).all(0).mean() >= 0.99
