"""EP and Variational, against importance sampling, quadrature and published values."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import data_file, one_arm_log, quadrature, scalar_model, slow, states_along, thompson
from scipy import special, stats
from truth import assert_within, by_importance, gaussian, logistic_density, thompson_log
from zoo import ZOO

import pp_bandits as pb
from pp_bandits.model.reading import target_for

pytestmark = pytest.mark.filterwarnings("error::pp_bandits.HealthWarning")
DOSE, LOGISTIC, ORDINAL = pb.envs.Dose(), pb.models.Logistic(3, 6), pb.models.Ordinal(3, 6)
EP, VARIATIONAL = pb.EP(exact=True), pb.Variational(exact=True)


def assert_each_arm_is_right(model, log, count, draws=40_000):
    mean, covariance = gaussian(model, EP, log, count)
    x, arm, reward = (log[name].values[:count] for name in ("x", "arm", "reward"))
    for k, own in enumerate(np.arange(len(mean)).reshape(3, -1)):
        block = covariance[np.ix_(own, own)]
        density = logistic_density(x[arm == k], reward[arm == k])
        truth = by_importance(density, mean[own], block, draws)
        assert_within(mean[own], np.sqrt(np.diag(block)), truth, 0.05, 0.05)


@pytest.mark.parametrize(
    "count", [*slow(50, 200, 1000), pytest.param(5000, marks=pytest.mark.long)]
)
def test_ep_on_thompsons_dose_log(count):
    assert_each_arm_is_right(LOGISTIC, thompson_log(DOSE, LOGISTIC, 5000), count)


@pytest.mark.long
def test_ep_on_real_patients():
    model = pb.models.Logistic(3, 18)
    log = thompson_log(pb.envs.IWPC(data_file("warfarin.csv")), model, 5528)
    for count in (50, 200, 1000, 5528):
        assert_each_arm_is_right(model, log, count, 80_000)


@pytest.mark.slow
def test_ep_on_german_credit():
    case = json.loads(data_file("german_credit.json").read_text())
    x = np.column_stack([stats.zscore(np.array(case["data"]["X_raw"])), np.ones(1000)])
    mean, covariance = gaussian(pb.models.Logistic(1, 25), EP, one_arm_log(case["data"]["y"], x))
    truth = *(np.array(case["reference"][each]) for each in ("mean", "sd")), np.inf
    assert_within(mean, np.sqrt(np.diag(covariance)), truth, 0.05, 0.05)


def test_ep_is_textbook_ep_where_no_gaussian_is_right():
    """For 0 successes in 20 under prior sd 5, with stored sites and dense quadrature."""
    precision = shift = 0.0
    for _ in range(200):
        cavity = 1 / 25 + 19 * precision, 19 * shift
        grid = np.linspace(-40, 20, 2001)
        tilted = special.softmax(cavity[1] * grid - cavity[0] * grid**2 / 2 - np.logaddexp(0, grid))
        mean, variance = tilted @ grid, tilted @ grid**2 - (tilted @ grid) ** 2
        precision += 0.2 * (1 / variance - cavity[0] - precision)
        shift += 0.2 * (mean / variance - cavity[1] - shift)
    log = one_arm_log([0] * 20, np.ones((20, 1)))
    found = gaussian(pb.models.Logistic(1, 1, prior_scale=5), EP, log)
    assert [each.item() for each in found] == pytest.approx([mean, variance], rel=0.01)


ONE_PREDICTOR = {
    *("masked_prior", "soft_constraint", "factor_for_each_row", "earlier_study", "weighted_rows"),
    *("masked_rows", "scoped_parts", "options_before_the_reward", "censored", "probit"),
    *("random_walk_over_arms", "correlated_slopes", "transformed_prior", "binomial"),
    "gamma_regression",
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("censored", "survival") else pytest.mark.long)
        for name in ZOO
    ],
)
def test_one_predictor_is_proved_exactly_where_it_holds(name):
    target = target_for(ZOO[name][0], 3, 2)
    assert target.structure.has_one_predictor == (name in ONE_PREDICTOR)
    if name not in ONE_PREDICTOR:
        with pytest.raises(ValueError, match=r"one linear predictor.*use (Variational|Nested)"):
            pb.EP().init(target, jax.random.key(0))


FAMILIES = {
    "Poisson": (
        lambda t: dist.Poisson(jnp.exp(t)),
        lambda y, t: stats.poisson.logpmf(y, np.exp(t)),
        [0, 0, 1, 0],
    ),
    "probit": (
        lambda t: dist.Bernoulli(jax.scipy.special.ndtr(t)),
        lambda y, t: stats.norm.logcdf((2 * y - 1) * t),
        [1, 1, 1, 1, 0, 1],
    ),
    "Student": (
        lambda t: dist.StudentT(3, t),
        lambda y, t: stats.t.logpdf(y, 3, t),
        [0.3, -0.4, 1.1, 0.6, 0.1, 7],
    ),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name == "Poisson" else pytest.mark.long)
        for name in FAMILIES
    ],
)
def test_ep_in_other_families(name):
    family, log_likelihood, rewards = FAMILIES[name]
    model, method = scalar_model(dist.Normal(0, 1), family), replace(EP, restarts=0)
    truth = quadrature(lambda t: sum(log_likelihood(y, t) for y in rewards) - t**2 / 2, -9, 9)
    mean, variance = gaussian(model, method, one_arm_log(rewards))
    assert_within(mean, np.sqrt(variance[0]), (*truth, np.inf), 0.02, 0.04)


@pytest.mark.long
def test_a_loop_survives_a_count_far_outside_its_prior():
    model = scalar_model(dist.Normal(0, 1), lambda t: dist.Poisson(jnp.exp(t)))
    mean, variance = gaussian(model, pb.EP(restarts=0), one_arm_log([1000]))
    assert_within(mean, np.sqrt(variance[0]), (6.9003, 0.0317, np.inf), 0.05, 0.05)


def test_a_weight_of_two_counts_a_row_twice_and_edited_rows_are_not_folded():
    target, key = target_for(pb.models.Logistic(1, 1), 1, 1), jax.random.key(0)
    reward, weight = np.array([1.0, 0, 0, 1]), np.array([2.0, 1, 0, 3])

    method = pb.EP()

    @jax.jit
    def twice(rows):
        state = jax.lax.fori_loop(
            0, 2, lambda _, now: method.refit(target, now, rows, key), method.init(target, key)
        )
        return state.gaussian.centre, state.gaussian.sd

    rows = pb.Rows(x=np.ones((4, 1)), arm=np.zeros(4, int), reward=reward, count=4, weight=weight)
    truth = quadrature(lambda t: 5 * t - 6 * np.logaddexp(0, t) - t**2 / 2, -9, 9)
    assert_within(*twice(rows), (*truth, np.inf), 0.01, 0.01)


@pytest.mark.long
def test_ep_in_the_loop_stays_near_the_full_fit():
    """The full fit is within 0.02 sd and 3% of the truth, which the limits here leave room for."""
    errors, policy = [], thompson(LOGISTIC, pb.EP())
    logs = pb.simulate(DOSE, {"t": policy}, steps=5000, seeds=4).sel(policy="t")
    for seed in range(4):
        log = logs.sel(seed=seed)
        means, sds = states_along(
            policy,
            log,
            lambda state: (state.posterior.gaussian.centre, state.posterior.gaussian.sd),
            jax.random.key(0),
        )
        for refit, (mean, sd) in enumerate(zip(np.array(means), np.array(sds), strict=True)):
            full, covariance = gaussian(LOGISTIC, EP, log, 10 * refit + 10)
            full_sd = np.sqrt(np.diag(covariance))
            errors.append([np.abs((mean - full) / full_sd).max(), np.abs(sd / full_sd - 1).max()])
    print(worst := np.quantile(errors, 0.99, axis=0))
    assert (worst < [0.08, 0.07]).all()


def ordinal_density(x, arm, reward):
    def log_density(thetas):
        score, h = thetas[:, :-1] @ x.T, np.exp(thetas[:, -1:])
        low, high = special.expit(-h - score), special.expit(score - h)
        chance = np.choose(arm, [low, 1 - low - high, high]).clip(1e-300, 1 - 1e-16)
        prior = (thetas[:, :-1] ** 2).sum(1) / 8 + (thetas[:, -1] - 0.7) ** 2 / 0.5
        return np.log(np.where(reward == 1, chance, 1 - chance)).sum(1) - prior

    return log_density


@pytest.mark.long
@pytest.mark.parametrize("count", [50, 200, 1000, 2000])
def test_variational_on_the_ordinal_dose(count):
    log = thompson_log(DOSE, ORDINAL, 2000)
    mean, covariance = gaussian(ORDINAL, VARIATIONAL, log, count)
    density = ordinal_density(*(log[name].values[:count] for name in ("x", "arm", "reward")))
    truth = by_importance(density, mean, covariance)
    assert_within(mean, np.sqrt(np.diag(covariance)), truth, 0.1, 0.12)


@pytest.mark.slow
def test_variational_minimises_the_divergence():
    """With a Gamma(a, b) posterior of exp(theta), the best variance is 1/a, in closed form."""
    model = scalar_model(dist.Gamma(2, 1), dist.Poisson)
    mean, variance = gaussian(model, replace(VARIATIONAL, restarts=0), one_arm_log([0, 2, 1]))
    assert (mean.item(), variance.item()) == pytest.approx((np.log(5 / 4) - 0.1, 1 / 5), abs=0.002)
