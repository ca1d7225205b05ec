import json
import re

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import data_file, run_cli
from pages import PAGES, ROOT

from pp_bandits.cli import main
from tests.whole.test_references import BERNOULLI, DOSE

EXAMPLES = ROOT / "scripts" / "examples"


def result(*args):
    done = run_cli(*args, "--json", "--quiet")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_regret(found, mean, se):
    assert abs(found["regret"]["mean"] - mean) <= 4 * np.hypot(found["regret"]["se"], se)


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    size, shown = rng.normal(size=900), rng.choice(["=1+1", "$x$"], 900)
    label = np.where(size > 0, "=1+1", "$x$")
    columns = {"size": size, "site": rng.choice(["@a", "b"], 900), "label": label, "shown": shown}
    pd.DataFrame(columns | {"won": shown == label}).to_csv(
        tmp_path / "t.csv", index=False, sep=";", decimal=","
    )
    return tmp_path / "t.csv"


def test_progress_in_a_file_is_a_few_plain_lines(tmp_path):
    done = run_cli(
        "bernoulli", "--seeds", 5000, "--steps", 20, "--policies", "ucb", "--out", tmp_path
    )
    counts = [line for line in done.stderr.split("\n") if line.endswith(" runs")]
    assert (
        1 <= len(counts) <= 4 and counts[-1] == "10,000 of 10,000 runs" and "%|" not in done.stderr
    )


def test_bernoulli(tmp_path):
    found = result(
        "bernoulli",
        "--seeds",
        500,
        "--policies",
        "UCB,thompson",
        "--out",
        tmp_path,
        "--device",
        "cpu",
    )
    for name in ("ucb", "thompson"):
        assert_regret(found["policies"][name], *BERNOULLI[name][0])
    figures = ("fig1_regret_comparison", "fig2_optimal_arm_selection", "fig3_thompson_posterior")
    expected = {f"{name}.{kind}" for name in figures for kind in ("pdf", "png")}
    assert {file.name for file in tmp_path.iterdir()} == expected | {"bernoulli_regret.csv"}


@pytest.mark.slow
@pytest.mark.every_python
def test_dose_with_a_model_from_a_file(tmp_path):
    model = f"{EXAMPLES / 'own_model.py'}:counts"
    done = run_cli(
        "dose",
        "--model",
        model,
        "--policies",
        "thompson",
        "--steps",
        60,
        "--seeds",
        1,
        "--out",
        tmp_path,
    )
    assert done.returncode == 0, done.stderr
    assert "simulated" in done.stdout and "dosing" in done.stdout and "cannot rank" in done.stdout
    assert pd.read_csv(tmp_path / "dose_regret.csv")["policy"].tolist() == ["thompson", "oracle"]


def test_table_keeps_labels_as_text(table, tmp_path):
    found = result(
        "table",
        table,
        "--label",
        "LABEL",
        "--drop",
        "shown,won",
        "--by",
        "site",
        "--policies",
        "fixed,thompson",
        "--out",
        tmp_path,
    )
    assert (
        found["policies"]["thompson"]["reward"]["mean"]
        > 0.9
        > 0.6
        > found["policies"]["fixed"]["reward"]["mean"]
    )
    assert pd.read_csv(tmp_path / "table_arms.csv")["arm"].tolist() == ["$x$", "'=1+1"]
    assert pd.read_csv(tmp_path / "table_groups.csv")["group"].tolist() == ["'@a", "b"]


def test_replay(table, tmp_path):
    found = result(
        "replay",
        table,
        "--arm",
        "shown",
        "--reward",
        "won",
        "--uniform",
        "--features",
        "size",
        "--policies",
        "thompson,fixed:$x$",
        "--out",
        tmp_path,
    )
    assert found["policies"]["thompson"]["reward"]["lower"] > 0.8
    fixed = found["policies"]["fixed:$x$"]["reward"]
    assert abs(fixed["mean"] - 0.5) < 4 * fixed["se"]


@pytest.mark.slow
@pytest.mark.every_python
def test_compare_on_a_log(table, tmp_path):
    found = result(
        "compare",
        "--log",
        table,
        "--arm",
        "shown",
        "--reward",
        "won",
        "--drop",
        "label",
        "--at",
        "0,900",
        "--out",
        tmp_path,
    )
    assert found["comparison"]["checkpoint"] == [0, 900] and found["comparison"]["trusted"][0]
    assert (tmp_path / "compare_log_nuts.nc").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bernoulli --means 0.5,1.5", "from 0 to 1"),
        ("bernoulli --means a,b", "--means"),
        ("bernoulli --steps 0", "--steps"),
        ("bernoulli --policies ucb,nope", "unknown policy 'nope'"),
        ("bernoulli --out {file}/inside", "cannot write to the folder"),
        ("bernoulli --seeds 90000000", "GB"),
        ("trial --means 0.2,0.3 --futility 0.04,0.9", "needs --control"),
        ("trial --means 0.2,0.3 --looks 10,20,30 --superiority 0.99,0.98", "there are 3 looks"),
        ("trial --means 0.2,0.3 --floor 0.6,0.5", "add up to 1.1"),
        ("trial --means 0.2,0.3 --means 0.2", "every --means needs 2"),
        ("trial --means 0.2,0.3 --calibrate 0.05", "to be a null"),
        ("trial --means 0.2,0.3 --arms a,b --control c", "not one of 'a', 'b'"),
        ("dose --data absent.csv", "no such file"),
        ("dose --data {file}", "no column 'Therapeutic Dose"),
        ("dose --model nope", "unknown model"),
        ("dose --model {examples}/own_model.py:nope", "no function or object 'nope'"),
        ("compare --at 50,9000", "past the end"),
        ("compare --log {file}", "--arm and --reward"),
        ("table {file} --label nope", "no column 'nope'"),
        ("table {file} --label label --model ordinal", "--arms"),
        ("table {file} --label label --arms drop=,b", "--arms lacks"),
        ("table {file} --label drop=", "no column 'drop='"),
        ("table {file} --label label --encoding utf-16", "with --encoding, such as"),
        ("replay {file} --arm shown --reward won", "--uniform"),
        (
            "replay {file} --arm shown --reward size --uniform --model logistic",
            "outside the model's support",
        ),
        pytest.param(
            "demo --device gpu",
            "no GPU",
            marks=pytest.mark.skipif(jax.default_backend() == "gpu", reason="has a GPU"),
        ),
    ],
)
def test_bad_input_gets_one_message_and_spares_earlier_output(
    arguments, message, table, tmp_path, capsys
):
    earlier = tmp_path / "bernoulli_regret.csv"
    earlier.write_text("earlier")
    command, *rest = (word.format(file=table, examples=EXAMPLES) for word in arguments.split())
    assert main([command, "--quiet", "--out", str(tmp_path), *rest]) == 2
    output = capsys.readouterr()
    assert message in output.err and output.err.count("\n") == 1 and not output.out
    assert earlier.read_text() == "earlier"


@pytest.mark.long
def test_the_demo_meets_the_references(tmp_path):
    found = result("demo", "--out", tmp_path)["policies"]
    for study, references in (("bernoulli", BERNOULLI), ("dose", DOSE)):
        for name, (regret, *_) in references.items():
            assert_regret(found[f"{study}/{name}"], *regret)
    assert_regret(found["compare/smc"], 240, 4)
    committed = {file.name for file in (EXAMPLES.parents[1] / "figures").iterdir()}
    shown = {name for page in PAGES for name in re.findall(r"figures/([\w.]+)", page.read_text())}
    assert committed == shown
    drawn_by_a_script = {"scorecard.png"}  # scripts/standard_card.py
    assert shown - {file.name for file in tmp_path.iterdir()} == drawn_by_a_script
    assert_regret(found["dose/ordinal-greedy"], 13.7, 0.3)


@pytest.mark.long
@pytest.mark.parametrize(
    "more",
    [
        ["dose", "--policies", "pharmacogenetic,thompson,ordinal"],
        ["dose", "--inference", "nuts", "--policies", "ucb", "--x64"],
        ["compare"],
    ],
)
def test_commands_on_real_patients(more, tmp_path):
    found = result(
        *more, "--data", data_file("warfarin.csv"), "--seeds", 2, "--steps", 400, "--out", tmp_path
    )
    assert all(policy["reward"]["mean"] > 0.45 for policy in found["policies"].values())


@pytest.mark.long
def test_shuttle(tmp_path):
    found = result(
        "table",
        data_file("shuttle.trn"),
        "--label",
        "-1",
        "--policies",
        "fixed,thompson",
        "--out",
        tmp_path,
    )
    fixed, thompson = (policy["reward"] for policy in found["policies"].values())
    assert fixed["mean"] == pytest.approx(34108 / 43500) and thompson["lower"] > fixed["mean"]


@pytest.mark.long
def test_the_thompson_log_is_too_small_to_rank_policies(tmp_path):
    columns = ["--arm", "item_id", "--reward", "click", "--propensity", "propensity_score"]
    done = run_cli("replay", data_file("obd_bts_men.csv"), *columns, "--out", tmp_path)
    assert "too small to rank policies" in done.stdout, done.stderr
