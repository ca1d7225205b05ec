import json
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import (
    assert_mean,
    assert_posterior,
    data_file,
    gaussian_of,
    one_arm_log,
    quadrature,
    scalar_model,
    states_along,
    thompson,
)
from scipy import stats

import pp_bandits as pb


def reference(name):
    return json.loads(data_file(name).read_text())


def test_nuts_matches_the_exact_beta_posterior():
    log = pb.as_log(arm=[0] * 10 + [1] * 3, reward=[1] * 9 + [0] * 4, n_arms=3)
    draws = pb.fit(pb.models.BetaBernoulli(3, alpha=2), pb.NUTS(), log)["posterior"]["p"]
    for arm, exact in enumerate([stats.beta(11, 2), stats.beta(2, 4), stats.beta(2, 1)]):
        assert_posterior(draws.isel(arm=arm, checkpoint=0), exact.mean(), exact.std())


def test_nuts_matches_quadrature_where_laplace_does_not():
    model = scalar_model(dist.Normal(0, 5), lambda t: dist.Bernoulli(logits=t))
    mean, sd = quadrature(lambda t: -(t**2) / 50 - 20 * np.logaddexp(0, t), -40, 10)
    assert (mean, sd) == pytest.approx((-6.218, 2.632), abs=1e-3)
    draws = pb.fit(model, pb.NUTS(), one_arm_log([0] * 20))["posterior"]["theta"]
    assert_posterior(draws.squeeze(), mean, sd)


def test_german_credit():
    case = reference("german_credit.json")
    raw, mean, sd = (
        np.array(part)
        for part in (case["data"]["X_raw"], case["reference"]["mean"], case["reference"]["sd"])
    )
    log = one_arm_log(case["data"]["y"], np.column_stack([stats.zscore(raw), np.ones(len(raw))]))
    model = pb.models.Logistic(1, 25)
    draws = pb.fit(model, pb.NUTS(), log)["posterior"]["w"].squeeze().values
    for weight in range(25):
        assert_posterior(draws[..., weight], mean[weight], sd[weight])
    mode, covariance, _ = gaussian_of(model, log)
    assert np.abs((mode - mean) / sd).max() == pytest.approx(0.42, abs=0.01)
    ratio = np.sqrt(np.diag(covariance)) / sd
    assert (ratio.min(), ratio.max()) == pytest.approx((0.95, 0.99), abs=0.01)


def eight_schools(x, arm, reward=None):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    z = numpyro.sample("z", dist.Normal().expand([8]))
    numpyro.sample("reward", dist.Normal(mu + tau * z[arm], x[:, 0]), obs=reward)


@pytest.mark.long
def test_eight_schools_matches_posteriordb_and_laplace_is_not_trusted():
    case = reference("eight_schools.json")
    log = pb.as_log(
        x=np.c_[case["data"]["sigma"]], arm=range(8), reward=case["data"]["y"], n_arms=8
    )
    fit = pb.fit(eight_schools, pb.NUTS(), log)
    draws = fit["posterior"].to_dataset().squeeze()
    theta = (draws["mu"] + draws["tau"] * draws["z"]).values
    found = {"mu": draws["mu"], "tau": draws["tau"]} | {
        f"theta[{j + 1}]": theta[..., j] for j in range(8)
    }
    for name, truth in case["reference"].items():
        assert_posterior(found[name], truth["mean"], truth["sd"], case["n_draws"])
    with pytest.warns(pb.HealthWarning, match="use NUTS"):
        report = pb.compare(pb.fit(eight_schools, pb.Laplace(), log), reference=fit)
    assert report["verdict"].item() == "not trusted"
    assert abs(report["mean_shift"].sel(parameter="tau")) > 1


@pytest.mark.long
def test_sblrc():
    def model(x, arm, reward=None):
        beta = numpyro.sample("beta", dist.Normal(0, 10).expand([5]))
        numpyro.sample(
            "reward",
            dist.Normal(x @ beta, numpyro.sample("sigma", dist.HalfNormal(10))),
            obs=reward,
        )

    case = reference("sblrc.json")
    draws = pb.fit(model, pb.NUTS(), one_arm_log(case["data"]["y"], case["data"]["X"]))["posterior"]
    found = {f"beta[{j + 1}]": draws["beta"][:, :, 0, j] for j in range(5)} | {
        "sigma": draws["sigma"].squeeze()
    }
    for name, truth in case["reference"].items():
        assert_posterior(found[name], truth["mean"], truth["sd"], case["n_draws"])


@pytest.mark.long
def test_draws_inside_the_loop_agree_with_a_long_offline_run():
    model, at = pb.models.Logistic(3, 6), [20, 200, 3000]
    policy = thompson(model, pb.NUTS())
    log = pb.simulate(pb.envs.Dose(), {"ts": policy}, steps=3000, seeds=1).squeeze(
        ["policy", "seed"]
    )
    assert (log["arm"] == 2).mean() < 0.1
    follow = jax.jit(lambda key: states_along(policy, log, lambda state: state.posterior.pool, key))
    pools = np.array([follow(jax.random.key(chain))[np.array(at) // 10 - 1] for chain in range(96)])
    offline = pb.fit(model, pb.NUTS(), log, at=at, draws=5000)["posterior"]["w"].values.reshape(
        -1, 3, 18
    )
    mean, sd = offline.mean(0), offline.std(0)
    standardised = (pools - mean[:, None]) / sd[:, None]
    for checkpoint, weight in np.ndindex(3, 18):
        each_chain = standardised[:, checkpoint, :, weight]
        assert_mean(each_chain.mean(1), 0, 0.008)
        assert_mean((each_chain**2).mean(1), 1, 0.016)


@dataclass(frozen=True, kw_only=True)
class Narrowed(pb.NUTS):
    def refit(self, target, state, rows, key):
        state = super().refit(target, state, rows, key)
        return state._replace(pool=0.6 * state.pool + 0.4 * state.pool.mean(0))


@pytest.mark.long
@pytest.mark.parametrize(("method", "calibrated"), [(pb.NUTS, True), (Narrowed, False)])
def test_simulation_based_calibration_in_the_loop(method, calibrated):
    """If the draws are the posterior's, the truth's rank among them is uniform."""
    model = pb.models.Logistic(2, 2, prior_scale=2)
    env, policy = (
        pb.envs.FromPrior(model, n_arms=2, n_features=2),
        thompson(model, method(draws_per_refit=28)),
    )

    def ranks(key):
        truth = env.init(jax.random.fold_in(key, 99))

        def step(state, t):
            keys = jax.random.split(jax.random.fold_in(key, t), 3)
            state = jax.lax.cond(t % 10 == 0, lambda: policy.refit(state, keys[0]), lambda: state)
            now = env.step(truth, t, keys[1])[1]
            arm = policy.choose(state, now.x, keys[2]).arm
            return policy.update(
                state, pb.Observation(x=now.x, arm=arm, reward=now.rewards[arm], prob=jnp.nan)
            ), None

        start = policy.init(pb.Problem(n_arms=2, n_features=2, capacity=31), key)
        return (jax.lax.scan(step, start, jnp.arange(31))[0].posterior.pool[::4] < truth).sum(0)

    found = np.asarray(
        jax.jit(lambda keys: jax.lax.map(ranks, keys))(jax.random.split(jax.random.key(0), 600))
    )
    p_values = [stats.chisquare(np.bincount(weight, minlength=8)).pvalue for weight in found.T]
    assert (min(p_values) > 1e-4) == calibrated


@pytest.mark.long
def test_thompson_with_nuts_has_the_reference_regret():
    policy = thompson(pb.models.Logistic(3, 6), pb.NUTS())
    runs = pb.simulate(pb.envs.Dose(), {"ts": policy}, steps=5000, seeds=16, record_every=5000)
    assert_mean(runs["regret"], 254, 7)
    assert runs["divergences"].sum() == runs["stuck_refits"].sum() == 0


@pytest.mark.long
def test_divergences_and_stuck_chains_are_counted():
    @dataclass(frozen=True, kw_only=True)
    class Reckless(pb.NUTS):
        def init(self, target, key):
            return super().init(target, key)._replace(step_size=jnp.full((), 300.0, float))

    with pytest.warns(pb.HealthWarning, match="divergences.*stuck refits"):
        runs = pb.simulate(
            pb.envs.Dose(),
            {"ts": thompson(pb.models.Logistic(3, 6), Reckless())},
            steps=30,
            seeds=1,
        )
    assert runs["stuck_refits"].item() == 4  # At 0, 10, 20 and 30 rows.
