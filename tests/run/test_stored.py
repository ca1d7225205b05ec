"""What releases promise: that stored files keep opening.

No file in formats/ is ever rewritten: a new format version gets a new folder.
"""

import inspect
import re
import warnings

import numpy as np
import pytest
import xarray as xr
from helpers import assert_posterior
from pages import ROOT

import pp_bandits as pb

pytestmark = pytest.mark.every_python

HERE = ROOT / "tests"
FORMAT_1 = HERE / "formats" / "1"


def under_new_defaults(path, policy):
    with pytest.warns(pb.HealthWarning, match="earlier defaults") as seen:
        agent = pb.Agent.load(path, policy)
    assert len(seen) == 1 and "It was also" not in str(seen[0].message)
    assert agent.log["reward"].equals(pb.load(path)["reward"])
    return agent


def test_the_reference_names_everything_public():
    words = set(re.findall(r"\w+", (HERE.parent / "docs" / "reference.md").read_text()))
    modules = [pb, *filter(inspect.ismodule, (getattr(pb, name) for name in pb.__all__))]
    assert {name for module in modules for name in module.__all__} <= words


def test_format_1_runs_open():
    runs = pb.load(FORMAT_1 / "runs.nc")
    assert pb.metrics.regret(runs)["mean"].values == pytest.approx([0.5 * 20, 0])
    assert runs["arm_name"].values.tolist() == ["0", "1"] and runs.attrs["steps"] == 20


def test_a_format_1_agent_carries_on_and_its_fit_compares_with_a_new_one():
    def policy(alpha):
        model = pb.models.BetaBernoulli(2, alpha=alpha)
        return pb.Bayes(model, pb.Conjugate(), pb.rules.Greedy())

    agent = pb.Agent.load(FORMAT_1 / "agent.nc", policy(2))
    assert agent.log["reward"].values.tolist() == [0, 0, 1, 1, 1]
    assert agent.choose().arm == 1
    new = agent.posterior()
    # Three successes on a Beta(2, 1) prior.
    assert_posterior(new["posterior"]["p"].sel(arm="ü")[..., 0], 5 / 6, np.sqrt(5 / 36 / 7))
    report = pb.compare(pb.load(FORMAT_1 / "fit.nc"), reference=new)
    assert (abs(report["mean_shift"]) < 4 * report["mean_shift_se"]).all()
    with pytest.raises(ValueError, match="another policy, model or prior"):
        pb.Agent.load(FORMAT_1 / "agent.nc", policy(1))


def test_a_format_1_agent_with_features_carries_on():
    policy = pb.Bayes(pb.models.Linear(2, 2), pb.Laplace(), pb.rules.Greedy())
    agent = under_new_defaults(FORMAT_1 / "linear_agent.nc", policy)
    assert agent.choose([[1, 2], [1, -2]]).arm.tolist() == [0, 1]


def test_format_1_agents_of_built_in_policies_load_without_a_warning():
    with warnings.catch_warnings(action="error", category=pb.HealthWarning):
        model = pb.models.Linear(2, 2, prior_scale=1, noise=1)
        policy = pb.Bayes(model, pb.Laplace(), pb.rules.Greedy())
        assert pb.Agent.load(FORMAT_1 / "linear_agent.nc", policy).log.sizes["step"]


@pytest.mark.parametrize("version", ["1", "2", "3"])
def test_a_checkpoint_folder_opens_as_the_runs_that_it_gave(version):
    folder = HERE / "formats" / version
    opened, given = pb.load(folder / "checkpoint"), pb.load(folder / "checkpoint_runs.nc")
    xr.testing.assert_equal(opened.drop_vars("path"), given.drop_vars("path"))


def test_the_defaults_give_the_runs_of_the_first_release():
    given = pb.load(FORMAT_1 / "checkpoint_runs.nc").sel(policy=["ts"])
    env = pb.envs.Labelled(
        np.arange(12.0)[:, None], ["a: b", "it's", "ü"] * 4, feature_names=["size"]
    )
    policy = pb.Bayes(pb.models.BetaBernoulli(3), pb.Conjugate(), pb.rules.Thompson())
    runs = pb.simulate(env, {"ts": policy}, steps=12, seeds=range(7, 31))
    assert not runs["prior_conflicts"].any() and not runs["nan_values"].any()
    runs = runs.drop_vars(["prior_conflicts", "nan_values"])
    xr.testing.assert_equal(runs.drop_vars("settings"), given.drop_vars("settings"))


def test_format_2_files_open_and_carry_on():
    folder = HERE / "formats" / "2"
    trials = pb.metrics.trial(pb.load(folder / "checkpoint_runs.nc"))["mean"]
    assert trials.sel(quantity="size").values.ravel().tolist() == [22, 30]
    policy = pb.Bayes(
        pb.models.Linear(3, 2, pooled=True, prior_scale=1, noise=1),
        pb.Conjugate(),
        pb.rules.Greedy(),
        window=4,
    )
    with warnings.catch_warnings(action="error", category=pb.HealthWarning):
        agent = pb.Agent.load(folder / "agent.nc", policy)
    assert agent.log.sizes["step"] == 5
    assert agent.choose([1], available=[1, 1, 0], arm_x=[[0], [1], [2]]).arm == 1
    report = pb.compare(pb.load(folder / "fit.nc"), reference=agent.posterior())
    assert (abs(report["mean_shift"]) < 4 * report["mean_shift_se"]).all()


def test_an_agent_of_an_earlier_format_keeps_its_seed_and_prior_through_another_save(tmp_path):
    model = pb.models.Linear(2, 2, prior_scale=1, noise=1)
    policy = pb.Bayes(model, pb.Laplace(), pb.rules.Greedy())
    pb.Agent.load(FORMAT_1 / "linear_agent.nc", policy).save(tmp_path / "a.nc")
    agent, stored = pb.Agent.load(tmp_path / "a.nc", policy), pb.load(tmp_path / "a.nc")
    x, reward = (agent.log[name].values[agent.log["arm"] == 0] for name in ("x", "reward"))
    expected = np.linalg.solve(x.T @ x + np.eye(2), x.T @ reward)
    assert agent.posterior()["density"]["mean"].values[0, :2] == pytest.approx(expected, abs=1e-4)
    assert (
        stored.attrs["is_seeded"]
        and stored.attrs["seed"] == pb.load(FORMAT_1 / "linear_agent.nc").seed
    )


def test_format_3_files_open_and_carry_on():
    folder = HERE / "formats" / "3"
    policy = pb.Bayes(pb.models.Linear(2, 5), pb.Conjugate(), pb.rules.Greedy())
    loaded = under_new_defaults(folder / "agent.nc", policy)
    anew = pb.Agent(policy, n_arms=2, n_features=5, history=pb.load(folder / "log.nc"))
    for agent in (loaded, anew):
        arms = agent.choose({"age": [20, 80], "ward": ["a", "c"]}).arm
        assert agent.log["arm_name"][arms].values.tolist() == ["old", "new"]
    stored = pb.load(folder / "fit.nc")
    assert (pb.compare(stored, reference=stored)["mean_shift"] == 0).all()
    with pytest.raises(ValueError, match="different models or priors"):
        pb.compare(stored, reference=loaded.posterior())
    assert "age" in pb.load(folder / "checkpoint")["x"].attrs["columns"]


def test_format_3_assessments_open():
    folder = HERE / "formats" / "3"
    runs = pb.load(folder / "assess_runs.nc")
    opened = pb.load(folder / "assess_checkpoint")
    xr.testing.assert_equal(opened.drop_vars("path"), runs.drop_vars("path"))
    table = pb.metrics.table(runs).set_index(["checkpoint", "quantity"])["mean"]
    # The posterior was exact, so only the reference's noise is left.
    assert 0 < table[20, "worst shift"] < 0.1
    assert runs["rank"].notnull().all() and runs["checkpoint"].values.tolist() == [10, 20]


def test_format_3_trials_open_and_carry_on():
    folder = HERE / "formats" / "3"
    found = pb.metrics.trial(pb.load(folder / "trial_runs.nc"))["mean"].squeeze()
    assert found.sel(quantity=["right winner", "size"]).values.tolist() == [1, 60]
    policy = pb.Bayes(pb.models.BetaBernoulli(3), pb.Conjugate(), pb.rules.Proportional())
    design = {"looks": [60, 90], "control": "usual", "futility": (0.1, 0.9)}
    with pytest.raises(ValueError, match="pass promote=True"):
        pb.Agent.load(folder / "trial_agent.nc", pb.Trial(policy, **design))
    trial = pb.Trial(policy, **design, promote=True)
    agent = pb.Agent.load(folder / "trial_agent.nc", trial)
    assert agent.dropped == {"a": (60, "inferiority")} and agent.ending is None
    agent.update(None, ["usual", "b"] * 15, [0, 1] * 15)
    assert (agent.ending, agent.winner) == ("superiority", 2)


@pytest.mark.parametrize(
    ("name", "model", "other"),
    [
        ("normal_agent.nc", pb.models.Normal(2), pb.models.Linear(2, 0)),
        (
            "linear_agent.nc",
            pb.models.Linear(2, 0, prior_scale=10, noise=None),
            pb.models.Linear(2, 0, prior_scale=1, noise=None),
        ),
    ],
)
def test_an_agent_of_the_faulty_defaults_goes_on_under_the_right_ones_and_says_so_once(
    name, model, other, tmp_path
):
    """Each file has twenty rewards of 0.1 or -0.1 on arm 0, and one of -2 on arm 1."""
    path = HERE / "formats" / "3" / name
    method = pb.Conjugate() if name.startswith("normal") else pb.Laplace()
    policy = pb.Bayes(model, method, pb.rules.Thompson())
    under_new_defaults(path, policy).save(tmp_path / name)
    with warnings.catch_warnings(action="error", category=pb.HealthWarning):
        assert pb.Agent.load(tmp_path / name, policy).choose().probs[1] > 0.05
    for file in (path, tmp_path / name):
        with pytest.raises(ValueError, match="another policy, model or prior"):
            pb.Agent.load(file, pb.Bayes(other, method, pb.rules.Thompson()))
