"""What one policy or point records and another lacks is NaN, never 0."""

import numpy as np
import pytest
import xarray as xr

import pp_bandits as pb
from pp_bandits.io.runs import Layout, Results


def test_a_trial_without_a_control_has_not_failed_to_beat_it(tmp_path):
    policy = pb.Bayes(pb.models.BetaBernoulli(2), pb.Conjugate(), pb.rules.Thompson())
    policies = {
        "none": pb.Trial(policy, looks=[40]),
        "control": pb.Trial(policy, looks=[40], control=0),
        "plain": pb.policies.Fixed(0),
    }
    env = pb.envs.Bernoulli([0, 1])
    runs = pb.simulate(env, policies, steps=40, seeds=4, checkpoint=tmp_path)
    xr.testing.assert_identical(pb.load(tmp_path), runs)
    np.testing.assert_array_equal(
        runs["control_beaten"].sum("seed", skipna=False), [np.nan, 4, np.nan]
    )
    assert runs["dropped_at"].isnull().all(["seed", "arm_name"]).values.tolist() == [0, 0, 1]
    assert runs["size"].dtype == np.int32
    beaten = pb.metrics.trial(runs)["mean"].sel(quantity="control beaten")
    np.testing.assert_array_equal(beaten, [np.nan, 1, np.nan])
    pb.plots.trial(runs)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 2)])
@pytest.mark.parametrize("value", [np.int32(1), np.True_, np.float32(1)])
def test_any_kind_of_variable_that_a_point_lacks_is_nan_but_health_is_a_count(order, value):
    layout = Layout(
        grid={"point": [0, 1, 2]},
        policies=["p"],
        seeds=[0],
        steps=1,
        record_every=1,
        arm_names=["a"],
        feature_names=[],
        environments=["e"] * 3,
        paths=["none"] * 3,
        settings=["p"] * 3,
        attrs={},
    )
    results = Results(layout)
    for cell in order:
        batch = {"policy": {"regret": np.zeros((1, 1))}}
        if cell == 2:
            batch["outcome"] = {"mine": np.full(1, value)}
            batch["round"] = {"info": np.full((1, 1), value)}
            batch["health"] = {"failed_fits": np.ones(1, np.int32)}
        results.add(cell, 0, batch)
    runs = results.dataset().squeeze()
    for name in ("mine", "info"):
        np.testing.assert_array_equal(runs[name], [np.nan, np.nan, 1])
    assert runs["failed_fits"].values[[0, 2]].tolist() == [0, 1]
