"""Recommendations, against reference values and the runs' own rows."""

import numpy as np
import pytest
import xarray as xr
from helpers import assert_mean, counts, thompson

import pp_bandits as pb

FIVE = pb.envs.Bernoulli([0.5, 0.45, 0.4, 0.4, 0.3])


def test_the_reference_values():
    policies = {"thompson": counts(5), "equal": counts(5, pb.rules.Proportional(power=0))}
    runs = pb.simulate(FIVE, policies, steps=1000, seeds=4096, record_every=1000, recommend=[1000])
    print(pb.metrics.table(runs, wide=True))
    known = {"thompson": ((0.878, 0.003), 0.0067), "equal": ((0.821, 0.004), 0.0101)}
    for name, (right, regret) in known.items():
        assert_mean(runs["correct_selection"].sel(policy=name), *right)
        assert_mean(runs["simple_regret"].sel(policy=name), regret, 0.0002)


class LastArmMostly(pb.Policy):
    def init(self, problem, key):
        return 0

    def choose(self, state, x, key):
        return pb.Choice(arm=4 * (state % 3 > 0))

    def update(self, state, observation):
        return state + 1


def test_each_kind_of_policy_recommends_from_its_own_rows_and_the_run_is_unchanged(tmp_path):
    policies = {
        "stale": counts(5, refit_every=50),
        "means": pb.policies.UCB1(),
        "own": LastArmMostly(),
    }
    options = {"steps": 80, "seeds": 16, "delay": 5}
    runs = pb.simulate(FIVE, policies, recommend=[70, 33], checkpoint=tmp_path, **options)
    plain = pb.simulate(FIVE, policies, **options)
    xr.testing.assert_equal(runs.drop_dims("budget"), plain)
    xr.testing.assert_identical(pb.load(tmp_path), runs)
    assert runs["budget"].values.tolist() == [33, 70]
    assert np.allclose(runs["simple_regret"].sel(policy="own"), 0.2)
    for name, prior in (("stale", 1), ("means", 0)):
        for run in (runs.sel(policy=name, seed=seed) for seed in range(16)):
            arms, rewards = run["arm"].values[:33], run["reward"].values[:33]
            means = (prior + np.bincount(arms, rewards, 5)) / (
                2 * prior + np.bincount(arms, minlength=5)
            )
            gaps = 0.5 - FIVE.means[means > means.max() - 1e-6]
            assert np.isclose(gaps, run["simple_regret"].sel(budget=33), atol=1e-6).any()


def test_with_contexts_they_are_scored_on_fresh_rounds():
    policies = {
        "fixed": pb.policies.Fixed(1),
        "oracle": pb.policies.Oracle(),
        "learner": thompson(pb.models.Logistic(3, 6)),
    }
    runs = pb.simulate(pb.envs.Dose(), policies, steps=500, seeds=32, recommend=[10, 500])
    regret = runs["simple_regret"]
    assert_mean(regret.sel(policy="fixed", budget=10), 599.7 / 5000, 0.9 / 5000)
    assert (runs["correct_selection"].sel(policy="oracle") > 0.9999).all()
    assert (
        regret.sel(policy="learner", budget=500).mean()
        < 0.06
        < regret.sel(policy="learner", budget=10).mean()
    )
    for plot in (pb.plots.simple_regret, pb.plots.correct_selection):
        assert plot(runs).axes[0].get_xlabel() == "budget"


def test_a_table_scores_them_on_the_rows_that_are_left():
    env = pb.envs.Labelled(np.ones((30, 1)), np.arange(30) % 2)
    policies = {"p": pb.policies.Fixed(0)}
    runs = pb.simulate(env, policies, steps=30, seeds=4, recommend=[20])
    unseen = (runs["best_arm"][:, 20:] == 0).mean("step")
    assert np.allclose(runs["correct_selection"].squeeze(), unseen)
    with pytest.raises(ValueError, match="none left"):
        pb.simulate(env, policies, steps=30, seeds=4, recommend=[30])


def test_refusals():
    policies = {"p": pb.policies.Fixed(0)}
    with pytest.raises(ValueError, match="a budget in recommend"):
        pb.simulate(FIVE, policies, steps=10, seeds=1, recommend=[11])
    with pytest.raises(ValueError, match="recommend="):
        pb.metrics.simple_regret(pb.simulate(FIVE, policies, steps=10, seeds=1))
