"""A history, an update, a reload and a replay read the same rows alike."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import counts, thompson
from hypothesis import given
from hypothesis import strategies as st

import pp_bandits as pb
from pp_bandits.io.terms import Terms

ARMS = np.arange(180) % 3
SWITCH = pb.as_log(arm=ARMS, reward=(np.arange(180) >= 60) == ARMS, n_arms=3)
POLICY = pb.Bayes(pb.models.Logistic(2, 2), pb.Laplace(), pb.rules.Greedy(), refit_every=10)


@pytest.mark.parametrize("wrap", [lambda trial: trial, pb.policies.Wrapper])
def test_the_looks_within_a_history_are_made(wrap, tmp_path):
    trial = wrap(pb.Trial(counts(3), looks=[60, 120, 180]))
    updated, resumed = pb.Agent(trial, n_arms=3), pb.Agent(trial, n_arms=3, history=SWITCH)
    updated.update(None, SWITCH["arm"], SWITCH["reward"])
    resumed.save(tmp_path / "a.nc")
    reloaded = pb.Agent.load(tmp_path / "a.nc", trial)
    assert [each.winner for each in (updated, resumed, reloaded)] == [0, 0, 0]
    env = pb.envs.Bernoulli([0.5] * 3)
    assert not pb.simulate(env, {"t": trial}, steps=9, seeds=2, history=SWITCH)["winner"].any()


def from_file(arms):
    return pb.tables.read_log(pd.DataFrame({"arm": arms, "r": 1}), arm="arm", reward="r")


def test_a_historys_arms_go_by_position_only_where_no_name_can_mislead():
    def agent(arms):
        return pb.Agent(pb.policies.UCB1(), n_arms=3, n_features=1, history=from_file(arms))

    assert agent([1, 2, 2]).log["arm"].values.tolist() == [1, 2, 2]
    assert agent(["b", "a", "c"]).log["arm_name"].values.tolist() == ["a", "b", "c"]
    for arms in (["b", "c"], [2, 3]):
        with pytest.raises(ValueError, match="arm_names"):
            agent(arms)


def patients(youngest, n=1500, seed=0):
    rng = np.random.default_rng([seed, youngest])
    age, arm = rng.uniform(youngest, 80, n), rng.integers(2, size=n)
    return pd.DataFrame({"age": age, "arm": arm, "cured": arm == (age > 50), "p": 0.5})


def read(table, features=("age",), **options):
    options |= {} if "like" in options else {"features": features}
    return pb.tables.read_log(table, arm="arm", reward="cured", propensity="p", **options)


def test_an_agent_and_its_file_keep_the_encoding_of_its_history(tmp_path):
    pb.save(read(patients(20)), tmp_path / "log.nc")
    agent = pb.Agent(POLICY, n_arms=2, n_features=2, history=pb.load(tmp_path / "log.nc"))
    agent.save(tmp_path / "a.nc")
    older = read(patients(55))
    for each in (agent, pb.Agent.load(tmp_path / "a.nc", POLICY)):
        assert pb.replay(older, {"a": each})["value"].sel(estimator="snips") == 1
        assert each.choose(pd.DataFrame({"Age": [30, 70], "ward": "a"})).arm.tolist() == [0, 1]
        assert each.choose({"age": 30}).arm == 0 and each.choose(older["x"]).arm.all()
        with pytest.raises(ValueError, match="30 for 'age', which here is standardised"):
            each.choose([1, 30])
    agent.update({"age": 20}, 0, 1)
    ages = patients(20)["age"]
    assert agent.log["x"][-1, 1] == pytest.approx((20 - ages.mean()) / ages.std(ddof=0))


def test_tables_lend_their_encoding_to_agents_runs_and_other_tables():
    table = patients(20).assign(label=lambda t: (t["age"] > 50) * 1, other=lambda t: 1 - t["label"])
    labelled = pb.tables.read_labelled(table, label="label", features=["age"])
    rewards = pb.tables.read_rewards(table, rewards=["other", "label"], features=["age"])
    old = table[table["age"] > 55]
    for env, again in (
        (labelled, pb.tables.read_labelled(old, label="label", like=labelled)),
        (rewards, pb.tables.read_rewards(old, like=rewards)),
    ):
        assert np.allclose(again.x, env.x[old.index]) and again.arm_names == env.arm_names
        run = pb.simulate(env, {"p": pb.policies.Uniform()}, steps=300, seeds=1)
        for source in ({"history": run}, {"like": env}):
            agent = pb.Agent(POLICY, n_arms=2, n_features=2, **source)
            agent.update(old.head(3), [0] * 3, [0] * 3)
            assert np.allclose(agent.log["x"][-3:], env.x[old.index[:3]])
    # A history of the young alone would otherwise put the boundary at their own mean.
    warm = pb.simulate(labelled, {"p": POLICY}, steps=200, seeds=4, history=read(patients(40)))
    assert warm["reward"].mean() > 0.95


@given(st.integers(0, 2**32 - 1), st.booleans())
def test_another_log_is_brought_to_what_reading_it_alike_gives(seed, one_ward):
    def table(youngest):
        rng, rows = np.random.default_rng([seed, youngest]), patients(youngest, 60, seed)
        rows["age"] = rows["age"].round().mask(np.arange(60) % 7 == 0)
        wards = ["b"] if one_ward and youngest > 20 else ["a", "b", "c", None]
        return rows.assign(ward=np.resize(wards, 60), sex=rng.permutation(np.resize([*"fm"], 60)))

    first, later = (read(table(age), ["age", "ward", "sex"]) for age in (20, 55))
    brought = Terms.of(first).columns(later, "it")["x"]
    assert np.allclose(brought, read(table(55), like=first)["x"])
    ages = table(20)["age"].fillna(table(20)["age"].median())
    expected = (table(55)["age"].fillna(ages.median()) - ages.mean()) / ages.std(ddof=0)
    assert np.allclose(brought[:, 1], expected)


def test_features_that_cannot_mean_the_same_are_refused():
    table = patients(20).assign(ward=["a", "b"] * 750, weight=lambda t: t["age"] + 5)
    agent = pb.Agent(POLICY, n_arms=2, n_features=2, history=read(table, ["ward"]))
    with pytest.raises(ValueError, match="only categories there were 'a', 'b'"):
        agent.choose({"ward": "z"})
    with pytest.raises(ValueError, match="without the feature column 'ward'"):
        pb.replay(read(table, ["weight"]), {"a": agent})
    joined = xr.concat([read(patients(20)), read(patients(55))], "step")
    with pytest.raises(ValueError, match="each standardised by itself"):
        pb.fit(POLICY.model, pb.Laplace(), joined)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_feature_that_is_constant_but_for_rounding_is_left_out(dtype):
    k = np.arange(1, 1501, dtype=dtype)
    table = patients(20).assign(dose=k * dtype(0.1) / k, day=1.7e9 + k.astype(float) % 7)
    assert table["dose"].nunique() > 1
    assert read(table, ["dose", "day"])["feature"].values.tolist() == ["intercept", "day"]


def test_an_agent_is_not_valued_on_the_rows_that_trained_it():
    rng = np.random.default_rng(0)
    for width in (40, 0):
        policy = thompson(pb.models.Logistic(2, width)) if width else counts(2)
        columns = {name: rng.integers(2, size=1200) for name in ("arm", "reward")}
        log = pb.as_log(x=rng.normal(size=(1200, width)), **columns, prob=0.5, n_arms=2)
        agent = pb.Agent(policy, n_arms=2, n_features=width, history=log.head(step=600))
        for seen in (agent.log, log, agent.log.isel(step=rng.permutation(600)))[: 2 + bool(width)]:
            with pytest.raises(ValueError, match="trained on rows of this log"):
                pb.replay(seen, {"a": agent})
        later = pb.replay(log.tail(step=600), {"a": agent}).sel(estimator="snips")
        assert abs(later["value"] - 0.5) < 4 * later["se"]


def drifting(swap):
    rng, n = np.random.default_rng(0), 8000
    arm = rng.integers(2, size=n)
    best = (np.arange(n) >= n / 2) * swap
    reward = rng.random(n) < np.where(arm == best, 0.8, 0.2)
    return pb.as_log(arm=arm, reward=reward, prob=0.5, n_arms=2)


@pytest.mark.parametrize("keys", [(), ("arm",), ("reward",), ("arm", "reward"), ("reward", "arm")])
@pytest.mark.parametrize(("swap", "value"), [(1, 0.776), (0, 0.786)])
def test_a_replay_keeps_the_order_of_time_even_through_a_sort(keys, swap, value):
    log = drifting(swap)
    if keys:
        log = log.isel(step=np.lexsort([log[key].values for key in keys]))
    found = pb.replay(log, {"p": counts(2, discount=0.99)}).sel(estimator="replay")
    if swap and len(keys) == 2:  # Such a sort keeps no trace of when the rates swapped.
        assert 0.45 < found["value"] < 0.8
    else:
        assert abs(found["value"] - value) < 4 * found["se"] < 0.06


def test_given_propensities_are_used_unless_they_cannot_matter():
    rng, n = np.random.default_rng(0), 6000
    severe = rng.random(n) < 0.5
    chance = np.where(severe, 0.9, 0.1)
    arm = rng.random(n) < chance
    columns = {"arm": arm, "reward": rng.random(n) < np.where(severe, 0.2, 0.7) + 0.1 * arm}
    agent, prob = pb.Agent(counts(2), n_arms=2), np.where(arm, chance, 1 - chance)
    agent.update(None, **columns, prob=prob)
    for log in (pb.as_log(**columns, prob=prob, n_arms=2), agent.log):
        lead = pb.estimate(log).sel(arm="1", versus="0")
        assert lead["difference_lower"] < 0.1 < lead["difference_upper"]
        assert abs(lead["difference"] - 0.1) < 4 * 0.02


def test_a_fit_to_arms_with_features_compares_different_arms():
    rng = np.random.default_rng(0)
    policy = thompson(pb.models.Logistic(3, 1, pooled=True))
    agent, items = pb.Agent(policy, n_arms=3, n_arm_features=1), rng.normal(size=(300, 1))
    agent.update(None, [0] * 300, rng.logistic(size=300) < 2 * items[:, 0], arm_x=items)
    p_best = agent.posterior()["decisions"]["p_best"].values[0]
    offers = np.column_stack([np.roll(items[:, 0], -arm) for arm in range(3)])
    assert (p_best.argmax(1) == offers.argmax(1)).all() and p_best.max(1).min() > 0.99


def test_an_update_or_a_log_without_its_intercept_keeps_the_encoding_too():
    young, older = read(patients(20)), read(patients(55))
    updated = pb.Agent(POLICY, n_arms=2, n_features=2)
    updated.update(young["x"], young["arm"], young["reward"])
    assert pb.replay(older, {"a": updated})["value"].sel(estimator="snips") == 1
    young, older = (each.isel(feature=[1]) for each in (young, older))
    policy = pb.Bayes(pb.models.Logistic(2, 1), pb.Laplace(), pb.rules.Greedy(), refit_every=10)
    cut = pb.Agent(policy, n_arms=2, n_features=1, history=young)
    assert pb.replay(older, {"a": cut})["value"].sel(estimator="snips") == 1


def test_raw_columns_may_have_the_default_names_of_features():
    table = patients(20).assign(x0=1.0, x1=lambda t: t["age"])
    agent = pb.Agent(POLICY, n_arms=2, n_features=2, history=read(table, ["x0", "x1"]))
    assert agent.choose(pd.DataFrame({"x0": 1.0, "x1": [3, 70]})).arm.tolist() == [0, 1]


def test_logs_join_whether_or_not_they_had_gaps_and_a_gap_stays_one():
    first, table = read(patients(20)), patients(55)
    table.loc[3, "age"] = np.nan
    joined = xr.concat([read(patients(56), like=read(table)), read(table)], "step")
    brought = Terms.of(first).columns(joined, "it")["x"][1500:]
    assert np.allclose(brought, read(table, like=first)["x"])


def test_an_outlier_among_encoded_rows_is_not_taken_for_a_raw_one():
    agent = pb.Agent(POLICY, n_arms=2, n_features=2, history=read(patients(20)))
    assert agent.choose([[1, -1], [1, -1], [1, 30]]).arm.tolist() == [0, 0, 1]


def test_an_agent_is_valued_on_new_rows_of_the_same_people():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(2000), rng.normal(size=2000)])

    def week():
        arm = rng.integers(2, size=2000)
        return pb.as_log(
            x=x, arm=arm, reward=rng.random(2000) < 0.2 + 0.5 * arm, prob=0.5, n_arms=2
        )

    agent = pb.Agent(POLICY, n_arms=2, n_features=2, history=(first := week()))
    value = pb.replay(week(), {"a": agent})["value"].sel(estimator="snips")
    assert abs(value - 0.7) < 4 * np.sqrt(0.21 / 1000)
    with pytest.raises(ValueError, match="trained on rows"):
        pb.replay(first.isel(step=rng.permutation(2000)[:900]), {"a": agent})


def test_propensities_that_are_constant_for_each_arm_can_still_show_a_covariate():
    rng = np.random.default_rng(0)
    severe = rng.random(6000) < 0.5
    arm = np.where(rng.random(6000) < 0.5, 0, np.where(severe, 1, 2))
    reward = rng.random(6000) < np.where(severe, 0.2, 0.7) + 0.1 * (arm == 1)
    for x in (None, severe[:, None]):
        found = pb.estimate(pb.as_log(x=x, arm=arm, reward=reward, prob=0.5, n_arms=3))
        assert found["difference_lower"][2, 1] < -0.1 < found["difference_upper"][2, 1]


def test_an_agents_log_does_not_vouch_for_rows_that_are_joined_to_it():
    rng, agent = np.random.default_rng(0), pb.Agent(pb.policies.Uniform(), n_arms=2)
    agent.update(None, agent.choose().arm, 1, prob=0.5)
    severe = rng.random(6000) < 0.5
    arm = rng.random(6000) < (chance := np.where(severe, 0.9, 0.1))
    reward = rng.random(6000) < np.where(severe, 0.2, 0.7) + 0.1 * arm
    other = pb.as_log(arm=arm * 1, reward=reward, prob=np.where(arm, chance, 1 - chance), n_arms=2)
    found = pb.estimate(xr.concat([agent.log, other], "step"))
    assert found["difference_lower"][1, 0] < 0.1 < found["difference_upper"][1, 0]


@pytest.mark.parametrize("day", [500, 3990])
def test_a_file_that_is_sorted_in_stretches_is_replayed_like_the_unsorted_one(day):
    rng = np.random.default_rng(0)
    arm = rng.integers(2, size=4000)
    log = pb.as_log(arm=arm, reward=rng.random(4000) < 0.3 + 0.2 * arm, prob=0.5, n_arms=2)
    in_stretches = log.isel(step=np.lexsort((log["reward"], np.arange(4000) // day)))
    plain, found = (
        pb.replay(each, {"t": counts(2)})["value"].sel(estimator="replay")
        for each in (log, in_stretches)
    )
    assert abs(found - plain) < 3 * np.sqrt(0.25 / 2000)
