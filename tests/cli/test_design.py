import json

import numpy as np
import pandas as pd
import pytest

import pp_bandits as pb
from pp_bandits.cli import main
from tests.cli.test_commands import result


@pytest.mark.long
def test_trial(tmp_path):
    design = "--means 0.25,0.25,0.32 --looks 300:2000:100 --delay 100 --floor 0.2 --seeds 2000"
    found = result("trial", *design.split(), "--out", tmp_path)["trial"]["winner"]
    assert abs(found["mean"] - 0.665) < 4 * np.hypot(found["se"], 0.0033)
    assert (tmp_path / "trial_outcomes.png").exists()


@pytest.mark.long
def test_scenarios_of_a_normal_outcome_with_named_arms_and_a_calibration(tmp_path):
    design = "--means 5,5 --means 5,7 --sds 3,4 --arms =usual,new --control =Usual --looks 40,80"
    more = "--futility 0.5,0.95,0.9 --power 0 --floor 0.6,0.1 --calibrate 0.1 --seeds 3000"
    found = result("trial", *design.split(), *more.split(), "--out", tmp_path)
    null, better = found["scenarios"].values()
    false, power = null["false success"], better["success of new"]["mean"]
    assert abs(false["mean"] - 0.1) < false["se"] < power - 0.5
    assert abs(null["share of =usual"]["mean"] - 0.6) < 4 * null["share of =usual"]["se"]
    assert list(pd.read_csv(tmp_path / "trial_size.csv"))[1::2] == ["5, 5", "5, 7"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--means .25,.3,.3 --control 0 --calibrate .05", "the control is beaten"),
        ("--means 120,125", "give --sds"),
        ("--means -5,-4 --sds 3 --futility 1,0.9", "needs --control"),
        ("--means .2,.3 --control 0 --success 0,.9 --superiority .9", "--success or --superiority"),
        ("--means .2,.3 --control 0 --success 0.05", "a margin and a probability"),
        ("--means .2,.3,.4 --joins late", "an arm and a number"),
        ("--means .2,.3,.4 --promote", "needs --control"),
    ],
)
def test_a_design_is_refused_with_its_cause(flags, message, capsys):
    assert main(["trial", *flags.split()]) == 2 and message in capsys.readouterr().err


def test_a_protocol_with_harms_two_criteria_and_a_late_arm(tmp_path, capsys):
    design = "--means .6,.6,.1 --arms usual,same,late --control Usual --lower-is-better --power 0"
    more = "--success -0.05,0.99 --success 0.1,0.5 --joins LATE:100 --looks 100,300 --seeds 200"
    assert main(["trial", *design.split(), *more.split(), "--out", str(tmp_path), "--json"]) == 0
    found = {
        name: each["mean"] for name, each in json.loads(capsys.readouterr().out)["trial"].items()
    }
    assert found["success of late"] > 0.99 > 0.2 > found["success of same"]
    # Its lead of 0 is over the least margin, so no success is false.
    assert found["false success"] == 0 and found["size of late"] < found["size of usual"] - 40
    assert "success of arm late" in (tmp_path / "trial_arms.csv").read_text()


@pytest.mark.long
def test_estimate(tmp_path):
    rows = pd.DataFrame({"Item": ["=a", "b"] * 200, "Click": ["yes", "no", "yes", "no"] * 100})
    rows.to_csv(tmp_path / "log.csv", sep=";", index=False)
    found = result(
        "estimate", tmp_path / "log.csv", "--arm", "item", "--reward", "click", "--out", tmp_path
    )
    assert found["leader"] == "=a" and 0.9 < found["leads"]["b"]["lower"] < 1
    assert pd.read_csv(tmp_path / "estimate_arms.csv")["arm"].tolist() == ["'=a", "b"]


@pytest.mark.long
def test_a_table_with_a_reward_column_for_each_arm(tmp_path):
    clicks = np.random.default_rng(0).random((2000, 3)) < [0.05, 0.3, 0.1]
    frame, path = (
        pd.DataFrame(clicks.astype(int), columns=["Ad 1", "Ad 2", "Ad 3"]),
        tmp_path / "ads.csv",
    )
    frame.to_csv(path, index=False)
    found = result(
        "table", path, "--rewards", "all", "--policies", "fixed,thompson", "--out", tmp_path
    )
    fixed, thompson = (policy["reward"]["mean"] for policy in found["policies"].values())
    assert fixed == pytest.approx(clicks[:, 1].mean()) and 0.9 * fixed < thompson < fixed
    with pytest.raises(ValueError, match="like an ID"):
        pb.tables.read_rewards(frame.reset_index())
    with pytest.raises(ValueError, match="row of totals"):
        pb.tables.read_rewards(pd.concat([frame, frame.sum().to_frame().T]))
