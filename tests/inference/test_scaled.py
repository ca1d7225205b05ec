"""A posterior stretched about its mean, against closed forms and Phan and others' finding."""

import jax
import numpy as np
import pytest
from helpers import assert_mean, assert_posterior, slow, thompson
from scipy import special

import pp_bandits as pb

NORMAL = pb.models.Linear(2, 0, prior_scale=1, noise=0.2)
LOG = pb.as_log(arm=[0] * 8 + [1] * 4, reward=[1, 1, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0], n_arms=2)


def test_regret_under_each_width():
    def study(sd):
        policy = thompson(NORMAL, pb.Scaled(pb.Conjugate(), sd=sd), refit_every=1)
        return pb.envs.Gaussian([0.6, 0.5], noise=0.2), {"p": policy}

    known = {0.1: (49.7, 0.4), 0.5: (5.12, 0.12), 1: (3.10, 0.03), 3: (11.58, 0.02)}
    runs = pb.sweep(study, {"sd": list(known)}, steps=1000, seeds=1024, record_every=1000)
    print(pb.metrics.table(runs, wide=True))
    for sd, (mean, se) in known.items():
        assert_mean(runs["regret"].sel(sd=sd), mean, se)


def test_a_gaussian_keeps_its_formulas():
    plain, wider = (pb.fit(NORMAL, m, LOG) for m in (pb.Conjugate(), pb.Scaled(pb.Conjugate(), 3)))
    precision = 1 + 8 / 0.04
    assert_posterior(wider["posterior"]["w"][..., 0, 0], 2 / 0.04 / precision, 3 / precision**0.5)
    assert set(wider["density"].data_vars) == set(plain["density"].data_vars)

    policy = thompson(NORMAL, pb.Scaled(pb.Conjugate(), 3))
    state = policy.init(pb.Problem(n_arms=2, n_features=0, capacity=1), jax.random.key(0))
    assert np.allclose(policy.posterior(state).covariance.ravel(), 9)


@pytest.mark.parametrize("method", [pb.Conjugate(), *slow(pb.SMC(n_particles=8192))])
def test_any_other_posterior_is_stretched_on_the_unconstrained_scale(method):
    model, scaled = pb.models.BetaBernoulli(2), pb.Scaled(method, sd=0.5)
    alpha, beta = np.array([3, 4]), np.array([7, 2])
    mean = special.digamma(alpha) - special.digamma(beta)
    sd = np.sqrt(special.polygamma(1, alpha) + special.polygamma(1, beta))
    logits = special.logit(pb.fit(model, scaled, LOG)["posterior"]["p"].values[:, :, 0, 0])
    # The centre is that of the draws before they were stretched, which is twice as noisy.
    assert_posterior(logits, mean[0], sd[0] / 2, reference_ess=1000)

    rng = np.random.default_rng(0)
    stretched = mean + (special.logit(rng.beta(alpha, beta, (10**6, 2))) - mean) / 2
    chance = (stretched[:, 0] > stretched[:, 1]).mean()
    agent = pb.Agent(
        thompson(model, scaled, 1), n_arms=2, history=LOG, propensity_draws=20_000, seed=0
    )
    assert agent.choose().probs[0] == pytest.approx(chance, abs=4 * np.sqrt(chance / 2000))


def test_a_factor_of_one_changes_no_choice_and_health_is_kept():
    model = pb.models.Logistic(3, 6)
    methods = {"plain": pb.Laplace(max_steps=1), "scaled": pb.Scaled(pb.Laplace(max_steps=1), 1)}
    policies = {name: thompson(model, method) for name, method in methods.items()}
    with pytest.warns(pb.HealthWarning):
        runs = pb.simulate(pb.envs.Dose(), policies, steps=50, seeds=2)
    for name in ("arm", "failed_fits"):
        assert (runs[name][0] == runs[name][1]).all() and runs[name].any()


@pytest.mark.parametrize("sd", [0, -1, float("nan"), "2"])
def test_a_factor_must_be_positive(sd):
    with pytest.raises(ValueError, match="sd must be"):
        pb.Scaled(pb.Laplace(), sd=sd)
