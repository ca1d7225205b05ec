import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import plain_loop
import pytest
from helpers import assert_posterior, gaussian_of, one_arm_log, scalar_model, states_along, thompson
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import pp_bandits as pb
from pp_bandits.model.reading import target_for

pytestmark = pytest.mark.filterwarnings("error::pp_bandits.HealthWarning")


def logit(prior_scale):
    return scalar_model(dist.Normal(0, prior_scale), lambda t: dist.Bernoulli(logits=t))


def hidden_logistic(scale):
    """The logistic model, written so that it cannot be proved linear."""

    def model(x, arm, reward=None):
        w = numpyro.sample("w", dist.Normal(0, scale).expand([3, x.shape[1]]).to_event())
        numpyro.sample(
            "reward", dist.Bernoulli(logits=jnp.minimum((w[arm] * x).sum(-1), 1e30)), obs=reward
        )

    return model


def dose_log(n, seed=0):
    rng = np.random.default_rng(seed)
    x, level, _ = plain_loop.patients(rng, n)
    arm = rng.choice(3, n, p=[0.2, 0.75, 0.05])
    return pb.as_log(x=x, arm=arm, reward=arm == level, n_arms=3)


def float64_fit(log, n=None, prior_scale=1.0):
    x, arm, reward = (log[name].values[:n].astype(float) for name in ("x", "arm", "reward"))
    fits = [
        plain_loop.newton(x[arm == a], reward[arm == a], np.zeros(x.shape[1]), prior_scale)
        for a in range(3)
    ]
    return np.array([mode for mode, _ in fits]), np.array([np.linalg.inv(h) for _, h in fits])


@pytest.mark.parametrize(
    ("model", "rewards", "mode", "sd"),
    [
        (logit(1), [0] * 20, -2.1280, 0.5871),
        (logit(5), [0] * 20, -4.665, 2.109),
        (
            scalar_model(dist.Normal(0, 1), lambda t: dist.Poisson(jnp.exp(t))),
            [1000],
            6.9008,
            0.0317,
        ),
        (scalar_model(dist.Normal(0, 10), lambda t: dist.StudentT(3, t)), [-5, 5], 4.650, 0.932),
    ],
    ids=["0 of 20", "0 of 20, wide prior", "Poisson 1000", "two modes"],
)
def test_small_cases_with_known_answers(model, rewards, mode, sd):
    found, covariance, state = gaussian_of(model, one_arm_log(rewards))
    assert (abs(found[0]) if rewards == [-5, 5] else found[0]) == pytest.approx(mode, abs=6e-4)
    assert covariance[0, 0] ** 0.5 == pytest.approx(sd, abs=5e-5, rel=2e-3)
    assert state.failed_fits == 0


@pytest.mark.parametrize("scale", [1.0, 0.2])
@pytest.mark.parametrize("path", ["laplace-glm", "laplace-generic"])
def test_both_paths_match_float64_newton_and_follow_the_prior(path, scale):
    model = pb.models.Logistic(3, 6, prior_scale=scale) if "glm" in path else hidden_logistic(scale)
    assert pb.Laplace().path(target_for(model, 3, 6)) == path
    log = dose_log(1500)
    mode, covariance, _ = gaussian_of(model, log)
    true_mode, blocks = float64_fit(log, prior_scale=scale)
    truth = jax.scipy.linalg.block_diag(*blocks)
    sd = np.sqrt(np.diag(truth))
    assert np.abs((mode - true_mode.ravel()) / sd).max() < 2e-3
    assert np.abs((covariance - truth) / np.outer(sd, sd)).max() < 5e-3


@pytest.mark.parametrize("inference", [pb.Laplace(), pb.Conjugate()])
def test_draws_have_the_priors_width_and_then_the_posteriors(inference):
    fit = pb.fit(pb.models.Linear(1, 1, prior_scale=2), inference, one_arm_log([], np.ones((0, 1))))
    assert_posterior(fit["posterior"]["w"].squeeze(), 0, 2)
    fit = pb.fit(
        pb.models.Linear(1, 1, prior_scale=1, noise=1),
        inference,
        one_arm_log([1.0] * 99, np.ones((99, 1))),
        at=[0, 99],
    )
    assert_posterior(fit["posterior"]["w"].sel(checkpoint=0).squeeze(), 0, 1)
    assert_posterior(fit["posterior"]["w"].sel(checkpoint=99).squeeze(), 0.99, 0.1)


@settings(max_examples=4)
@given(st.integers(0, 1000), st.sampled_from([1.0, 1e3, 7e4]))
def test_unscaled_and_collinear_features_survive_float32(seed, unit):
    rng = np.random.default_rng(seed)
    group, size = rng.integers(2, size=900), rng.normal(5, 1, 900)
    x = np.column_stack([np.ones(900), group, 1 - group, size * unit])
    reward = rng.random(900) < special.expit(size - 5 + group)
    log = pb.as_log(x=x, arm=np.arange(900) % 3, reward=reward, n_arms=3)
    mode, covariance, state = gaussian_of(pb.models.Logistic(3, 4, prior_scale=10), log)
    true_mode, blocks = float64_fit(log, prior_scale=10)
    sd = np.sqrt(np.einsum("kii->ki", blocks)).ravel()
    assert state.failed_fits == 0
    assert np.abs((mode - true_mode.ravel()) / sd).max() < 0.02
    assert np.abs(np.sqrt(np.diag(covariance)) / sd - 1).max() < 0.02


@pytest.mark.parametrize(
    ("exact", "shift", "width", "share"), [(False, 0.1, 0.1, 0.99), (True, 0.005, 0.005, 1)]
)
def test_in_loop_fits_track_the_full_data_fit(exact, shift, width, share):
    policy = thompson(pb.models.Logistic(3, 6), pb.Laplace(exact=exact))
    steps, seeds = (1000, 1) if exact else (5000, 3)
    runs, close = pb.simulate(pb.envs.Dose(), {"ts": policy}, steps=steps, seeds=seeds), []
    for seed in range(seeds):
        log = runs.sel(policy="ts", seed=seed)
        fits = states_along(policy, log, lambda state: state.posterior.gaussian, jax.random.key(0))
        for block, (mean, root) in enumerate(
            zip(np.asarray(fits.mean), np.asarray(fits.root), strict=True), 1
        ):
            mode, covariance = float64_fit(log, 10 * block)
            sd = np.sqrt(np.einsum("kii->ki", covariance))
            ratio = np.linalg.norm(root, axis=-1) / sd
            close.append(
                np.abs((mean - mode) / sd).max() < shift and np.abs(ratio - 1).max() < width
            )
    assert np.mean(close) >= share


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_arms", "width", "unit"), [(3, 30, 1), (3, 30, 30), (10, 30, 1), (20, 10, 1)]
)
def test_folding_tracks_the_full_data_fit_on_wide_tables(n_arms, width, unit):
    x, labels = plain_loop.wide_table(n_arms, width, 3000)
    x[:, 1] *= unit
    policy = thompson(pb.models.Logistic(n_arms, width))
    log = pb.simulate(pb.envs.Labelled(x, labels), {"ts": policy}, steps=3000, seeds=1)
    log = log.squeeze(["policy", "seed"])
    fits = states_along(policy, log, lambda state: state.posterior.gaussian, jax.random.key(0))
    means, roots = np.asarray(fits.mean), np.asarray(fits.root)
    x, arm, reward = (log[name].values.astype(float) for name in ("x", "arm", "reward"))
    errors, modes = np.zeros((300, n_arms, 2)), np.zeros((n_arms, width))
    for block, own in np.ndindex(300, n_arms):
        rows = np.flatnonzero(arm[: 10 * block + 10] == own)
        modes[own], precision = plain_loop.newton(x[rows], reward[rows], 0 * modes[own])
        sd = np.sqrt(np.diag(np.linalg.inv(precision)))
        shift, ratio = means[block, own] - modes[own], np.linalg.norm(roots[block, own], axis=-1)
        errors[block, own] = np.abs(shift / sd).max(), np.abs(ratio / sd - 1).max()
    print(np.quantile(errors.max(1), 0.99, axis=0))
    assert (errors.max((1, 2)) < 0.1).mean() >= 0.99
    assert not np.tril(roots, -1).any()


def test_separate_regressions_are_proved_and_their_values_have_the_posteriors_law():
    def proved(value):
        def model(x, arm, reward=None):
            w = numpyro.sample("w", dist.Normal().expand([3, 6]).to_event())
            numpyro.deterministic("value", value(w, x, arm))
            numpyro.sample("reward", dist.Normal((w[arm] * x).sum(-1), 1.0 + arm), obs=reward)

        return target_for(model, 3, 6).structure.is_separate_regressions

    assert proved(lambda w, x, arm: (w[arm] * x).sum(-1))
    assert not proved(lambda w, x, arm: (w[arm] * x).sum(-1) - 0.1 * arm)
    assert not proved(lambda w, x, arm: ((w[arm] - w[0]) * x).sum(-1))
    assert not proved(lambda w, x, arm: (w[arm] * x[:, ::-1]).sum(-1))

    model, log, x = pb.models.Logistic(3, 6), dose_log(1500), np.linspace(-1, 1, 6)
    target, state = target_for(model, 3, 6), gaussian_of(model, log)[2]
    keys = jax.random.split(jax.random.key(0), 4000)
    values = jax.jit(
        jax.vmap(lambda key: pb.Laplace().posterior(target, state).draw_values(target, x, key))
    )(keys)
    for draws, mode, covariance in zip(values.T, *float64_fit(log), strict=True):
        assert_posterior(draws.reshape(4, -1), mode @ x, np.sqrt(x @ covariance @ x))


def ordinal_log_density(theta, x, arm, reward):
    eta, h = x @ theta[:-1], np.exp(theta[-1])
    low, high = special.expit(-h - eta), special.expit(eta - h)
    p = np.choose(arm, [low, 1 - low - high, high])
    prior = stats.norm(0, 2).logpdf(theta[:-1]).sum() + stats.norm(0.7, 0.5).logpdf(theta[-1])
    return prior + np.log(np.where(reward, p, 1 - p)).sum()


@pytest.mark.long
def test_ordinal_mode_matches_an_independent_optimiser():
    log = dose_log(1500)
    data = [log[name].values for name in ("x", "arm", "reward")]
    mode, covariance, _ = gaussian_of(pb.models.Ordinal(3, 6), log)
    start = np.array([-1, -1, 1, -2, -2, -2, 1.0])
    best = optimize.minimize(lambda theta: -ordinal_log_density(theta, *data), start, method="BFGS")
    assert np.abs((mode - best.x) / np.sqrt(np.diag(covariance))).max() < 0.01


@pytest.mark.long
def test_in_loop_ordinal_fits_track_exact_ones():
    model = pb.models.Ordinal(3, 6)
    log = pb.simulate(pb.envs.Dose(), {"ts": thompson(model)}, steps=5000, seeds=1).squeeze(
        ["policy", "seed"]
    )
    quick, exact = (
        states_along(
            thompson(model, method), log, lambda state: state.posterior.gaussian, jax.random.key(0)
        )
        for method in (pb.Laplace(), pb.Laplace(exact=True))
    )
    sd = np.linalg.norm(exact.root, axis=-1)
    errors = np.maximum(
        abs(quick.mean - exact.mean) / sd, abs(np.linalg.norm(quick.root, axis=-1) / sd - 1)
    )
    assert (errors.max((1, 2)) < 0.1).mean() >= 0.99


def test_restarts_escape_a_wrong_mode():
    model = scalar_model(dist.Normal(0, 10), lambda t: dist.StudentT(2, t, 0.3))
    log = one_arm_log([-1.0] * 8 + [9.0] * 12)
    assert gaussian_of(model, log, pb.Laplace(exact=True, restarts=0))[0][0] < 0
    assert gaussian_of(model, log, pb.Laplace(exact=True, restarts=32))[0][0] > 8


def test_a_failed_fit_keeps_the_last_posterior_and_is_told():
    model = pb.models.Logistic(3, 6)
    hurried = pb.Laplace(exact=True, max_steps=1)
    mode, covariance, state = gaussian_of(model, dose_log(500), hurried)
    assert state.failed_fits == 1
    assert np.allclose(mode, 0) and np.allclose(covariance, np.eye(18))
    with pytest.warns(pb.HealthWarning, match="failed fits in 2 of 2 runs"):
        runs = pb.simulate(pb.envs.Dose(), {"ts": thompson(model, hurried)}, steps=50, seeds=2)
    assert (runs["failed_fits"] == 5).all()


def test_no_curvature_gives_a_usable_width_and_is_told():
    model = scalar_model(dist.Laplace(0, 1), lambda t: dist.Normal(t, 1))
    with pytest.warns(pb.HealthWarning):
        fit = pb.fit(model, pb.Laplace(), one_arm_log([]))
    assert 0.5 < fit["posterior"]["theta"].std() < 3


def test_padding_does_not_poison_a_model_that_takes_logs():
    def model(x, arm, reward=None):
        slope = numpyro.sample("slope", dist.StudentT(5))
        numpyro.sample("reward", dist.Normal(slope * jnp.log(x[:, 0]), 1), obs=reward)

    mode, _, state = gaussian_of(model, one_arm_log([2.0] * 100, np.full((100, 1), np.e)))
    assert state.failed_fits == 0
    assert mode[0] == pytest.approx(2 - 0.0133, abs=1e-3)
