"""Chances of being best, floors, adaptive trials, and estimates from their logs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from helpers import assert_mean, thompson
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import pp_bandits as pb
from pp_bandits.kernels import best

LOOKS = range(300, 2001, 100)
SHAPES = st.lists(st.floats(-0.7, 13), min_size=6, max_size=6).map(np.exp)


def floored(floor, n_arms=3, **options):
    rule = pb.rules.Floored(pb.rules.Thompson(), floor=floor)
    return pb.Bayes(pb.models.BetaBernoulli(n_arms), pb.Conjugate(), rule, **options)


def by_quadrature(arms):
    levels = special.ndtr(np.linspace(-6, 6, 4001))
    beaten = [np.prod([o.cdf(arm.ppf(levels)) for o in arms if o is not arm], 0) for arm in arms]
    return np.trapezoid(beaten, levels)


@jax.jit
def chances(alpha, beta, mean, sd):
    arms = best.beta_arms(alpha, beta), best.normal_arms(mean, sd)
    return [best.chances(best.curves_of(each), jnp.ones(3, bool)) for each in arms]


@pytest.mark.slow
@given(SHAPES, st.lists(st.floats(-3, 3), min_size=3, max_size=3), st.floats(0.001, 0.9))
def test_chances_of_being_best_match_quadrature(sizes, offsets, rate):
    # Arms within a few sds of each other, whose widths may differ a thousandfold.
    n = sizes[:3]
    p = special.expit(special.logit(rate) + np.array(offsets) / np.sqrt(1 + n * rate * (1 - rate)))
    alpha, beta, sd = 0.5 + n * p, 0.5 + n * (1 - p), sizes[3:] ** -0.5
    found = chances(alpha, beta, offsets * sd, sd)
    for ours, arms in zip(
        found, (map(stats.beta, alpha, beta), map(stats.norm, offsets * sd, sd)), strict=True
    ):
        truth = by_quadrature(list(arms))
        assert (np.abs(ours - truth) < 1e-4 + 0.004 * np.minimum(truth, 1 - truth)).all()


class Told(pb.Rule):
    def choose(self, belief, key):
        return pb.Choice(arm=belief.p_best.argmax(), probs=belief.p_best)


@pytest.mark.long
@pytest.mark.parametrize(("pooled", "error"), [(False, 1e-4), (True, 4 * 0.5 / 8192**0.5)])
def test_a_belief_knows_each_arms_chance_among_those_on_offer(pooled, error):
    model = pb.models.Linear(3, 1, prior_scale=1, noise=1, pooled=pooled)
    policy = pb.Bayes(model, pb.Conjugate(), Told())
    agent = pb.Agent(policy, n_arms=3, n_arm_features=1, seed=0)
    agent.update(None, [0] * 3, [1] * 3, arm_x=[1])
    probs = agent.choose(available=[True, True, False], arm_x=[[2], [1], [9]]).probs
    # The first weight is 0.75 ± 0.5.
    truth = special.ndtr(0.75 / 0.5 if pooled else 1.5 / 2**0.5)
    assert probs == pytest.approx([truth, 1 - truth, 0], abs=error)


def test_a_floor_raises_arms_until_none_is_under_it():
    class Stated(pb.Rule):
        def choose(self, belief, key):
            return pb.Choice(arm=0, probs=jnp.array([0.5, 0.29, 0.21, 0.0]))

    def agent(floor):
        rule = pb.rules.Floored(Stated(), floor=floor)
        return pb.Agent(pb.Bayes(pb.models.BetaBernoulli(4), pb.Conjugate(), rule), n_arms=4)

    assert agent(0.2).choose().probs == pytest.approx([0.6 * 50 / 79, 0.6 * 29 / 79, 0.2, 0.2])
    for refused in (lambda: agent(0.3), lambda: pb.Agent(floored(0.4), n_arms=3)):
        with pytest.raises(ValueError, match="arms allow"):
            refused()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("means", "delay", "floor", "declared", "size", "share"),
    [
        ([0.25, 0.25, 0.25], 100, 0.2, (0.0214, 0.0010), (1978.3, 1.2), 0.334),
        ([0.25, 0.25, 0.32], 100, 0.2, (0.6650, 0.0033), (1496.9, 3.8), 0.554),
        ([0.18, 0.25, 0.32], 100, 0.2, (0.8209, 0.0027), (1222.0, 4.1), 0.560),
        ([0.25, 0.25, 0.32], 0, 0, (0.3467, 0.0034), (1695.1, 3.7), 0.714),
    ],
)
def test_operating_characteristics(means, delay, floor, declared, size, share):
    trial, seeds = {"t": pb.Trial(floored(floor), looks=LOOKS)}, 4096
    env = pb.envs.Bernoulli(means)
    runs = pb.simulate(env, trial, steps=2000, seeds=seeds, delay=delay, record_every=2000)
    found = pb.metrics.trial(runs).sel(policy="t")
    # The shares are from about 20,000 trials, and rounded.
    share_se = np.hypot(found["se"][-1] * (seeds / 20_000) ** 0.5, 0.0003)
    for quantity, (mean, se) in {
        "winner": declared,
        "size": size,
        "share of 2": (share, share_se),
    }.items():
        own = found.sel(quantity=quantity)
        assert abs(own["mean"] - mean) < 4 * np.hypot(own["se"], se), own
    right = (runs["winner"] == 2).mean() if means[2] > means[1] else 0
    assert found["mean"].sel(quantity="right winner") == pytest.approx(right)


@pytest.mark.long
def test_a_stopped_trial_records_nothing_more_and_an_agent_runs_the_same_trial(tmp_path):
    trial = pb.Trial(floored(0.1), looks=[30, 45, 70, 100])
    policies = {"trial": trial, "plain": pb.policies.Fixed(2)}
    runs = pb.simulate(
        pb.envs.Bernoulli([0.1, 0.6, 0.9]), policies, steps=120, seeds=32, checkpoint=tmp_path / "c"
    )
    xr.testing.assert_identical(pb.load(tmp_path / "c"), runs)
    assert (runs["size"][1] == 120).all() and (runs["winner"][1] == -1).all()
    assert ((runs["arm"] >= 0) == (runs["step"] <= runs["size"])).all()
    assert np.allclose(pb.metrics.reward(runs)["mean"], runs["reward"].mean("step").mean("seed"))
    for line, sizes in zip(pb.plots.trial(runs).axes[1].lines, runs["size"].values, strict=True):
        patients, ended = line.get_data()
        assert {*sizes} <= {*patients}
        assert ended == pytest.approx((sizes <= patients[:, None]).mean(1))
    seed = int(runs["size"][0].values.argmin())
    run, agent = runs.sel(policy="trial", seed=seed), pb.Agent(trial, n_arms=3, seed=seed)
    assert np.allclose(run["prob"][:30], 1 / 3)
    for step in range(int(run["size"])):
        if step == 20:
            agent.save(tmp_path / "agent.nc")
            agent = pb.Agent.load(tmp_path / "agent.nc", trial)
        assert (agent.winner, agent.choose().arm) == (-1, run["arm"][step])
        agent.update(None, run["arm"][step], run["reward"][step])
    assert agent.winner == run["winner"] == agent.choose().arm == 2
    assert agent.posterior().attrs["log_rows"] == pb.estimate(run)["pulls"].sum() == run["size"]


class Patients(pb.Environment):
    n_arms, n_features = 3, 2

    def step(self, state, t, key):
        first, second = jax.random.split(key)
        x = jnp.array([1, jax.random.normal(first)])
        means = jax.nn.sigmoid(jnp.array([-1.0, -0.5, 0.3]) + x[1])
        return state, pb.Round(x=x, rewards=jax.random.uniform(second) < means, means=means)


@pytest.mark.long
def test_a_trial_with_covariates_a_delay_and_a_floor():
    rule = pb.rules.Floored(pb.rules.Thompson(), floor=0.2)
    trial = pb.Trial(
        pb.Bayes(pb.models.Logistic(3, 2), pb.Laplace(), rule), looks=range(150, 901, 50)
    )
    runs = pb.simulate(Patients(), {"t": trial}, steps=900, seeds=32, delay=20)
    assert (runs["winner"] == 2).mean() > 0.9 and runs["size"].mean() < 500
    assert (runs["prob"].min() > 0.1999) and set(runs["size"].values.ravel() % 50) <= {20, 0}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pb.Trial(pb.policies.UCB1(), looks=[5]), "instance of pb.Bayes"),
        (lambda: pb.Trial(floored(0), looks=[5, 5]), "increasing"),
        (lambda: pb.Trial(floored(0), looks=[50]), "first look is at 50"),
        (
            lambda: pb.Trial(
                thompson(pb.models.BetaBernoulli(3), pb.NUTS(draws_per_refit=12)), looks=[5]
            ),
            "need more posterior draws",
        ),
    ],
)
def test_a_trial_that_cannot_work_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        pb.simulate(pb.envs.Bernoulli([0.5] * 3), {"t": make()}, steps=20, seeds=1)


def covers(logs, truth, **options):
    found = xr.concat([pb.estimate(log, **options) for log in logs], "log")
    gaps = truth[:, None] - truth
    inside = (found["lower"] <= truth) & (truth <= found["upper"])
    assert inside.mean("log").min() >= 0.95
    assert ((found["difference_lower"] <= gaps) & (gaps <= found["difference_upper"])).mean(
        "log"
    ).min() >= 0.95
    return found, float(inside.mean("log").min())


@pytest.mark.long
@pytest.mark.parametrize("propensities", [False, True])
@pytest.mark.parametrize("design", ["floor", "trial"])
def test_estimates_cover_after_adaptive_allocation_and_stopping(design, propensities):
    n_logs, truth = 1000, np.array([0.25, 0.25, 0.32])
    policy = floored(0.01, refit_every=10)
    policy = policy if design == "floor" else pb.Trial(policy, looks=range(100, 1001, 50))
    env = pb.envs.Bernoulli(truth)
    runs = pb.simulate(env, {"p": policy}, steps=1000, seeds=n_logs, propensity_draws=200)
    if not propensities:
        runs["prob"] *= np.nan
    found, coverage = covers((runs.sel(seed=seed) for seed in range(n_logs)), truth)
    variance = found["value"] * (1 - found["value"]) / found["pulls"]
    naive = 3.92 * np.sqrt(variance), 3.92 * np.sqrt(variance[:, 2] + variance[:, 0])
    widths = (
        found["open_upper"] - found["open_lower"],
        (found["open_difference_upper"] - found["open_difference_lower"])[:, 2, 0],
    )
    ratios = [float((w / n).median()) for w, n in zip(widths, naive, strict=True)]
    print(design, propensities, coverage, ratios)
    assert 1 < min(ratios) <= max(ratios) <= (3.5 if propensities else 2)


@pytest.mark.slow
def test_an_interval_holds_at_the_worst_stopping_time():
    """A reader who stops at the first interval that misses is misled in at most 5% of logs."""
    rewards = np.random.default_rng(0).random((60, 2000)) < 0.3

    def misses(reward):
        found = pb.estimate(pb.as_log(arm=np.zeros(len(reward)), reward=reward, n_arms=1))
        return not found["lower"] <= 0.3 <= found["upper"]

    z = np.abs(np.cumsum(rewards - 0.3, 1)) / np.sqrt(0.21 * np.arange(1, 2001))
    assert (z.max(1) > 1.96).mean() > 0.4
    missed = sum(misses(row[: at + 1]) for row, at in zip(rewards, z.argmax(1), strict=True))
    assert missed <= 3 + 4 * (60 * 0.05 * 0.95) ** 0.5


@pytest.mark.slow
def test_allocation_that_follows_a_covariate_is_undone_by_its_propensities():
    def log(seed, known=True):
        rng = np.random.default_rng(seed)
        sick = rng.random(2000) < 0.5
        chance = np.where(sick, 0.85, 0.15)
        arm = rng.random(2000) < chance
        reward = 10 * (0.7 - 0.5 * sick + 0.1 * arm) + rng.uniform(-1, 1, 2000)
        prob = np.where(arm, chance, 1 - chance) if known else None
        return pb.as_log(x=sick[:, None], arm=arm, reward=reward, prob=prob, n_arms=2)

    found, _ = covers(map(log, range(5)), np.array([4.5, 5.5]), bounds=(0, 10))
    assert_mean(found["difference"][:, 1, 0], 1, 0.05)
    assert (found["upper"] - found["lower"]).max() < 3
    with pytest.raises(ValueError, match="no propensity"):
        pb.estimate(log(0, known=False), bounds=(0, 10))
    with pytest.raises(ValueError, match="bounds="):
        pb.estimate(log(0))


@pytest.mark.slow
def test_an_arm_never_pulled_could_be_anything():
    found = pb.estimate(pb.as_log(arm=[0] * 220, reward=[0] * 220, n_arms=2))
    assert found["lower"].values.tolist() == [0, 0] and found["upper"][1] == 1
    assert 0.0166 < found["upper"][0] < 0.04 and found["value"][1].isnull()
