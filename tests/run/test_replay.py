from dataclasses import dataclass
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import assert_mean, data_file, run_cli, thompson
from scipy import stats

import pp_bandits as pb
from tests.analyse.test_estimators import TRIAL, dropping, make_logs
from tests.analyse.test_estimators import thompson as thompson_logger

pytestmark = pytest.mark.filterwarnings("ignore::pp_bandits.HealthWarning")
MEANS = np.array([0.3, 0.5, 0.6])
BETA = thompson(pb.models.BetaBernoulli(3), pb.Conjugate(), refit_every=1)


@dataclass(frozen=True)
class BySign(pb.policies.Uniform):
    def choose(self, state, x, key):
        return pb.Choice(arm=jnp.where(x[0] > 0, 2, 0))


def logged(seed, skewed, n=1500):
    """The skewed logger favours arm 0 where x is high, and there every arm pays 0.15 more."""
    rng = np.random.default_rng(seed)
    sign = rng.choice([-1, 1], n)
    probs = (
        np.where(sign[:, None] > 0, [0.7, 0.2, 0.1], [0.15, 0.25, 0.6])
        if skewed
        else np.full((n, 3), 1 / 3)
    )
    arm = (rng.random((n, 1)) > probs.cumsum(1)).sum(1)
    reward = rng.random(n) < MEANS[arm] + 0.15 * sign
    return pb.as_log(
        x=sign[:, None], arm=arm, reward=reward, prob=probs[np.arange(n), arm], n_arms=3
    )


@pytest.mark.long
@pytest.mark.parametrize("skewed", [False, True])
def test_estimates_are_unbiased_and_their_intervals_cover(skewed):
    n_logs = 500
    learners = {"ts": BETA, "ucb": pb.policies.UCB1(), "greedy": pb.policies.Greedy()}
    policies = learners | {"fixed": pb.policies.Fixed(2), "by sign": BySign()}
    found = xr.concat(
        [pb.replay(logged(seed, skewed), policies, seeds=20) for seed in range(n_logs)], "log"
    )
    assert found["reliable"].mean("log").min() > 0.95
    horizon = 150 if skewed else 500
    assert_mean(found["accepted"].sel(policy="ts"), horizon)
    online = pb.metrics.reward(
        pb.simulate(
            pb.envs.Bernoulli(MEANS), learners, steps=horizon, seeds=20_000, record_every=horizon
        )
    )
    truths = {name: online["mean"].sel(policy=name).item() for name in learners} | {
        "fixed": 0.6,
        "by sign": 0.45,
    }
    for name, truth in truths.items():
        for estimator in ["replay"] if name in learners else found["estimator"].values:
            own = found.sel(policy=name, estimator=estimator)
            assert_mean(own["value"], truth, 0.001 * (name in learners))
            coverage = float(((own["lower"] < truth) & (truth < own["upper"])).mean())
            print(name, estimator, coverage)
            assert abs(coverage - 0.96) < 0.01 + 2.5 * (0.95 * 0.05 / n_logs) ** 0.5


@pytest.mark.long
@pytest.mark.parametrize(
    ("means", "n", "options"),
    [
        ([0.005, 0.005, 0.01], 7500, {}),
        (TRIAL, 3000, {"logger": thompson_logger(0.05)}),
        (TRIAL, 1000, {"logger": dropping}),
    ],
    ids=["rare", "thompson", "dropped arms"],
)
def test_rejection_sampling_covers_on_hard_logs(means, n, options):
    n_logs, policies = 100, {"ts": BETA, "fixed": pb.policies.Fixed(0)}
    found = xr.concat(
        [
            pb.replay(pb.as_log(arm=arm, reward=reward, prob=prob, n_arms=3), policies, seeds=10)
            for arm, prob, reward in zip(*make_logs(n_logs, means, n, **options), strict=True)
        ],
        "log",
    ).sel(estimator="replay")
    # A learner's value depends on how many steps it is given.
    steps = found["accepted"].sel(policy="ts").values.round().astype(int)
    online = pb.simulate(pb.envs.Bernoulli(means), {"ts": BETA}, steps=int(steps.max()), seeds=2000)
    curve = np.array(means)[online["arm"].values[0]].mean(0).cumsum()
    for name, truth in {"ts": curve[steps - 1] / steps, "fixed": means[0]}.items():
        own = found.sel(policy=name)
        covers = ((own["lower"] <= truth) & (truth <= own["upper"])).values[own["reliable"].values]
        print(name, "reliable", len(covers) / n_logs, "covers", covers.mean())
        assert stats.binom.cdf(covers.sum(), len(covers), 0.95) > 0.001


def test_an_arm_with_no_rewards_gets_clopper_and_pearsons_interval():
    log = pb.as_log(arm=[0] * 200 + [1] * 220, reward=[1] * 40 + [0] * 380, prob=0.5, n_arms=2)
    for rows in (np.arange(420), np.random.default_rng(0).permutation(420)):
        found = pb.replay(log.isel(step=rows), {"p": pb.policies.Fixed(1)})
        assert found["reliable"] and (found["lower"] == 0).all() and (found["value"] >= 0).all()
        assert found["upper"].values == pytest.approx(stats.beta.ppf(0.975, 1, 220), abs=0.001)


@pytest.mark.parametrize("rewards", [(0, 1), (-3, -2.5), (100, 101)])
def test_values_and_intervals_stay_inside_the_rewards_range(rewards):
    arm = np.random.default_rng(0).permutation([0] * 230 + [1] * 170)
    log = pb.as_log(arm=arm, reward=np.array(rewards)[1 - arm], prob=0.5, n_arms=2)
    found = pb.replay(log, {str(at): pb.policies.Fixed(at) for at in range(2)})
    order = [rewards[0], found["lower"], found["value"], found["upper"], rewards[1]]
    assert all((low <= high).all() for low, high in pairwise(order))
    assert (found["upper"][0] == rewards[1]).all() and (found["lower"][1] == rewards[0]).all()


def test_a_dropped_arm_is_not_valued_as_if_it_had_stayed():
    rng = np.random.default_rng(0)
    arm = np.r_[rng.integers(3, size=6000), rng.integers(1, 3, size=600)]
    prob = np.where(np.arange(6600) < 6000, 1 / 3, 1 / 2)
    log = pb.as_log(arm=arm, reward=rng.random(6600) < (arm > 0) * 0.9, prob=prob, n_arms=3)
    found = pb.replay(log, {"uniform": pb.policies.Uniform()})
    assert (found["value"] > 0.6).all() and (found["lower"] < 0.6).all()
    assert "change over time" in found.attrs["note"]
    with pytest.warns(pb.HealthWarning, match="needs every arm on offer"):
        assert not pb.replay(log.isel(step=slice(4500, None)), {"ts": BETA})["reliable"]


@pytest.mark.slow
def test_the_commands_table_of_arms_agrees_with_replay(tmp_path):
    arm = np.random.default_rng(0).choice(3, 600, p=[0.6, 0.35, 0.05])
    columns = {"arm": arm, "won": 1 * (arm == 0), "p": np.array([0.6, 0.35, 0.05])[arm]}
    pd.DataFrame(columns).to_csv(tmp_path / "log.csv", index=False)
    flags = "--arm arm --reward won --propensity p --policies fixed:0,fixed:1,fixed:2 --out"
    done = run_cli("replay", tmp_path / "log.csv", *flags.split(), tmp_path)
    assert done.returncode == 0, done.stderr
    arms, policies = (pd.read_csv(tmp_path / f"replay_{name}.csv") for name in ("arms", "policies"))
    ends = ["value", "95% from", "to"]
    assert arms[ends].values == pytest.approx(policies.query("estimator == 'snips'")[ends].values)
    assert arms["reliable"].tolist() == ["yes", "yes", "no"]


def test_more_seeds_do_not_shrink_the_logs_own_error():
    few, many = (
        pb.replay(logged(0, False), {"p": pb.policies.Fixed(1)}, seeds=n)["se"][0, 0]
        for n in (2, 100)
    )
    assert [float(few), float(many)] == pytest.approx([(0.25 / 500) ** 0.5] * 2, rel=0.1)


def test_the_weighted_reward_of_a_trained_agent():
    agent = pb.Agent(pb.policies.EpsilonGreedy(epsilon=0.05), n_arms=2, seed=0)
    agent.update(None, [0, 1], [1, 0])
    found = pb.replay(pb.as_log(arm=[0], reward=[1], prob=0.5, n_arms=2), {"trained": agent})
    assert found["value"].sel(estimator="ips").item() == pytest.approx(1.95)
    assert agent.log.sizes["step"] == 2 and found["value"].sel(estimator="replay").isnull()


def test_replay_follows_the_refit_schedule():
    class Counter(pb.Policy):
        refit_every = 7

        def init(self, problem, key):
            return jnp.zeros(2, int)

        def choose(self, state, x, key):
            return pb.Choice(arm=(state[1] >= 10).astype(int))

        def update(self, state, observation):
            return state.at[0].add(1)

        def refit(self, state, key):
            return state.at[1].set(state[0])

    log = pb.as_log(arm=[0] * 100, reward=[1] * 100, n_arms=2)
    assert pb.replay(log, {"p": Counter()}, uniform=True, seeds=2, shuffle=False)["accepted"] == 14


def test_propensities_are_needed_unless_the_log_is_declared_uniform():
    log = logged(0, False)
    bare = log.assign(prob=log["prob"] * np.nan)
    with pytest.raises(ValueError, match="no propensity"):
        pb.replay(bare, {"ts": BETA})
    xr.testing.assert_equal(
        pb.replay(bare, {"ts": BETA}, uniform=True), pb.replay(log, {"ts": BETA})
    )
    with pytest.raises(ValueError, match="declared uniform, but"):
        pb.replay(logged(0, True), {"ts": BETA}, uniform=True)
    with pytest.raises(ValueError, match="reward is 7 at row 1"):
        pb.replay(pb.as_log(arm=[0, 1], reward=[1, 7], n_arms=3), {"ts": BETA}, uniform=True)


def test_an_arm_that_the_logger_never_chose_is_flagged():
    log = pb.as_log(arm=[0, 1] * 2000, reward=[0, 1, 1, 0] * 1000, prob=0.5, n_arms=3)
    with pytest.warns(pb.HealthWarning, match="overlaps them too little"):
        found = pb.replay(log, {"uniform": pb.policies.Uniform(), "first": pb.policies.Fixed(0)})
    assert found["reliable"].values.tolist() == [False, True]


def test_the_open_bandit_dataset():
    columns = {"arm": "item_id", "reward": "click", "propensity": "propensity_score"}
    random, bts = (
        pb.tables.read_log(data_file(f"obd_{name}_men.csv"), **columns)
        for name in ("random", "bts")
    )
    found = pb.replay(random, {"item 0": pb.policies.Fixed(0)})
    assert found["value"].sel(estimator="snips").item() == pytest.approx(4 / 272)
    with pytest.warns(pb.HealthWarning, match="too small to rank policies"):
        assert not pb.replay(bts, {"item 0": pb.policies.Fixed(0), "ucb": pb.policies.UCB1()})[
            "reliable"
        ].any()
