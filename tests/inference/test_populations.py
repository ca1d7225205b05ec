"""SMC and MCMC against quadrature and importance sampling, in fits and in loops."""

import functools
import warnings

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import (
    assert_mean,
    assert_posterior,
    long,
    one_arm_log,
    quadrature,
    scalar_model,
    states_along,
    thompson,
)
from numpyro import infer
from truth import EIGHT_ARMS, EIGHT_ARMS_LOG, by_importance, eight_arms, gaussian, logistic_density
from zoo import ZOO

import pp_bandits as pb

DOSE, LOGISTIC = pb.envs.Dose(), pb.models.Logistic(3, 6)
RARE = pb.envs.Bernoulli([0.1] + [0.01] * 9)
EXACT_REGRET = {1: (75.05, 0.22), 5: (33.29, 0.21), 10: (29.00, 0.31)}
LAPLACE_REGRET = {1: (82.68, 0.22), 5: (70.83, 0.14), 10: (85.65, 0.19)}
TWO_MODES = scalar_model(dist.Normal(0, 10), lambda t: dist.StudentT(3, t)), one_arm_log([-5, 5])
SAMPLERS = {
    "SMC": pb.SMC(),
    "mala": pb.MCMC(lambda log_density: blackjax.mala(log_density, 0.3)),
    "Barker": pb.MCMC(infer.BarkerMH),
    "hmc": pb.MCMC(lambda log_density: blackjax.hmc(log_density, 0.3, jnp.ones(1), 5), thin=1),
    "NumPyro's NUTS": pb.MCMC(functools.partial(infer.NUTS, target_accept_prob=0.95), thin=1),
}


@pytest.mark.parametrize("name", ["SMC", "mala", *long("Barker", "hmc", "NumPyro's NUTS")])
def test_no_success_in_twenty(name):
    fit = pb.fit(pb.models.Logistic(1, 0, prior_scale=5), SAMPLERS[name], one_arm_log([0] * 20))
    draws = fit["posterior"]["w"].squeeze()
    assert_posterior(draws, -6.218, 2.632)
    assert_mean(draws[:, ::5] > np.log(0.1 / 0.9), 0.0136)
    assert fit["diagnostics"]["r_hat"] < 1.05


@pytest.mark.slow
def test_chains_that_do_not_mix_are_seen_to():
    crawling = pb.MCMC(lambda log_density: blackjax.mala(log_density, 1e-5), thin=1)
    with pytest.warns(pb.HealthWarning, match="R-hat"):
        pb.fit(pb.models.Logistic(1, 0), crawling, one_arm_log([0, 1]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pb.SMC(n_particles=101), "even"),
        (lambda: pb.SMC(n_particles=32), "n_particles=48"),
        (lambda: pb.MCMC("mala"), "kernel must be"),
        (lambda: pb.MCMC(lambda log_density: log_density), "init and step"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        pb.simulate(DOSE, {"p": thompson(LOGISTIC, make())}, steps=10, seeds=1)


def moments_along(model, log, seeds, at=(-1,), every=10, **options):
    """The mean and the sd of a loop's posterior, `[seed, checkpoint, parameter]`; its health."""
    policy = pb.Bayes(model, pb.SMC(), pb.rules.Thompson(), refit_every=every, **options)

    @jax.jit
    def one(key):
        states = states_along(policy, log, lambda state: state, key)

        def read(state):
            thetas = pb.SMC().posterior(state.target, state.posterior).draws(key, 20_000)
            sites = jax.vmap(state.target.constrain)(thetas)
            values = jnp.hstack([sites[s.name].reshape(20_000, -1) for s in state.target.sites])
            return values.mean(0), values.std(0), sum(policy.health(state).values())

        return jax.lax.map(read, jax.tree.map(lambda each: each[np.array(at)], states))

    found = [one(jax.random.key(seed)) for seed in range(seeds)]
    return jax.tree.map(lambda *each: np.stack(each), *found)


def assert_near_or_flagged(found, mean, sd):
    means, sds, troubles = found
    errors = np.maximum(abs(means - mean) / sd, abs(sds / sd - 1)).max(-1)
    print(
        f"worst error {errors.max():.3f}; {np.count_nonzero(troubles)} of {troubles.size} flagged"
    )
    assert (errors[troubles == 0] < 0.2).all() and (troubles == 0).mean() > 0.5


@pytest.mark.slow
def test_a_loop_keeps_both_modes():
    assert_near_or_flagged(moments_along(*TWO_MODES, seeds=20, every=1), 0, 4.338)


@pytest.mark.long
def test_a_loop_follows_a_hierarchy():
    assert_near_or_flagged(moments_along(eight_arms, EIGHT_ARMS_LOG, 10, every=11), *EIGHT_ARMS)


@pytest.mark.long
def test_a_loop_follows_the_ordinal_dose():
    model = pb.models.Ordinal(3, 6)
    log = pb.simulate(DOSE, {"t": thompson(model)}, steps=2000, seeds=1).squeeze(["policy", "seed"])
    sites = pb.fit(model, pb.NUTS(), log, at=[50, 200, 2000], draws=4000)["posterior"]
    draws = np.concatenate([sites["w"], sites["h"]], -1)
    found = moments_along(model, log, 5, at=(4, 19, 199))
    assert_near_or_flagged(found, draws.mean((0, 1)), draws.std((0, 1)))


@pytest.mark.slow
@pytest.mark.parametrize("memory", [{"discount": 0.9}, *long({"window": 15})])
def test_a_loop_forgets(memory):
    rewards = np.arange(60) < 45
    ages = np.arange(60)[::-1]
    weights = 0.9**ages if "discount" in memory else ages < 15
    wins, total = weights @ rewards, weights.sum()
    truth = quadrature(lambda t: wins * t - total * np.logaddexp(0, t) - t**2 / 8, -15, 15)
    model = pb.models.Logistic(1, 0, prior_scale=2)
    assert_near_or_flagged(moments_along(model, one_arm_log(rewards), 5, **memory), *truth)


@pytest.mark.long
def test_on_dose_logs_it_is_within_its_limits_in_95_percent_of_runs():
    at, errors = [50, 200, 1000, 5000], []
    logs = pb.simulate(DOSE, {"t": thompson(LOGISTIC)}, steps=5000, seeds=4).squeeze("policy")
    for seed in range(4):
        log, truth = logs.sel(seed=seed), np.zeros((2, 4, 18))
        for place, count in enumerate(at):
            mean, covariance = gaussian(LOGISTIC, pb.Laplace(), log, count)
            for arm in range(3):
                own, rows = slice(6 * arm, 6 * arm + 6), np.flatnonzero(log["arm"][:count] == arm)
                density = logistic_density(log["x"].values[rows], log["reward"].values[rows])
                truth[:, place, own] = by_importance(density, mean[own], covariance[own, own])[:2]
        means, sds, troubles = moments_along(LOGISTIC, log, 25, [n // 10 - 1 for n in at])
        assert not troubles.any()
        errors += [[abs((means - truth[0]) / truth[1]).max(-1), abs(sds / truth[1] - 1).max(-1)]]
    shift, width = np.quantile(np.concatenate(errors, 1), 0.95, axis=1)
    print(f"in 95% of runs, means within {shift.round(3)} sd and sds within {width.round(3)}")
    assert (shift < 0.15).all() and (width < 0.12).all()


def rare_regrets(method, scale, seeds):
    policy = thompson(pb.models.Logistic(10, 0, prior_scale=scale), method)
    return pb.simulate(RARE, {"p": policy}, steps=2000, seeds=seeds, record_every=500)


@pytest.mark.long
@pytest.mark.parametrize("scale", [1, 5, 10])
@pytest.mark.parametrize("method", [pb.SMC(), pb.Auto()], ids=["SMC", "Auto"])
def test_on_rare_rewards_regret_is_within_a_tenth_of_the_exact_posteriors(method, scale):
    found = pb.metrics.regret(rare_regrets(method, scale, 640))
    mean, se = found["mean"].item(), np.hypot(found["se"].item(), EXACT_REGRET[scale][1])
    print(f"{type(method).__name__} at prior sd {scale}: {mean:.2f} ± {found['se'].item():.2f}")
    assert abs(mean - EXACT_REGRET[scale][0]) + 2 * se < 0.1 * EXACT_REGRET[scale][0]


@pytest.mark.slow
def test_on_rare_rewards_laplace_has_its_known_regrets():
    for scale, known in LAPLACE_REGRET.items():
        assert_mean(rare_regrets(pb.Laplace(), scale, 256)["regret"][..., -1], *known)


@pytest.mark.slow
def test_auto_takes_particles_only_where_a_gaussian_is_wrong():
    mild, skewed = (rare_regrets(pb.Auto(), scale, 32) for scale in (0.5, 10))
    assert not mild["particles"].any() and skewed["particles"].all()
    assert_mean(skewed["regret"][..., -1], *EXACT_REGRET[10])
    assert skewed["path"].item() == "ep-glm or smc-glm"


@pytest.mark.long
@pytest.mark.parametrize("name", ZOO)
def test_smc_serves_the_zoo(name):
    model, log = ZOO[name]
    with warnings.catch_warnings(action="ignore", category=pb.HealthWarning):
        reference = pb.fit(model, pb.NUTS(), log)
    report = pb.compare(pb.fit(model, pb.SMC(), log), reference=reference).fillna(0)
    assert not report["failed_fits"].any()
    assert (abs(report["mean_shift"]) <= 5 * report["mean_shift_se"]).all()
    widths = abs(report["sd_ratio"] - 1).where(report["sd_ratio"] > 0, 0)
    assert (widths <= 5 * report["sd_ratio_se"]).all()


@pytest.mark.long
@pytest.mark.parametrize("name", ["SMC", "mala"])
def test_a_sampler_runs_a_trial_in_an_agent(name):
    trial = pb.Trial(thompson(pb.models.Logistic(2, 0), SAMPLERS[name]), looks=[40, 80], control=0)
    agent = pb.Agent(trial, n_arms=2, seed=0)
    agent.update(None, [0, 1] * 20, [0, 0, 1, 1] * 10)
    assert agent.ending is None
    agent.update(None, [0, 1] * 20, [0, 1] * 20)
    assert (agent.winner, agent.ending) == (1, "superiority") and not any(agent.health.values())
