"""The experiments against values from independent float64 loops, as (mean, standard error)."""

import functools

import numpy as np
import plain_loop
import pytest
import warfarin_published
from helpers import assert_mean, data_file, long

import pp_bandits as pb
from pp_bandits.cli import bernoulli, dose
from pp_bandits.cli.options import Options

pytestmark = pytest.mark.every_python

# Regret, its sd over runs, and the best arm's share of the last 100 steps.
BERNOULLI = {
    "greedy": ((110.8, 0.8), 259, 0.859),
    "epsilon": ((115.8, 0.1), 36, 0.910),
    "decaying": ((68.9, 0.4), 130, 0.960),
    "ucb": ((59.13, 0.03), 9.2, 0.987),
    "thompson": ((30.60, 0.07), 7.0, 0.995),
}
# Regret, the share right in four windows, and the minority's share of high doses.
DOSE = {
    "fixed": ((599.7, 0.9), (0.685, 0.687, 0.686, 0.686), (0, 0)),
    "greedy": ((240.5, 3.3), (0.686, 0.753, 0.761, 0.765), (0.048, 0.006)),
    "epsilon": ((430.8, 1.4), (0.652, 0.716, 0.723, 0.727), (0.155, 0.005)),
    "ucb": ((178.0, 1.9), (0.683, 0.766, 0.774, 0.778), (0.254, 0.009)),
    "thompson": ((246.8, 1.3), (0.629, 0.745, 0.763, 0.769), (0.159, 0.006)),
}
ROUNDING = 0.0003
# Policies share a compiled loop only on the same environment object.
patients = functools.cache(dose.patients)


def assert_summary(summary, expected, expected_se):
    assert (abs(summary["mean"] - expected) <= 4 * np.hypot(summary["se"], expected_se)).all(), (
        summary
    )


def dose_runs(name, seeds, data=None, record_every=1):
    people = patients(data)
    policy = dose.policies(Options(), people)[name]
    return pb.simulate(
        people.env, {name: policy}, steps=people.steps, seeds=seeds, record_every=record_every
    )


def minority(runs):
    late_high = (runs["best_arm"] == 2) & (runs["step"] > 3000)
    return pb.metrics.arm_shares(runs, where=late_high).sel(arm_name="high")


@pytest.mark.parametrize("name", BERNOULLI)
def test_ten_bernoulli_arms(name):
    regret, sd, late_share = BERNOULLI[name]
    env, policy = pb.envs.Bernoulli(bernoulli.MEANS), bernoulli.policies(10)[name]
    runs = pb.simulate(env, {name: policy}, steps=2000, seeds=8192, record_every=100)
    assert_summary(pb.metrics.regret(runs), *regret)
    assert_summary(pb.metrics.regret(runs, realised=True), *regret)
    assert_mean((runs["regret"][..., -1] - regret[0]) ** 2, sd**2, 0.015 * sd**2)
    assert_summary(pb.metrics.best_arm_share(runs, edges=[1900, 2000]), late_share, ROUNDING)
    if name == "greedy":
        assert_summary(pb.metrics.stuck(runs), 0.141, 0.001)


@pytest.mark.parametrize("name", ["fixed", "thompson", *long("greedy", "epsilon", "ucb")])
def test_simulated_patients(name):
    regret, right, high = DOSE[name]
    runs = dose_runs(name, 256)
    assert_summary(pb.metrics.regret(runs), *regret)
    windows = pb.metrics.reward(runs, edges=[0, 200, 1000, 3000, 5000])
    # The reference has about 400 runs.
    assert_summary(windows, np.array(right), np.hypot(windows["se"] * (256 / 400) ** 0.5, ROUNDING))
    assert_summary(minority(runs), *high)


def test_the_oracle_and_the_patients():
    runs = dose_runs("oracle", 128)
    assert_summary(pb.metrics.reward(runs), 0.806, ROUNDING)
    assert_summary(pb.metrics.arm_shares(runs).sel(arm_name="high"), 0.066, ROUNDING)
    theirs = plain_loop.patients(np.random.default_rng(0), 200_000)[0]
    for feature in range(1, 6):
        for power in (1, 2):
            values = theirs[:, feature] ** power
            assert_mean(
                runs["x"][..., feature] ** power, values.mean(), values.std() / len(values) ** 0.5
            )


@pytest.mark.long
@pytest.mark.parametrize("name", BERNOULLI)
def test_the_plain_loop_meets_the_references_too(name):
    assert_mean([plain_loop.bernoulli_run(name, seed) for seed in range(200)], *BERNOULLI[name][0])
    if name in DOSE:
        assert_mean([plain_loop.dose_run(name, seed) for seed in range(24)], *DOSE[name][0])


@pytest.mark.long
def test_ordinal_thompson_breaks_the_ceiling():
    runs = dose_runs("ordinal", 200)
    final = runs["regret"][..., -1]
    print(float(final.mean()), float(final.max()), minority(runs)["mean"].item())
    assert final.mean() <= 32 and final.max() <= 300
    assert minority(runs)["mean"] >= 0.93


@pytest.mark.parametrize(
    ("boundary", "counts", "right"),
    [
        ("exclusive", [1495, 3382, 651], [0.6118, 0.6424, 0.6903]),
        ("inclusive", [1835, 2992, 701], [0.5412, 0.6098, 0.6780]),
    ],
)
def test_real_patients_and_the_formulas(boundary, counts, right):
    env = pb.envs.IWPC(data_file("warfarin.csv"), boundary=boundary)
    assert np.bincount(env.labels).tolist() == counts
    assert (env.n_dropped, env.n_features, (env.x[:, 6] > 0).sum()) == (172, 18, 108)
    policies = {"fixed": pb.policies.Fixed(1)} | {
        n: env.formula(n) for n in ("clinical", "pharmacogenetic")
    }
    runs = pb.simulate(env, policies, steps=5528, seeds=2)
    assert pb.metrics.reward(runs)["mean"].round(4).values.tolist() == right


def test_the_workbook_has_the_same_patients():
    csv, workbook = (pb.envs.IWPC(data_file(f"warfarin.{kind}")) for kind in ("csv", "xlsx"))
    assert np.array_equal(csv.labels, workbook.labels) and np.allclose(csv.x, workbook.x, atol=5e-3)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("greedy", 0.6604),
        ("epsilon", 0.6295),
        ("ucb", 0.6638),
        ("thompson", 0.6516),
        ("ordinal", 0.6807),
    ],
)
def test_learners_on_real_patients(name, right):
    found = pb.metrics.reward(dose_runs(name, 64, data_file("warfarin.csv"), record_every=5528))
    assert_summary(found, right, 0.0007)
    assert name != "ordinal" or found["mean"] >= 0.677


@pytest.mark.long
def test_ordinal_thompson_beats_the_published_bandits():
    runs = warfarin_published.run(data_file("warfarin_bbk2021_features.csv"), seeds=32)
    ordinal, greedy, medium = 1 - pb.metrics.reward(runs)["mean"].values
    assert greedy <= 0.322 < ordinal <= 0.335 and medium == pytest.approx(0.4587, abs=2e-4)
