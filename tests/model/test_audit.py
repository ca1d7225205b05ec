"""Models and methods that could go wrong in silence: each is right, refused or warned of."""

from contextlib import nullcontext
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import assert_posterior, one_arm_log, scalar_model, states_along, thompson
from numpyro import handlers
from numpyro.infer.reparam import LocScaleReparam
from zoo import ZOO

import pp_bandits as pb
from pp_bandits.model.reading import target_for
from tests.inference.test_laplace import dose_log, float64_fit

pytestmark = pytest.mark.filterwarnings("error::pp_bandits.HealthWarning")
NOISE = np.random.default_rng(0).normal(size=3000)


def with_mean(mean):
    def model(x, arm, reward=None):
        b = numpyro.sample("b", dist.Normal().expand([2]))
        numpyro.sample("reward", dist.Normal(b[0] + b[1] * mean(x, reward), 0.5), obs=reward)

    return model


def prior_from_data(x, arm, reward=None):
    numpyro.sample(
        "reward", dist.Normal(numpyro.sample("b", dist.Normal(reward.mean()))), obs=reward
    )


@pytest.mark.parametrize(
    "model",
    [
        with_mean(lambda x, y: jnp.arange(len(y)) / 1000),
        with_mean(lambda x, y: jnp.append(0, y[:-1])),
        with_mean(lambda x, y: jnp.arange(len(y)) > 2500),
        with_mean(lambda x, y: jnp.minimum(x[:, 0], 0).mean() + 0 * y),
        prior_from_data,
    ],
    ids=["trend", "autoregression", "late change", "mean of negative x", "empirical prior"],
)
def test_a_model_that_reads_other_rows_is_refused(model):
    with pytest.raises(ValueError, match="depends on other rows.*put it in x"):
        pb.fit(model, pb.Laplace(), one_arm_log(NOISE, NOISE[::-1, None]))


@pytest.mark.slow
def test_every_runner_audits_on_the_rows_that_it_meets():
    policy = thompson(with_mean(lambda x, y: jnp.minimum(x[:, 1], 0).mean() + 0 * y))
    x = np.c_[np.ones(50), NOISE[:50]]
    log = pb.as_log(x=x, arm=[0] * 50, reward=NOISE[:50], prob=1, n_arms=1)
    agent = pb.Agent(policy, n_arms=1, n_features=2)
    for runner in (
        lambda: pb.simulate(pb.envs.Gaussian([[0, 1]]), {"p": policy}, steps=50, seeds=1),
        lambda: pb.replay(log, {"p": policy}, seeds=1),
        lambda: agent.update(x, log["arm"], log["reward"]),
    ):
        with pytest.raises(ValueError, match="depends on other rows"):
            runner()
    assert agent.log.sizes["step"] == 0


@pytest.mark.slow
def test_a_learned_bound_is_refused_and_the_way_round_works():
    def bounded(least):
        def model(x, arm, reward=None):
            top = least + numpyro.sample("top", dist.LogNormal(1, 1))
            numpyro.sample("reward", dist.Uniform(0, top).expand([len(arm)]), obs=reward)

        return model

    log = one_arm_log(np.linspace(0.1, 4.99, 30))
    with pytest.raises(ValueError, match="learned bound.*give the bound a prior"):
        pb.fit(bounded(0), pb.NUTS(), log)
    assert 0 < pb.fit(bounded(4.99), pb.Laplace(), log)["posterior"]["top"].median() < 1


@pytest.mark.slow
def test_rows_weighted_by_their_context_count_by_their_weight():
    def model(x, arm, reward=None):
        mean = numpyro.sample("mean", dist.Normal(0, 100))
        with handlers.scale(scale=jnp.where(x[:, 0] < 0, 0.01, 1)):
            numpyro.sample("reward", dist.Normal(mean), obs=reward)

    log = one_arm_log([0] * 100 + [10] * 100, np.repeat([[1], [-1]], 100, 0))
    assert_posterior(
        pb.fit(model, pb.Laplace(), log)["posterior"]["mean"].squeeze(), 10 / 101, 101**-0.5
    )


@pytest.mark.slow
def test_a_model_need_be_finite_only_on_the_real_rows():
    def model(x, arm, n_arms=1, reward=None):
        w = numpyro.sample("w", dist.Normal().expand([n_arms]))
        numpyro.sample("reward", dist.Normal(w[arm] * jnp.sqrt(x[:, 0] - 1)), obs=reward)

    fit = pb.fit(model, pb.Laplace(), one_arm_log([2] * 3, [[2]] * 3))
    assert_posterior(fit["posterior"]["w"].squeeze(), 1.5, 0.5)
    with pytest.raises(ValueError, match="likelihood is nan at row 1"):
        pb.fit(model, pb.Laplace(), one_arm_log([2] * 3, [[2], [0], [2]]))


@pytest.mark.parametrize("name", ["flat_priors", "soft_constraint"])
@pytest.mark.slow
def test_a_prior_that_cannot_be_drawn_from_is_refused_only_where_a_draw_is_needed(name):
    model, log = ZOO[name]
    level = pb.fit(model, pb.Laplace(), log)["posterior"]["level"].values
    if name == "flat_priors":
        own = log["reward"].values.reshape(30, 3)
        assert_posterior(level[..., 0, 0], own[:, 0].mean(), np.sqrt(own.var(0).sum() / 89))
    else:
        assert_posterior(
            level.sum(-1)[..., 0], log["reward"].sum().item() / 330.25, (3 / 330.25) ** 0.5
        )
    with pytest.raises(ValueError, match="a draw from the model's prior is needed"):
        pb.envs.FromPrior(model, n_arms=3, n_features=2)


@pytest.mark.slow
def test_a_learned_centring_is_told_to_be_fixed():
    model = handlers.reparam(
        scalar_model(dist.Normal(1, 2), dist.Normal), {"theta": LocScaleReparam()}
    )
    with pytest.raises(ValueError, match="centered=0"):
        pb.fit(model, pb.Laplace(), one_arm_log([1]))


@pytest.mark.slow
def test_a_model_past_the_limit_is_refused_before_any_large_matrix_is_built():
    log = pb.as_log(x=np.ones((1, 500)), arm=[0], reward=[1], n_arms=200)
    with pytest.raises(ValueError, match="100,000 parameters; the limit is 4,000"):
        # So few draws fit in any machine's memory, which is checked first.
        pb.fit(pb.models.Linear(200, 500), pb.Conjugate(), log, draws=25)


@pytest.mark.parametrize(("level", "scale"), [(1e6, 1), (1e6, 1e6), (1e4, 1e6)])
@pytest.mark.slow
def test_conjugate_is_exact_on_large_rewards(level, scale):
    x, reward = np.c_[np.ones(200), NOISE[200:400]], level + NOISE[:200]
    covariance = np.linalg.inv(x.T @ x + np.eye(2) / scale**2)
    mean, sd = covariance @ x.T @ reward, np.sqrt(np.diag(covariance))
    model, log = pb.models.Linear(1, 2, prior_scale=scale, noise=1), one_arm_log(reward, x)
    with pytest.warns(pb.HealthWarning, match="far outside") if scale == 1 else nullcontext():
        draws = pb.fit(model, pb.Conjugate(), log)["posterior"]["w"].values
    for at in range(2):
        assert_posterior(draws[:, :, 0, 0, at], mean[at], sd[at])
    policy = thompson(model, pb.Conjugate())
    last = states_along(policy, log, lambda state: state.posterior, jax.random.key(0))
    assert last.failed_fits[-1] == 0
    assert np.allclose(last.gaussian.mean[-1, 0], mean, rtol=0, atol=1e-6 * level + 0.01)


@pytest.mark.slow
def test_rewards_far_outside_the_prior_are_warned_of():
    policy = thompson(pb.models.Linear(2, 1, prior_scale=1, noise=None))

    def run(size):
        env = pb.envs.Gaussian([[0], [size]], noise=size)
        return pb.simulate(env, {"p": policy}, steps=200, seeds=16)

    with pytest.warns(pb.HealthWarning, match="16 of 16 runs.*far outside the prior"):
        log = run(1000).sel(seed=0)
    with pytest.warns(pb.HealthWarning, match="far outside the prior"):
        pb.fit(policy.model, pb.Laplace(), log)
    assert not run(1)["prior_conflicts"].any()


def method_drawing(theta):
    methods = {"init": lambda *_: (), "refit": lambda *_: (), "draw": lambda *_: jnp.array(theta)}
    return type("Mine", (pb.Inference,), methods)()


def value_is_nan(x, arm, reward=None):
    p = numpyro.sample("p", dist.Beta(1, 1).expand([2]))
    numpyro.deterministic("value", jnp.where(arm == 1, jnp.nan, p[arm]))
    numpyro.sample("reward", dist.Bernoulli(p[arm]), obs=reward)


@pytest.mark.parametrize(
    ("model", "theta"),
    [
        (pb.models.BetaBernoulli(2), [0, np.nan]),
        (pb.models.BetaBernoulli(2), [np.nan, np.nan]),
        (value_is_nan, [0.0, 0.0]),
    ],
)
@pytest.mark.slow
def test_nan_values_are_counted_and_warned_of(model, theta):
    policy = thompson(model, method_drawing(theta))
    with pytest.warns(pb.HealthWarning, match="nan values"):
        runs = pb.simulate(pb.envs.Bernoulli([0.1, 0.9]), {"p": policy}, steps=7, seeds=1)
    assert runs["nan_values"] == 7
    with pytest.warns(pb.HealthWarning, match="nan values"):
        pb.fit(model, policy.inference, runs)


def test_a_draw_of_another_size_is_refused():
    with pytest.raises(ValueError, match="Mine.draw must return a flat array"):
        pb.fit(pb.models.Logistic(3, 6), method_drawing(np.zeros(36)), dose_log(10))


@pytest.mark.slow
def test_no_site_leaks_into_a_handler():
    def outer():
        target = target_for(scalar_model(dist.Normal(), dist.Normal), 1, 0)
        rows = pb.Rows(x=np.zeros((1, 0)), arm=np.zeros(1, int), reward=np.ones(1), count=1)
        theta = numpyro.sample("mine", dist.Normal(jnp.zeros(1)))
        return target.log_density(theta, rows), target.draw_prior(jax.random.key(0))

    assert list(handlers.trace(handlers.seed(outer, 0)).get_trace()) == ["mine"]


class Editing(pb.Inference):
    """Laplace, on rows that a wrapper has changed."""

    def __init__(self, edit):
        self.edit, self.inner = edit, pb.Laplace()

    def init(self, target, key):
        return self.inner.init(target, key)

    def refit(self, target, state, rows, key):
        return self.inner.refit(target, state, self.edit(rows), key)

    def draw(self, target, state, key):
        return self.inner.draw(target, state, key)


def last_rows(rows):
    start = jnp.maximum(rows.count - 50, 0)
    x, arm, reward = (
        jax.lax.dynamic_slice_in_dim(c, start, 50) for c in (rows.x, rows.arm, rows.reward)
    )
    return pb.Rows(x=x, arm=arm, reward=reward, count=jnp.minimum(rows.count, 50))


@pytest.mark.parametrize(
    ("edit", "same"),
    [
        (last_rows, lambda log: log.isel(step=slice(-50, None))),
        (lambda rows: replace(rows, x=2 * rows.x), lambda log: log.assign(x=2 * log["x"])),
        (
            lambda rows: replace(rows, weight=jnp.full(len(rows.arm), 2)),
            lambda log: log.isel(step=np.tile(np.arange(300), 2)),
        ),
    ],
    ids=["a window", "edited in place", "weighted"],
)
@pytest.mark.slow
def test_laplace_fits_the_rows_that_a_wrapper_gives_it(edit, same):
    policy, log = thompson(pb.models.Logistic(3, 6), Editing(edit)), dose_log(300)
    fits = states_along(policy, log, lambda state: state.posterior.gaussian, jax.random.key(0))
    mode, covariance = float64_fit(same(log))
    assert np.allclose(fits.mean[-1], mode, atol=2e-3)
    assert np.allclose(fits.root[-1] @ fits.root[-1].mT, covariance, atol=5e-3)


@pytest.mark.slow
def test_a_failed_fold_loses_no_row():
    log = dose_log(1000)
    # A surprising block, which two Newton steps cannot digest, between two exact refits.
    log["x"][960:970] *= 6
    log["reward"][960:970] = 1 - log["reward"][960:970]
    policy = thompson(pb.models.Logistic(3, 6), pb.Laplace(max_steps=2))
    states = states_along(policy, log, lambda state: state.posterior, jax.random.key(0))
    failed = np.diff(states.failed_fits, prepend=0) > 0
    assert failed[96] and not failed[97:].all()
    for block in np.flatnonzero(~failed)[-10:]:
        mode, covariance = float64_fit(log, 10 * block + 10)
        sd = np.sqrt(np.einsum("kii->ki", covariance))
        assert np.abs((states.gaussian.mean[block] - mode) / sd).max() < 0.2


@pytest.mark.parametrize("name", ["x", "best_arm", "step", "seed", "regret", "a/b"])
@pytest.mark.slow
def test_info_that_would_overwrite_a_result_is_refused(name):
    class Telling(pb.Environment):
        n_arms = 2

        def step(self, state, t, key):
            means = jnp.zeros(2)
            return state, pb.Round(x=jnp.zeros(0), rewards=means, means=means, info={name: t})

    with pytest.raises(ValueError, match=f"record '{name}'"):
        pb.simulate(
            Telling(), {"p": pb.policies.Uniform()}, steps=10**9, seeds=1, record_every=10**9
        )


@pytest.mark.filterwarnings("ignore::pp_bandits.HealthWarning")
@pytest.mark.slow
def test_a_replay_does_not_repeat_the_luck_of_the_logger():
    class Coin(pb.policies.Uniform):
        def choose(self, state, x, key):
            return pb.Choice(arm=super().choose(state, x, key).arm)

    env, uniform = pb.envs.Bernoulli([0.1, 0.9]), {"p": pb.policies.Uniform()}
    log = pb.simulate(env, uniform, steps=4000, seeds=1)
    found = pb.replay(log, uniform | {"coin": Coin()}, seeds=1, shuffle=False)
    assert (abs(found["accepted"] - 2000) < 4 * 1000**0.5).all()
    ips = found.sel(policy="coin", estimator="ips")
    assert abs(ips["value"] - log["reward"].mean()) < 4 * (0.5 / 64 / 4000) ** 0.5
