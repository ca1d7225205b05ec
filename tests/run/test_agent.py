import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import assert_mean, slow, thompson

import pp_bandits as pb
from pp_bandits.run import agent as agent_module

MODEL = pb.models.Logistic(3, 6)
POLICY = thompson(MODEL)


@pytest.fixture(scope="module")
def log():
    return pb.simulate(pb.envs.Dose(), {"ts": POLICY}, steps=600, seeds=[3]).squeeze(
        ["policy", "seed"]
    )


def new_agent(policy=POLICY, **options):
    return pb.Agent(policy, n_arms=3, n_features=6, **{"seed": 0} | options)


def play(agent, contexts):
    choices = []
    for x in contexts:
        choice = agent.choose(x)
        agent.update(x, choice.arm, choice.arm == 1 + (x[2] > 1), prob=choice.prob)
        choices.append((choice.arm, choice.prob))
    return choices


def test_an_agent_makes_the_choices_of_the_simulated_run_with_its_seed(log):
    agent = new_agent(seed=3)
    for x, arm, reward in zip(
        *(log[name].values[:200] for name in ("x", "arm", "reward")), strict=True
    ):
        assert agent.choose(x).arm == arm
        agent.update(x, arm, reward)


def test_an_agent_fed_a_log_in_any_order_has_and_acts_on_its_posterior(log):
    agent, shuffled = new_agent(), log.isel(step=np.random.default_rng(0).permutation(600))
    for part in (shuffled.isel(step=slice(7)), shuffled.isel(step=slice(7, None))):
        agent.update(part["x"], part["arm"], part["reward"])
    fit = pb.fit(MODEL, pb.Laplace(), log)
    assert np.allclose(agent.posterior()["posterior"]["w"], fit["posterior"]["w"], atol=2e-3)
    gap = agent.choose(log["x"]).probs - fit["decisions"]["p_best"].values[0]
    assert np.abs(gap).max() < 0.06 and np.abs(gap).mean() < 0.01


@pytest.mark.parametrize(
    "policy",
    [
        POLICY,
        pb.policies.EpsilonGreedy(),
        *slow(thompson(MODEL, pb.NUTS())),
    ],
)
def test_saving_and_loading_in_mid_block_changes_no_later_choice(policy, log, tmp_path):
    contexts, agent = log["x"].values[:100], new_agent(policy, seed=9)
    before = play(agent, contexts[:53])
    agent.save(tmp_path / "agent.nc")
    after = play(pb.Agent.load(tmp_path / "agent.nc", policy), contexts[53:])
    assert before + after == play(new_agent(policy, seed=9), contexts)


@pytest.mark.slow
def test_there_is_no_fixed_horizon(log, monkeypatch):
    roomy = play(new_agent(), log["x"].values[:90])
    monkeypatch.setattr(agent_module, "FIRST_CAPACITY", 32)
    assert play(new_agent(), log["x"].values[:90]) == roomy


def test_an_empty_agent_without_features_saves_and_loads(tmp_path):
    policy = thompson(pb.models.BetaBernoulli(2), pb.Conjugate())
    pb.Agent(policy, n_arms=2, arm_names=["é", "=1"]).save(tmp_path / "agent.nc")
    agent = pb.Agent.load(tmp_path / "agent.nc", policy)
    assert agent.log["arm_name"].values.tolist() == ["é", "=1"]
    assert_mean([agent.choose().arm for _ in range(300)], 0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": [1, 7]}, "reward is 7 at row 1"),
        ({"arm": [5, 0]}, "arm is 5 at row 0"),
        ({"x": np.full((2, 6), np.nan)}, "x is nan at row 0"),
        ({"x": np.ones((2, 5))}, "5 features"),
        ({"prob": [0.5, 0]}, "prob is 0 at row 1"),
        ({"reward": [1]}, "reward has 1"),
    ],
)
def test_a_rejected_update_leaves_the_agent_as_it_was(log, change, message):
    agent, twin, contexts = new_agent(), new_agent(), log["x"].values[:30]
    assert play(agent, contexts[:9]) == play(twin, contexts[:9])
    with pytest.raises(ValueError, match=message):
        agent.update(**{"x": np.ones((2, 6)), "arm": [0, 1], "reward": [1, 0]} | change)
    assert play(agent, contexts[9:]) == play(twin, contexts[9:])
    xr.testing.assert_identical(agent.log, twin.log)


def test_another_model_or_prior_or_a_broken_file_is_refused(tmp_path):
    path = tmp_path / "agent.nc"
    new_agent().save(path)
    for other in (
        thompson(pb.models.Logistic(3, 6, prior_scale=1.05)),
        thompson(pb.models.Linear(3, 6)),
        pb.policies.UCB1(),
    ):
        with pytest.raises(ValueError, match="another policy, model or prior"):
            pb.Agent.load(path, other)
    whole = path.read_bytes()
    for length in (0, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="not a whole netCDF file"):
            pb.Agent.load(path, POLICY)


KILLED_WHILE_SAVING = """
import os, sys, pp_bandits as pb
agent = pb.Agent(pb.policies.UCB1(), n_arms=2)
agent.update(None, 0, 1)
agent.save(sys.argv[1])
agent.update(None, 1, 0)
os.fsync = lambda _: os.kill(os.getpid(), 9)
agent.save(sys.argv[1])
"""


def test_a_kill_during_save_leaves_the_old_file_whole(tmp_path):
    path = tmp_path / "agent.nc"
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, path]).returncode == -9
    assert pb.Agent.load(path, pb.policies.UCB1()).log["reward"].values.tolist() == [1]


def test_features_in_another_order_are_refused():
    policy = thompson(pb.models.Linear(2, 2))
    agent = pb.Agent(policy, n_arms=2, n_features=2, feature_names=["u", "v"])
    swapped = pd.DataFrame({"v": [1.0], "u": [2.0]})
    log = pb.as_log(x=swapped, arm=[0], reward=[1], prob=0.5, n_arms=2, feature_names=["v", "u"])
    for misuse in (
        lambda: agent.choose(swapped),
        lambda: agent.update(swapped.iloc[0], 0, 1),
        lambda: pb.replay(log, {"trained": agent}),
    ):
        with pytest.raises(ValueError, match="features are 'u', 'v', not 'v', 'u'"):
            misuse()


def test_text_is_an_arms_name_and_only_an_integer_its_position():
    names = {"n_arms": 3, "arm_names": ["1", "2", "3"]}
    agent = pb.Agent(pb.policies.UCB1(), **names)
    agent.update(None, "1", 1)
    agent.update(None, [1, "3"], [0, 0])
    assert agent.log["arm"].values.tolist() == [0, 1, 2]
    assert pb.as_log(arm=pd.Series(["3", "1"]), reward=[0, 0], **names)["arm"].values.tolist() == [
        2,
        0,
    ]
    with pytest.raises(ValueError, match="'0' at row 0, not one of '1', '2', '3'"):
        agent.update(None, "0", 1)


def test_numpy_accepts_the_probabilities(log):
    agent = new_agent()
    agent.update(log["x"][:50], log["arm"][:50], log["reward"][:50])
    assert np.abs(agent.choose(log["x"]).probs.sum(1) - 1).max() < 1e-12


@pytest.mark.parametrize(
    "twin_of", [copy.copy, copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))]
)
def test_a_copy_is_independent_and_continues_alike(twin_of, log):
    agent, contexts = new_agent(), log["x"].values[:40]
    play(agent, contexts[:13])
    twin = twin_of(agent)
    later = play(agent, contexts[13:])
    assert twin.log.sizes["step"] == 13 and play(twin, contexts[13:]) == later


def test_threads_lose_no_update():
    class Telling(pb.Rule):
        def choose(self, belief, key):
            return pb.Choice(arm=0, probs=belief.mean)

    agent = pb.Agent(pb.Bayes(pb.models.BetaBernoulli(1), pb.Conjugate(), Telling()), n_arms=1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: agent.update(None, 0, 0), range(800)))
    assert agent.log.sizes["step"] == 800 and agent.choose().probs == pytest.approx([1 / 802])


@pytest.mark.parametrize(("arm", "expected"), [(0, 0.25), (1, 0.75), (-1, 0), (2, 0)])
def test_a_propensity_is_the_same_however_the_arm_is_typed(arm, expected):
    probs = np.array([0.25, 0.75])
    for typed in (arm, np.int32(arm)):
        assert pb.Choice(arm=typed, probs=probs).prob == expected
        assert pb.Choice(arm=typed, probs=np.tile(probs, (3, 1))).prob.tolist() == [expected] * 3
