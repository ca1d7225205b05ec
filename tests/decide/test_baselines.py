"""KL-UCB, against bisection in float64 and an independent loop's regret."""

import numpy as np
import plain_loop
import pytest
from helpers import assert_mean
from scipy import special

import pp_bandits as pb
from pp_bandits.decide.baselines import kl_upper_bound


def test_the_bound_is_where_the_divergence_meets_the_level():
    rng = np.random.default_rng(0)
    pulls = np.ceil(10 ** rng.uniform(0, 7, 20_000))
    mean = rng.binomial(pulls.astype(int), rng.beta(0.3, 0.3, len(pulls))) / pulls
    level = np.log(pulls * 10 ** rng.uniform(0, 4, len(pulls)) + 1) / pulls
    low, high = mean, np.ones_like(mean)
    for _ in range(60):
        middle = (low + high) / 2
        is_near = special.rel_entr(mean, middle) + special.rel_entr(1 - mean, 1 - middle) <= level
        low, high = np.where(is_near, middle, low), np.where(is_near, high, middle)
    found = kl_upper_bound(mean.astype(np.float32), level.astype(np.float32))
    assert (abs(found - low) <= 1e-4 * (low - mean) + 3e-7).all()


def test_its_regret_on_the_ten_arms():
    env = pb.envs.Bernoulli(plain_loop.MEANS)
    runs = pb.simulate(env, {"p": pb.policies.KLUCB()}, steps=2000, seeds=4096, record_every=2000)
    print(pb.metrics.table(runs, wide=True))
    assert_mean(runs["regret"], 38.04, 0.23)
    assert runs["lai_robbins"] == pytest.approx(5.877, abs=5e-4)


def test_it_refuses_rewards_outside_0_to_1():
    with pytest.raises(ValueError, match="outside the support"):
        pb.simulate(pb.envs.Gaussian([0, 1]), {"p": pb.policies.KLUCB()}, steps=20, seeds=2)
