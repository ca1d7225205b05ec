"""Any unit and any origin of the rewards, and numbers that float32 cannot hold."""

import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import (
    assert_mean,
    assert_posterior,
    one_arm_log,
    quadrature,
    residuals_in_turn,
    slow,
    thompson,
)
from scipy import optimize, special, stats

import pp_bandits as pb
from pp_bandits.analyse.pareto import estimated_shift, pareto_k
from pp_bandits.cli import main
from pp_bandits.model.logits import ordered_log_chances

pytestmark = pytest.mark.filterwarnings("error::pp_bandits.HealthWarning")
FRAMES = [(0, 1), (5, 1), (140, 15), (-3000, 1000), (0, 0.001), (1e7, 1)]


def regret(model, origin, unit):
    env = pb.envs.Gaussian([[origin], [origin + unit]], noise=unit)
    runs = pb.simulate(env, {"p": thompson(model, refit_every=1)}, steps=2000, seeds=64)
    return runs["regret"].values[0, :, -1] / unit


@pytest.mark.parametrize("noise", ["estimated", *slow("given", "learned")])
def test_a_linear_model_without_a_prior_learns_alike_in_any_unit(noise):
    def model(unit):
        return pb.models.Linear(
            2, 1, **{"given": {"noise": unit}, "learned": {"noise": None}}.get(noise, {})
        )

    found = [regret(model(unit), origin, unit) for origin, unit in FRAMES]
    assert max(each.mean() for each in found) < 20
    for each in found[1:]:
        assert_mean(each, found[0].mean(), found[0].std() / 8)


def test_a_prior_that_was_given_is_kept_and_its_conflict_counted():
    with pytest.warns(pb.HealthWarning, match="prior conflicts in 64 of 64 runs"):
        assert regret(pb.models.Linear(2, 1, prior_scale=1), 5, 1).mean() > 500


@pytest.mark.parametrize("options", [{"noise": 15}, *slow({}, {"prior_scale": 1000})])
def test_equal_arms_far_from_zero_seldom_give_a_winner(options):
    rule = pb.rules.Floored(pb.rules.Thompson(), floor=0.2)
    policy = pb.Bayes(pb.models.Linear(2, 1, **options), pb.Laplace(), rule)
    env, trial = (
        pb.envs.Gaussian([[140], [140]], noise=15),
        pb.Trial(policy, looks=range(100, 501, 100)),
    )
    runs = pb.simulate(env, {"t": trial}, steps=500, seeds=1000, record_every=500)
    # Five even looks at two-sided 2% each.
    paths = np.random.default_rng(0).normal(size=(200_000, 5)).cumsum(1) / np.arange(1, 6) ** 0.5
    assert_mean(runs["winner"] >= 0, (abs(paths).max(1) > stats.norm.ppf(0.99)).mean())


@pytest.mark.parametrize(("origin", "unit"), FRAMES[2:])
@pytest.mark.parametrize("noise", [{}, *slow({"noise": None})])
def test_a_fit_without_a_prior_is_least_squares_in_the_rewards_own_units(origin, unit, noise):
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(2000), rng.normal(size=2000)])
    reward = origin + unit * (3 * x[:, 1] + rng.normal(size=2000))
    mean, (squares,), *_ = np.linalg.lstsq(x, reward - origin)
    sd = np.sqrt(squares / 1998)
    extras = {"log_likelihood": True, "predictive": True, "draws": 250}
    fit = pb.fit(pb.models.Linear(1, 2, **noise), pb.Laplace(), one_arm_log(reward, x), **extras)
    w = fit["posterior"]["w"].values[:, :, 0, 0]
    for at, error in enumerate(sd * np.sqrt(np.diag(np.linalg.inv(x.T @ x)))):
        assert_posterior(w[..., at], mean[at] + origin * (at == 0), error)
        assert fit["density"]["sd"][0, at] == pytest.approx(error, rel=0.01)
    expected = stats.norm.logpdf(reward - origin, x @ mean, sd).mean()
    assert fit["log_likelihood"]["reward"].mean() == pytest.approx(expected, abs=0.01)
    new = fit["posterior_predictive"]["reward"].values - origin - x @ mean
    assert new.std() == pytest.approx(sd, rel=0.02) and abs(new.mean()) < 0.01 * sd


def own_linear(x, arm, reward=None):
    w = numpyro.sample("w", dist.Normal(0, 15).expand([2]))
    noise = numpyro.sample("noise", dist.LogNormal(0, 1))
    numpyro.sample("reward", dist.Normal(w[arm], noise), obs=reward)


# Five purchases of 40 in 550 rows. The built-in adds a residual of 30 to each arm's own.
@pytest.mark.parametrize(
    ("model", "chance"),
    [
        (pb.models.Linear(2, 1, prior_scale=15.0, noise=None), stats.norm.cdf(200 / 9730**0.5)),
        pytest.param(own_linear, 0.988, marks=pytest.mark.slow),
    ],
)
def test_a_noise_that_had_collapsed_recovers(model, chance):
    arm, reward = np.arange(1100) % 2, np.zeros(1100)
    reward[1001::20] = 40
    agent = pb.Agent(thompson(model), n_arms=2, n_features=1, seed=0, propensity_draws=20_000)
    with warnings.catch_warnings(action="ignore", category=pb.HealthWarning):  # While all are 0.
        agent.update(np.ones((1100, 1)), arm, reward)
        assert agent.choose([1]).probs[1] == pytest.approx(chance, abs=0.004)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["compare", "replay", "table"])
def test_the_commands_give_one_result_in_any_unit(command, tmp_path, capsys):
    rng = np.random.default_rng(0)
    arm, each = (
        rng.integers(2, size=600),
        5 + [0, 0.3] * np.ones((600, 2)) + rng.normal(size=(600, 2)),
    )

    def result(origin, unit):
        file, own = tmp_path / "data.csv", origin + unit * each
        table = {"arm": arm, "r": own[np.arange(600), arm]}
        pd.DataFrame(dict(zip("ab", own.T, strict=True)) if command == "table" else table).to_csv(
            file, index=False
        )
        words = {
            "compare": f"--log {file} --arm arm --reward r --at 200,600",
            "replay": f"{file} --arm arm --reward r --uniform --policies thompson,uniform",
            "table": f"{file} --rewards all --policies thompson",
        }[command]
        assert main([command, *words.split(), "--json", "--quiet", "--out", str(tmp_path)]) == 0
        printed = capsys.readouterr()
        found = json.loads(printed.out)
        assert "warning" not in printed.err
        if command == "compare":
            assert found["comparison"]["verdict"] == ["trusted"] * 2
            return found["comparison"]["worst_mean_shift"]
        return [(each["reward"]["mean"] - origin) / unit for each in found["policies"].values()]

    plain = result(0, 1)
    for frame in ((0, 0.001), (0, 1000), (1e7, 1)):
        assert result(*frame) == pytest.approx(plain, abs=0.1 if command == "compare" else 0.01)


@pytest.mark.parametrize("noise", [1, 1e6])
def test_regret_keeps_its_digits_far_from_zero(noise):
    env = pb.envs.Gaussian([[1e7], [1e7 + 0.4]], noise=noise)
    runs = pb.simulate(env, {"p": pb.policies.Uniform()}, steps=5000, seeds=16)
    assert_mean(runs["regret"][..., -1], 1000)


def newton(x, reward, prior_sd=1.0):
    root = np.linalg.inv(np.linalg.qr(np.vstack([x, np.eye(x.shape[1]) / prior_sd]))[1])

    def energy(z):
        logit = x @ root @ z
        return -special.log_expit((2 * reward - 1) * logit).sum() + ((root @ z) ** 2).sum() / 2

    return root @ optimize.minimize(energy, np.zeros(len(root))).x


class Telling(pb.Rule):
    def choose(self, belief, key):
        return pb.Choice(arm=0, probs=belief.mean)


def test_an_agent_fits_raw_timestamps():
    rng = np.random.default_rng(0)
    start, length = 1.7e9 + rng.uniform(0, 3e7, 1000), rng.uniform(0, 60, 1000)
    x = np.column_stack([np.ones(1000), start, start + length])
    reward = rng.logistic(size=1000) < (length - 30) / 10
    policy = pb.Bayes(pb.models.Logistic(1, 3), pb.Laplace(), Telling())
    agent = pb.Agent(policy, n_arms=1, n_features=3)
    for row, won in zip(x, reward, strict=True):
        agent.update(row, 0, won)
    assert agent.choose(x[:20]).probs[:, 0] == pytest.approx(x[:20] @ newton(x, reward), abs=0.05)


@pytest.mark.parametrize("size", [1e5, 1e9, 1e12, 1e20])
@pytest.mark.parametrize("won", [0, 1])
def test_one_huge_row_is_fitted(size, won):
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(400), rng.normal(size=400)])
    reward = rng.logistic(size=400) < 1 + x[:, 1]
    agent = pb.Agent(
        pb.Bayes(pb.models.Logistic(1, 2), pb.Laplace(), Telling()), n_arms=1, n_features=2
    )
    agent.update(x[:50], [0] * 50, reward[:50])
    agent.update([1, size], 0, won)
    agent.update(x[50:], [0] * 350, reward[50:])
    # A success far out forbids a slope below 0, which changes nothing. A failure pins it to 0.
    used = x if won else x[:, :1]
    assert agent.choose([1, 0]).probs[0] == pytest.approx(newton(used, reward)[0], abs=0.02)


def with_an_outlier():
    rng = np.random.default_rng(0)
    x = np.append(rng.normal(size=999), 25)
    return x, np.append(rng.logistic(size=999) < 2 * x[:-1], False)


def slope_model(family):
    def model(x, arm, reward=None):
        slope = numpyro.sample("slope", dist.Normal(0, 5))
        numpyro.sample("reward", family(slope * x[:, 0]), obs=reward)

    return model


@pytest.mark.parametrize(
    "family",
    [
        lambda logit: dist.Bernoulli(probs=jax.nn.sigmoid(logit)),
        lambda logit: dist.Binomial(1, probs=jax.scipy.special.expit(logit)),
        lambda logit: dist.OrderedLogistic(logit, jnp.zeros(1)),
    ],
)
def test_chances_that_round_to_one_lose_no_row(family):
    x, reward = with_an_outlier()

    def log_density(slopes):
        return (
            sum(special.log_expit(slopes * each) for each in (2 * reward - 1) * x) - slopes**2 / 50
        )

    fit = pb.fit(slope_model(family), pb.EP(), one_arm_log(reward, x[:, None]))
    assert_posterior(fit["posterior"]["slope"][..., 0], *quadrature(log_density, 0.5, 3))


def test_an_ordered_logit_keeps_a_middle_category_far_out():
    found = ordered_log_chances(jnp.array([0.3, 40]), jnp.array([-1.0, 1.0]))
    near = np.diff([0, *special.expit([-1.3, 0.7]), 1])
    assert np.allclose(found, [np.log(near), [-41, -39 + np.log1p(-np.exp(-2)), 0]], atol=1e-5)


@pytest.mark.parametrize("link", [lambda z: 1 / (1 + jnp.exp(-z)), jax.scipy.special.ndtr])
def test_any_other_chance_that_rounds_to_one_is_refused_with_its_row(link):
    x, reward = with_an_outlier()
    model = slope_model(lambda logit: dist.Bernoulli(probs=link(logit)))
    with pytest.raises(ValueError, match="row 999 rounds to 0.*logits="):
        pb.fit(model, pb.Laplace(), one_arm_log(reward, x[:, None]))


def test_diagnostics_get_worse_as_the_weights_do():
    z = np.random.default_rng(0).normal(size=4000)
    k = [pareto_k(sd * z) for sd in (0.5, 3, 30, 300, 1000, 1e6)]
    assert k[0] < 0.5 and k[1] > 0.7 and (np.diff(k) > 0).all() and k[4] > 100
    assert pareto_k(np.where(z > 3, 0, -np.inf)) == np.inf
    assert estimated_shift(1000 * z, z[:, None]) > 3


def two_modes(x, arm, reward=None):
    centre = numpyro.sample("centre", dist.Normal(0, 10))
    numpyro.sample("reward", dist.Normal(jnp.abs(centre), 0.1).expand([len(arm)]), obs=reward)


def funnel(x, arm, reward=None):
    a, b = numpyro.sample("w", dist.Normal(0, 5).expand([2]))
    numpyro.sample("reward", dist.Normal(a * b, 0.01).expand([len(arm)]), obs=reward)


def test_a_gross_failure_of_a_fit_is_warned_of_and_recorded():
    log = one_arm_log([5.0] * 4)
    with pytest.warns(pb.HealthWarning, match="R-hat is"):
        assert pb.fit(two_modes, pb.NUTS(), log)["diagnostics"]["r_hat"] > 1.3
    with pytest.warns(pb.HealthWarning, match="poor fits"):
        assert pb.fit(funnel, pb.Laplace(), log)["diagnostics"]["poor_fits"]
    skewed, rows = pb.models.Logistic(1, 30, prior_scale=20), np.eye(30)
    with pytest.warns(pb.HealthWarning, match="Pareto k is"):
        assert (
            pb.fit(skewed, pb.Laplace(), one_arm_log([0] * 600, np.tile(rows, (20, 1))))[
                "diagnostics"
            ]["pareto_k"]
            > 2
        )


def test_an_agent_and_a_replay_check_their_posteriors():
    policy, log = thompson(funnel), one_arm_log([5.0] * 200)
    with pytest.warns(pb.HealthWarning, match="poor_fits"):
        assert pb.Agent(policy, n_arms=1, history=log).health["poor_fits"]
    with pytest.warns(pb.HealthWarning) as seen:
        pb.replay(log, {"p": policy}, uniform=True, seeds=2)
    assert any("poor fits" in str(each.message) for each in seen)


def test_an_agent_resolves_noise_that_is_tiny_beside_the_rewards():
    rng = np.random.default_rng(0)
    x, arm = np.column_stack([np.ones(2000), rng.normal(size=2000)]), rng.integers(2, size=2000)
    policy = pb.Bayes(pb.models.Linear(2, 2), pb.Conjugate(), pb.rules.Thompson())
    agent = pb.Agent(policy, n_arms=2, n_features=2)
    agent.update(x, arm, 1e5 * x[:, 1] + 0.3 * arm + rng.normal(size=2000))
    # The lead of 0.3 is nearly seven of its standard errors.
    assert agent.choose([1, 0]).probs[1] > 0.99


def few_rows():
    """Five rows of each of two arms; each one's noise; and its mean's Student's t."""
    reward = 140 + 15 * np.array([0.1, -1.2, 0.7, 0.3, -0.4, 1.9, 0.6, 2.4, 1.1, 1.3])
    log = pb.as_log(x=np.ones((10, 1)), arm=[0] * 5 + [1] * 5, reward=reward, n_arms=2)
    by_arm = reward.reshape(2, 5)
    squares = np.array([residuals_in_turn(own) ** 2 for own in by_arm])
    spread = np.sqrt(((by_arm - reward.mean()) ** 2).mean(1).max())
    largest = np.maximum(squares.max(1), (1 - (4 / 25) ** 2) ** 4 * max(spread**2, squares.max()))
    noise = np.sqrt((0.75**2 * largest + squares.sum(1)) / 5)
    # The prior of 2.5 spreads shrinks each mean a little, and its share is not in doubt.
    precision = 5 / noise**2 + 1 / (2.5 * spread) ** 2
    from_rows = 5 / noise**2 / precision
    centre = reward.mean() + from_rows * (by_arm.mean(1) - reward.mean())
    means = [stats.t(5 / from_rows[k] ** 2, centre[k], precision[k] ** -0.5) for k in (0, 1)]
    return log, noise, means


def chance_that_the_first_leads(means):
    return means[0].expect(means[1].cdf)


class Reading(pb.Rule):
    def __init__(self, read):
        self.read = read

    def choose(self, belief, key):
        return pb.Choice(arm=0, probs=self.read(belief, key))


def shares_of_draws(belief, key):
    arms = jax.vmap(belief.draw_best)(jax.random.split(key, 400_000))
    return jax.nn.one_hot(arms, 2).mean(0)


@pytest.mark.parametrize(
    "read", [lambda b, key: b.p_best, lambda b, key: jnp.exp(b.log_p_best), shares_of_draws]
)
def test_a_noise_from_few_rows_makes_a_rule_see_a_students_t(read):
    log, _, means = few_rows()
    policy = pb.Bayes(pb.models.Linear(2, 1), pb.Conjugate(), Reading(read))
    agent = pb.Agent(policy, n_arms=2, n_features=1, history=log, seed=0)
    behind = chance_that_the_first_leads(means)
    lead = means[1].mean() - means[0].mean()
    assert behind > 1.5 * stats.norm.cdf(0, lead, np.hypot(means[0].std(), means[1].std()))
    assert agent.choose([1]).probs[0] == pytest.approx(behind, abs=4 * np.sqrt(behind / 400_000))


def test_a_noise_from_few_rows_makes_a_fit_a_students_t():
    log, noises, means = few_rows()
    options = {"draws": 25_000, "log_likelihood": True, "predictive": True}
    fit = pb.fit(pb.models.Linear(2, 1), pb.Conjugate(), log, **options)
    w = fit["posterior"]["w"].values[:, :, 0, :, 0]
    for arm, mean in enumerate(means):
        assert_posterior(w[..., arm], mean.mean(), mean.std())
    assert_mean(w[..., 1] < w[..., 0], chance_that_the_first_leads(means))
    assert "density" not in fit.children
    # A new reward lies round its draw's mean by a noise whose square is inverse gamma.
    noise = stats.t(5, 0, noises[0])
    new = fit["posterior_predictive"]["reward"].values[:, :, 0, 0] - w[..., 0]
    assert_mean(abs(new) > noise.ppf(0.999), 0.002)
    predicted = stats.t(5, means[0].mean(), np.hypot(noises[0], means[0].args[2]))
    densities = np.exp(fit["log_likelihood"]["reward"].values[:, :, 0, 0])
    assert_mean(densities, predicted.pdf(log["reward"].values[0]))


class LateLevel(pb.Environment):
    """Two arms 0.4 apart, whose level leaps after 3,000 rounds."""

    n_arms, n_features = 2, 0

    def step(self, state, t, key):
        means = jnp.where(t < 3000, 0.0, 1e7) + jnp.array([0, 0.4])
        return state, pb.Round(x=jnp.zeros(0), rewards=means, means=means)


def test_digits_that_are_needed_late_are_kept_and_a_checkpoint_follows(tmp_path):
    def run(**options):
        policies = {"first": pb.policies.Fixed(0)}
        return pb.simulate(LateLevel(), policies, steps=5000, seeds=4, batch_size=2, **options)

    for runs in (run(), run(checkpoint=tmp_path), run(checkpoint=tmp_path), pb.load(tmp_path)):
        assert runs.attrs["dtype"] == "float64"
        assert np.allclose(runs["regret"][..., -1], 2000)


class SomeFarOut(LateLevel):
    def init(self, key):
        return jnp.where(jax.random.uniform(key) < 0.1, 1e7, 0.0)

    def step(self, level, t, key):
        means = level + jnp.array([0, 0.4])
        return level, pb.Round(x=jnp.zeros(0), rewards=means, means=means)


def test_batches_from_before_a_move_to_float64_are_run_again(tmp_path):
    options = {"steps": 50, "seeds": 100, "batch_size": 1, "checkpoint": tmp_path}
    runs = pb.simulate(SomeFarOut(), {"first": pb.policies.Fixed(0)}, **options)
    assert 0 < (runs["reward"][0, :, 0] > 0).sum() < 100
    for each in (runs, pb.load(tmp_path)):
        assert np.allclose(each["regret"][..., -1], 20, rtol=1e-8)


class Coarse(pb.Laplace):
    def health(self, state):
        return {"rounded_fits": jnp.int32(state.anchor.dtype == jnp.float32)}


def test_a_posterior_that_rounding_spoils_moves_a_loop_to_float64():
    policies = {"p": pb.Bayes(pb.models.Logistic(2, 1), Coarse(), pb.rules.Thompson())}
    runs = pb.simulate(pb.envs.Labelled(np.ones((20, 1)), [0, 1] * 10), policies, steps=20, seeds=2)
    log = pb.as_log(
        x=np.ones((2000, 1)), arm=[0, 1] * 1000, reward=[0, 1, 1, 0] * 500, prob=0.5, n_arms=2
    )
    assert runs.attrs["dtype"] == pb.replay(log, policies, seeds=2).attrs["dtype"] == "float64"


@pytest.mark.parametrize(
    ("prior", "won", "conflicts"), [((90, 10), 200, 1), ((90, 10), 850, 0), ((1, 1), 0, 0)]
)
def test_a_beta_prior_far_from_the_data_is_a_conflict(prior, won, conflicts):
    shapes = dict(zip(("alpha", "beta"), prior, strict=True))
    model, log = pb.models.BetaBernoulli(1, **shapes), one_arm_log(np.arange(1000) < won)
    with warnings.catch_warnings(action="ignore", category=pb.HealthWarning):
        assert pb.fit(model, pb.Conjugate(), log)["diagnostics"]["prior_conflicts"] == conflicts
        policy = pb.Bayes(model, pb.Conjugate(), pb.rules.Thompson())
        assert pb.Agent(policy, n_arms=1, history=log).health["prior_conflicts"] == conflicts
