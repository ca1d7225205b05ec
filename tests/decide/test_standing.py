"""Trials whose control stays, against independent values and the R package gsbDesign."""

import warnings

import numpy as np
import pytest
import xarray as xr
from helpers import assert_mean, counts

import pp_bandits as pb

EQUAL = pb.rules.Proportional(power=0)
FUTILE = {"looks": range(400, 2001, 400), "futility": (0.04, 0.9)}
NO_WORSE = {"looks": [300, 600], "success": [(-0.1, 0.985)]}
# Each arm's chance of success, that of any, and the size. Their errors are at most 0.005 and 7.
REFERENCES = [
    ([0.25, 0.25, 0.25], FUTILE, [0.029, 0.029], 0.053, 1350),
    ([0.25, 0.25, 0.32], FUTILE, [0.034, 0.816], 0.816, 1527),
    ([0.25, 0.35, 0.35], FUTILE, [0.970, 0.969], 0.992, 1072),
    ([0.25, 0.25, 0.35], FUTILE | {"joins": {2: 800}}, [0.029, 0.973], 0.973, 1548),
    ([0.7, 0.7], NO_WORSE, [0.731], 0.731, 479),
    ([0.7, 0.6], NO_WORSE, [0.027], 0.027, 595),
]


def trials(env, policy, seeds, steps=None, **design):
    trial = pb.Trial(policy, **{"control": 0, "inferiority": 0} | design)
    steps = steps or int(trial.looks[-1])
    return pb.simulate(env, {"t": trial}, steps=steps, seeds=seeds, record_every=steps).squeeze(
        "policy"
    )


@pytest.mark.parametrize(("means", "design", "each", "some", "size"), REFERENCES)
def test_the_reference_designs(means, design, each, some, size):
    runs = trials(pb.envs.Bernoulli(means), counts(len(means), EQUAL), 4096, **design)
    for arm, share in enumerate(each, 1):
        assert_mean(runs["succeeded"][:, arm], share, np.sqrt(share * (1 - share) / 10_000))
    assert_mean(runs["ending"] == "superiority", some, np.sqrt(some * (1 - some) / 10_000))
    assert_mean(runs["size"], size, 7)
    print(
        runs["succeeded"].mean("seed").values,
        runs["control_beaten"].mean().item(),
        runs["size"].mean().item(),
    )

    margin = design.get("success", [(0, 0)])[0][0]
    is_null = np.round(np.subtract(means, means[0]), 9) <= margin
    assert (runs["false_success"] == runs["succeeded"][:, is_null].any("arm_name")).all()
    assert not runs["dropped_at"][:, 0].any() and not runs["succeeded"][:, 0].any()


@pytest.mark.parametrize(
    ("lead", "success", "futility"),
    [
        pytest.param(0, 0.0276, 0.8066, marks=pytest.mark.slow),
        (40, 0.4109, 0.1518),
        pytest.param(60, 0.7605, 0.0288, marks=pytest.mark.slow),
    ],
)
def test_the_design_of_gerber_and_gsponer(lead, success, futility):
    policy = pb.Bayes(pb.models.Linear(2, 0, prior_scale=1e4, noise=88), pb.Conjugate(), EQUAL)
    design = {"looks": [40, 80], "success": [(0, 0.975), (50, 0.5)], "futility": (40, 0.9)}
    runs = trials(pb.envs.Gaussian([0, lead], noise=88), policy, 20_000, **design)
    found = [runs["succeeded"][:, 1].mean().item(), (runs["ending"] == "futility").mean().item()]
    print(found)
    assert found == pytest.approx([success, futility], abs=0.02)


def after(wins, **design):
    """An agent after 200 patients on each arm, of whom so many had the outcome."""
    names = ["usual", "a", "b"]
    trial = pb.Trial(counts(3, EQUAL), looks=[600, 900], control="usual", **design)
    agent = pb.Agent(trial, n_arms=3, arm_names=names)
    agent.update(None, names * 200, (np.arange(200)[:, None] < wins).ravel())
    return agent


def test_each_arm_is_judged_by_itself():
    design = {"futility": (0.1, 0.9)}
    both = after([50, 100, 150], **design)
    assert (both.ending, both.winner, both.dropped) == ("superiority", 2, {})
    assert both.succeeded == {"a": 600, "b": 600}
    mixed = after([100, 150, 50], **design)
    assert (mixed.ending, mixed.winner) == ("superiority", 1)
    assert mixed.dropped == {"b": (600, "inferiority")}
    assert after([100, 100, 50], **design).ending == "futility"
    assert after([100, 50, 50], **design).winner == 0

    going = after([100, 150, 115], **design)
    assert going.ending is None and going.succeeded == {"a": 600}
    assert going.choose().probs.tolist() == [0.5, 0, 0.5]
    going.update(None, [0, 2] * 150, (np.arange(150)[:, None] < [75, 86]).ravel())
    assert (going.ending, going.winner, going.choose().arm) == ("superiority", 1, 1)


def test_a_run_that_is_cut_short_keeps_its_success():
    design = {"looks": [90, 180], "superiority": 0.9999}
    runs = trials(pb.envs.Bernoulli([0, 1, 0]), counts(3, EQUAL), 4, steps=120, **design)
    assert (runs["winner"] == 1).all() and (runs["ending"] == "superiority").all()
    assert (runs["size"] == 120).all()


def test_two_arms_give_what_promotion_gives():
    env, design = pb.envs.Bernoulli([0.3, 0.45]), {"looks": [50, 100], "futility": (0.1, 0.8)}
    fixed, promoted = (
        trials(env, counts(2, EQUAL), 64, promote=p, **design) for p in (False, True)
    )
    xr.testing.assert_equal(fixed.drop_vars("settings"), promoted.drop_vars("settings"))
    by_criterion = trials(env, counts(2, EQUAL), 64, success=[(0, 0.99)], **design)
    for name in ("ending", "winner", "size", "succeeded"):
        assert (by_criterion[name] == fixed[name]).all()


@pytest.mark.parametrize("design", [{"control": 0}, {"control": 0, "promote": True}, {}])
def test_a_late_arm_waits_for_its_turn_and_for_an_outcome(design):
    # The prior alone would say that the late arm beats a control that never pays.
    trial = pb.Trial(
        counts(3, EQUAL), looks=[200, 400, 600], superiority=0.95, joins={2: 250}, **design
    )
    runs = pb.simulate(pb.envs.Bernoulli([0, 0.5, 1]), {"t": trial}, steps=600, seeds=16, delay=20)
    is_late = runs["arm"] == 2
    assert not is_late[..., :250].any() and is_late[..., 250:270].any("step").all()
    assert (runs["size"] == 420).all() and (runs["winner"] == 2).all()


def test_every_runner_decides_alike(tmp_path):
    names, looks = ["usual", "a", "b"], [30, 60, 90, 120]
    env = pb.envs.Bernoulli(dict(zip(names, [0.6, 0.6, 0.4], strict=True)))
    design = {"success": [(0, 0.9), (0.1, 0.5)], "futility": (0.1, 0.8), "joins": {"b": 40}}
    rule = pb.rules.Floored(pb.rules.Thompson(), floor=0.15)
    trial = pb.Trial(counts(3, rule), looks=looks, control="usual", lower_is_better=True, **design)
    runs = pb.simulate(env, {"t": trial}, steps=120, seeds=8).squeeze("policy")
    assert len(set(runs["ending"].values)) > 1
    for seed in range(8):
        run = runs.sel(seed=seed)
        log = run.isel(step=slice(int(run["size"])))
        agent = pb.Agent(trial, n_arms=3, arm_names=names, seed=seed)
        for count, (arm, reward) in enumerate(
            zip(log["arm"].values, log["reward"].values, strict=True), 1
        ):
            assert agent.choose().arm == arm
            agent.update(None, arm, reward)
            if count == 60:
                agent.save(tmp_path / f"{seed}.nc")
                agent = pb.Agent.load(tmp_path / f"{seed}.nc", trial)
        drops = zip(names, run["dropped_at"].values, run["dropped_for"].values, strict=True)
        dropped = {name: (at, why) for name, at, why in drops if why}
        succeeded = {n: at for n, at in zip(names, run["succeeded_at"].values, strict=True) if at}
        for each in (agent, pb.Agent(trial, n_arms=3, history=log)):
            assert (each.ending, each.winner) == (run["ending"], run["winner"])
            assert (each.dropped, each.succeeded) == (dropped, succeeded)


def test_a_stored_trial_is_never_decided_by_another_rule(tmp_path):
    agent, file = after([50, 100, 150], promote=True), tmp_path / "agent.nc"
    agent.save(file)
    design = {"looks": [600, 900], "control": "usual"}
    fixed, promoting = (pb.Trial(counts(3, EQUAL), promote=p, **design) for p in (False, True))
    earlier = pb.load(file)
    del earlier.attrs["control_rule"]
    earlier.attrs["agent_policy"] = earlier.attrs["agent_policy"].replace(", promote=True", "")
    pb.save(earlier, tmp_path / "earlier.nc")
    for path in (file, tmp_path / "earlier.nc"):
        with pytest.raises(ValueError, match="pass promote=True"):
            pb.Agent.load(path, fixed)
        with warnings.catch_warnings(action="error"):
            assert pb.Agent.load(path, promoting).dropped == agent.dropped
    after([50, 100, 150]).save(tmp_path / "fixed.nc")
    with pytest.raises(ValueError, match="leave promote=True out"):
        pb.Agent.load(tmp_path / "fixed.nc", promoting)


def test_calibration_holds_false_successes_and_one_call_gives_the_table():
    def study(value, high=0.3):
        trial = pb.Trial(counts(3, EQUAL), looks=[100, 200], control="usual", superiority=value)
        return pb.envs.Bernoulli({"usual": 0.3, "low_dose": 0.3, "high": high}), {"t": trial}

    sizes = {"steps": 200, "seeds": 2000}
    # The good arm nearly always succeeds, and must not count.
    found = pb.calibrate(lambda v: study(v, 0.7), between=(0.6, 0.999), target=0.1, **sizes)
    assert abs(found["rate"] - 0.1) < 4 * 2**0.5 * found["se"]

    grid = {"value": [found["value"].item()], "high": [0.3, 0.7]}
    runs = pb.sweep(study, grid, record_every=200, **sizes)
    table = pb.metrics.table(runs, wide=True).droplevel(["value", "policy"])
    assert list(table)[:3] == ["success of low_dose", "success of high", "false success"]
    assert float(table.loc[0.7, "success of high"].split(" ± ")[0]) > 0.99
    summary = pb.metrics.trial(runs)["mean"]
    sizes = [f"size of {arm}" for arm in runs["arm_name"].values]
    assert np.allclose(summary.sel(quantity=sizes).sum("quantity"), summary.sel(quantity="size"))
    legend = pb.plots.trial(runs).legends[0]
    assert [text.get_text()[-3:] for text in legend.get_texts()] == ["0.3", "0.7"]


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({"control": None, "success": [(0, 0.9)]}, "needs control="),
        ({"control": None, "promote": True}, "needs control="),
        ({"success": [(0, 0.9)], "superiority": 0.9}, "not both"),
        ({"success": [(0, 0.9)], "promote": True}, "does not go with promote"),
        ({"success": []}, "must list"),
        ({"success": [(0.975, 0.05)]}, "at least 0.5"),
        ({"joins": {0: 10}}, "control cannot join"),
        ({"joins": {2: 100}}, "could not judge it"),
        ({"joins": {"late": 10}}, "not one of"),
        ({"joins": {"2": 10, 2: 20}}, "twice"),
        ({"joins": [10]}, "must map"),
        ({"control": None, "joins": {0: 1, 1: 1, 2: 1}}, "every arm joins late"),
        ({"lower_is_better": "no"}, "True or False"),
    ],
)
def test_a_design_that_contradicts_itself_is_refused(design, message):
    with pytest.raises(ValueError, match=message):
        trials(pb.envs.Bernoulli([0.3] * 3), counts(3, EQUAL), 1, looks=[50, 100], **design)
