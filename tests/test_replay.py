from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from helpers import assert_mean, data_file, thompson

import pp_bandits as pb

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


@pytest.mark.slow
@pytest.mark.parametrize("skewed", [False, True])
def test_estimates_are_unbiased_and_their_intervals_cover(skewed):
    n_logs = 300
    learners = {"ts": BETA, "ucb": pb.policies.UCB1(), "greedy": pb.policies.Greedy()}
    policies = learners | {"fixed": pb.policies.Fixed(2), "by sign": BySign()}
    found = xr.concat(
        [pb.replay(logged(seed, skewed), policies, seeds=20) for seed in range(n_logs)], "log"
    )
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
            assert abs(coverage - 0.95) < 4 * (0.95 * 0.05 / n_logs) ** 0.5


def test_more_seeds_do_not_shrink_the_logs_own_error():
    few, many = (
        pb.replay(logged(0, False), {"p": pb.policies.Fixed(1)}, seeds=n)["se"][0, 0]
        for n in (2, 100)
    )
    assert [float(few), float(many)] == pytest.approx([(0.25 / 500) ** 0.5] * 2, rel=0.1)


def test_the_weighted_reward_of_a_trained_agent():
    agent = pb.Agent(pb.policies.EpsilonGreedy(epsilon=0.05), n_arms=2)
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
