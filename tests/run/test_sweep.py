import numpy as np
import pytest
import xarray as xr
from helpers import compilations

import pp_bandits as pb

GRID = {"alpha": [0.5, 1, 30], "c": [0, 2]}
SIZE = {"steps": 40, "seeds": 6}


def study(alpha, c):
    model = pb.models.BetaBernoulli(3, alpha=[1, alpha, 1])
    bayes = pb.Bayes(model, pb.Conjugate(), pb.rules.UCB(c=c))
    return pb.envs.Bernoulli([0.6, 0.2, 0.5]), {"bayes": bayes, "ucb": pb.policies.UCB1(c=c)}


@pytest.fixture(scope="module")
def runs():
    return pb.sweep(study, GRID, **SIZE)


def test_each_point_is_the_simulation_of_its_settings(runs):
    assert runs["regret"].dims == ("alpha", "c", "policy", "seed", "step")
    for alpha, c in ((0.5, 2), (30, 0)):
        point = runs.sel(alpha=alpha, c=c, drop=True)
        xr.testing.assert_equal(point, pb.simulate(*study(alpha, c), **SIZE))
    first = runs["arm"].sel(policy="bayes", c=0, step=1)
    assert (first.sel(alpha=30) == 1).all() and (first.sel(alpha=0.5) != 1).all()


def test_a_sweep_compiles_nothing_that_one_point_has_not(runs):
    with compilations() as names:
        pb.sweep(study, {"alpha": [0.7, 3], "c": [0.1, 5]}, **SIZE)
    assert not names


def test_rounds_are_paired_and_each_point_is_read_when_it_is_made():
    means = np.array([0.5, 0.0])
    env = pb.envs.Bernoulli(means)

    def edited_in_place(p):
        env.means[0] = p
        return env, {"first": pb.policies.Fixed(0)}

    reward = pb.sweep(edited_in_place, {"p": [0.3, 0.7]}, steps=50, seeds=4)["reward"]
    assert (reward[0] <= reward[1]).all() and reward[0].sum() < reward[1].sum()


def test_metrics_keep_the_swept_dimensions_and_are_drawn_with_intervals(runs):
    for metric in (
        pb.metrics.regret(runs),
        pb.metrics.paired_regret(runs, baseline="ucb"),
        pb.metrics.reward(runs, edges=[0, 10, 40]),
        pb.metrics.best_arm_share(runs),
        pb.metrics.stuck(runs, last=10),
        pb.metrics.arm_shares(runs),
    ):
        assert {"alpha", "c", "policy"} <= set(metric["mean"].dims)
    regret = pb.metrics.regret(runs).sel(alpha=1, policy="bayes")
    line, _, (bars,) = pb.plots.sweep(runs, along="c").axes[1].containers[0]
    assert np.allclose(line.get_ydata().astype(float), regret["mean"])
    assert np.allclose(np.array(bars.get_segments())[..., 1].T, [regret["lower"], regret["upper"]])
    with pytest.raises(ValueError, match="pb.plots.sweep"):
        pb.plots.regret(runs)


def test_a_sweep_saves_resumes_and_opens_half_done(runs, tmp_path):
    pb.save(runs, tmp_path / "runs.nc")
    xr.testing.assert_identical(pb.load(tmp_path / "runs.nc"), runs)
    folder = tmp_path / "batches"
    pb.sweep(study, GRID, **SIZE, checkpoint=folder)
    xr.testing.assert_identical(pb.load(folder), runs)
    for file in folder.glob("batch-11-*.nc"):
        file.unlink()
    half = pb.load(folder)
    assert not half["finished"].sel(alpha=30, c=2, policy="ucb").any()
    xr.testing.assert_equal(half["regret"], runs["regret"].where(half["finished"]))
    assert pb.metrics.stuck(half)["mean"].isnull().sum() == 1
    xr.testing.assert_identical(pb.sweep(study, GRID, **SIZE, checkpoint=folder), runs)


def test_sizes_and_other_things_than_numbers_can_be_swept():
    def sized(n, ties):
        policy = pb.policies.Greedy(random_ties=ties is not None)
        return pb.envs.Gaussian(np.zeros((n, n))), {"p": policy}

    runs = pb.sweep(sized, {"n": [2, 3], "ties": [None]}, steps=3, seeds=1).sel(ties="None")
    assert runs["arm"].max(["policy", "seed", "step"]).values.tolist() == [1, 2]
    assert runs["x"].notnull().sum("feature").max(["seed", "step"]).values.tolist() == [2, 3]


@pytest.mark.parametrize(
    ("function", "grid", "message"),
    [
        (study, {"alpha": [1], "c": []}, "number of values of 'c'"),
        (study, {"alpha": 1, "c": [1]}, "must be a list"),
        (study, {"alpha": [1, 1.0], "c": [1]}, "must all differ"),
        (study, {"alpha": [[1, 2]], "c": [1]}, "sweep their names"),
        (study, {"alpha": [1]}, "missing 1 required"),
        (study, {"alpha": [1, -1], "c": [1]}, "at alpha=-1, c=1: each entry of alpha"),
        (lambda seed: study(1, 1), {"seed": [1]}, "already record 'seed'"),
        (lambda c: study(1, c)[1], {"c": [1]}, r"return \(environment, policies\)"),
    ],
)
def test_a_bad_sweep_is_refused(function, grid, message):
    with pytest.raises(ValueError, match=message):
        pb.sweep(function, grid, **SIZE)
