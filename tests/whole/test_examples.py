"""The examples and the documentation's code run, with public names only."""

import importlib
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import assert_mean, data_file, long, thompson
from jax._src.clusters import ClusterEnv
from pages import PAGES, PYTHON, README, ROOT, blocks

import pp_bandits as pb
from pp_bandits.cli import main

NUMBER = r"-?\d+(?:\.\d+)?"
SHELL_LINES = [
    shlex.join(words)
    for page in PAGES
    for _, text in blocks(page, "sh")
    for line in text.replace("\\\n", "").splitlines()
    if (words := shlex.split(line, comments=True))
]
COMMANDS = [line for line in SHELL_LINES if line.startswith("pp-bandits ")]
SINGLE_TESTS = [line for line in SHELL_LINES if re.match(r"scripts/run pytest .*::", line)]
NOT_RUN_HERE = {
    "scripts/run pp-bandits demo": "tests/cli/test_commands.py runs it",
    "scripts/run mkdocs build": "tests/whole/test_api.py runs it",
    "scripts/run pytest -n 2": "it is this suite",
    "pip install": "tests/whole/test_install.py installs the package, without its extras",
    "python scripts/benchmark": "it needs an idle machine",
    "srun": "it needs Slurm",
}


@pytest.mark.parametrize(
    "name",
    ["rule", "policy", *long("model", "environment", "inference")],
)
def test_example(name):
    path = ROOT / "scripts" / "examples" / f"own_{name}.py"
    assert not re.search(r"from pp_bandits|\._[a-z]", path.read_text())
    assert set(re.findall(r"\bpb\.(\w+)", path.read_text())) <= set(pb.__all__)
    made = runpy.run_path(str(path), run_name="__main__")
    if name == "inference":
        assert made["shifts"]["Resampled"] < made["shifts"]["Laplace"] / 2
    else:
        gap = pb.metrics.paired_regret(made["runs"], baseline="uniform").isel(policy=0)
        assert gap["mean"] < -4 * gap["se"]


@pytest.fixture
def examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "examples")
    return importlib.import_module


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*prior conflicts")
@pytest.mark.parametrize("name", ["neural_langevin", "neural_linear"])
def test_a_neural_example_is_short_and_learns(name, examples):
    text = (ROOT / "scripts" / "examples" / f"{name}.py").read_text()
    assert text.count("\n") < 100 and not re.search(r"from pp_bandits|\._[a-z]", text)
    # No line parts the labels, so a logistic policy is right about half of the time.
    x = np.column_stack([np.ones(1000), np.random.default_rng(0).normal(size=(1000, 2))])
    env = pb.envs.Labelled(x, (x[:, 1] * x[:, 2] > 0).astype(int))
    runs = pb.simulate(env, {"p": examples(name).policy_for(env)}, steps=1000, seeds=2)
    assert pb.metrics.reward(runs, edges=[500, 1000])["mean"] > 0.8


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*prior conflicts")
def test_a_network_beats_the_logistic_policies(examples):
    def regret(env, policy, steps):
        runs = pb.simulate(env, {"p": policy}, steps=steps, seeds=6, record_every=steps)
        return pb.metrics.regret(runs)

    network, dose = examples("neural_langevin").policy_for, pb.envs.Dose()
    shuttle = pb.tables.read_labelled(data_file("shuttle.trn"), label=-1)
    logistic = regret(shuttle, thompson(pb.models.Logistic(7, shuttle.n_features)), 10_000)
    assert regret(shuttle, network(shuttle), 10_000)["upper"] < logistic["lower"] / 2
    assert regret(dose, network(dose), 5000)["upper"] < 178


@pytest.mark.slow
def test_the_wheel_pays_outside_its_radius(examples):
    policies = {"safe": pb.policies.Fixed(0), "second": pb.policies.Fixed(2)}
    runs = pb.simulate(examples("wheel").Wheel(delta=0.7), policies, steps=200, seeds=64)
    assert_mean(runs["regret"].sel(policy="safe", step=200), 200 * (1 - 0.7**2) * 48.8)
    x, pays = runs["x"].values, runs["reward"].sel(policy="second").values > 2
    assert (
        pays == ((x[..., 1] < 0) & (x[..., 2] > 0) & (np.hypot(x[..., 1], x[..., 2]) > 0.7))
    ).all()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::pp_bandits.HealthWarning")
def test_the_blackjax_example_finds_its_sampler_nearer_than_laplace():
    runs = runpy.run_path(str(ROOT / "scripts" / "examples" / "blackjax_sampler.py"))["runs"]
    changed = pb.metrics.over_seeds(runs["disagreement"].sel(checkpoint=500))
    assert changed["upper"].sel(policy="mala") < changed["lower"].sel(policy="laplace")


@pytest.mark.long
@pytest.mark.parametrize("name", ["trial", "recommender", "drift"])
def test_a_real_experiment_takes_fifteen_lines(name):
    path = ROOT / "scripts" / "examples" / f"{name}.py"
    assert len([line for line in path.read_text().splitlines() if line.strip()]) <= 15
    made = SimpleNamespace(**runpy.run_path(str(path)))
    if name == "trial":
        assert_mean(made.runs["winner"] >= 0, 0.6650, 0.0033)
    elif name == "recommender":
        assert np.mean(made.clicks) > 0.8
    else:
        final = made.runs["regret"].isel(step=-1)
        assert_mean(final.sel(policy="plain"), 314.3, 0.8)
        assert_mean(final.sel(policy="forgetful"), 137.99, 0.25)


def cell(table, row, column):
    mean, se = table.loc[row, column].split(" ± ")
    return float(mean), float(se)


def readme(made):
    extra, se = cell(made.table, "laplace", "extra regret")
    assert extra > 2 * se and Path("regret.pdf").exists()
    shifts = {name: cell(made.table, name, "worst shift at 1000")[0] for name in made.table.index}
    assert shifts["smc"] < 0.15 and shifts["laplace"] > 0.3
    assert r"\begin{tabular}" in (text := Path("table.tex").read_text())
    assert f"laplace & {made.table.loc['laplace', 'regret']} & " in text


def paper(made):
    assert sum(text.count("\n") for _, text in blocks(ROOT / "docs" / "paper.md", *PYTHON)) < 40
    plain, forced = (made.regret.sel(policy=name) for name in ("plain", "forced"))
    assert (plain["lower"].sel(sd=[0.1, 3]) > 3 * plain["upper"].sel(sd=1)).all()
    assert forced["upper"].sel(sd=0.1) < plain["lower"].sel(sd=0.1) / 2
    assert forced["upper"].sel(sd=3) > plain["lower"].sel(sd=3)
    assert all(Path(name).exists() for name in ("widths.tex", "widths.pdf", "too_narrow.pdf"))


def tutorial(made):
    assert not made.swept["failed_fits"].any() and not made.swept["poor_fits"].any()
    assert made.report["verdict"].sel({"method": "laplace"}).values.tolist() == ["not trusted"] * 2
    assert made.report["pulls"].sel(checkpoint=300).values.argmin() == 2
    assert made.nuts["posterior"]["w"].shape == (4, 1000, 2, 3, 2)
    assert pb.load("prior_scale.nc").equals(made.swept)
    assert Path("prior_scale.pdf").exists() and Path("prior_scale.png").exists()


def compare(made):
    assert "not trusted" in made.report["verdict"].values
    shifts = made.errors.sel(quantity="worst shift", checkpoint=200)
    assert shifts["upper"].sel(policy="smc") < shifts["lower"].sel(policy="laplace")
    smc = made.coverage.sel(policy="smc")
    assert abs(smc["mean"] - 0.9) < 4 * smc["se"]
    assert all(Path(name).exists() for name in ("ranks.pdf", "table.csv", "runs.nc"))


def data(made):
    assert pb.metrics.reward(made.runs)["lower"] > 0.65
    assert made.agent.log.sizes["step"] == 100
    assert made.agent.choose([[1, 3, 0], [1, -3, 0]]).arm.tolist() == [0, 1]
    first = made.found.sel(policy="first", estimator="snips")
    assert abs(first["value"] - 0.5) < 4 * first["se"]
    assert made.found["lower"].sel(policy="thompson", estimator="replay") > 0.6


def extending(made):
    runs = pb.simulate(made.env, {"optimistic": made.optimistic}, steps=500, seeds=32)
    assert pb.metrics.best_arm_share(runs, edges=[400, 500])["lower"] > 0.7
    for fit in (made.mine, made.sampled):
        # Two successes in six, and four in six, on Beta(1, 1) priors.
        means = fit["posterior"]["p"].mean(["chain", "draw"]).values.ravel()
        assert means == pytest.approx([3 / 8, 5 / 8], abs=0.025)
    uniform_regret = 64 * 0.15
    assert pb.metrics.regret(made.runs)["mean"] < uniform_regret
    assert not made.runs["too_few_particles"].any()
    assert (made.counted["pulls_so_far"].sum("arm_name") == np.arange(50)).all()


def recommender(made):
    assert np.mean(made.clicks) > 0.8 and made.agent.log.sizes["step"] == 300
    assert made.larger.choose(arm_x=made.catalogue).probs[49] > 0.99


def figures(made):
    assert len(made.right.collections) == 2 and not made.left.collections
    assert Path("two_panels.pdf").exists() and "extra regret" in Path("regret.tex").read_text()


def sweeps(made):
    assert made.so_far.identical(made.swept) and Path("regret_by_scale.pdf").exists()
    assert (made.regret["mean"].sel(scale=0.03) != made.regret["mean"].sel(scale=3)).all()
    assert pb.load("runs.nc").equals(made.runs) and pb.load("batches").equals(made.runs)
    assert pb.metrics.best_arm_share(made.runs)["lower"] > 0.9


def trials(made):
    steady, drifting = (cell(made.joined, (rise, "late"), "success of high") for rise in (0, 0.1))
    assert drifting[0] - steady[0] > 4 * np.hypot(steady[1], drifting[1])
    assert "success of high" in Path("protocol.tex").read_text()
    assert abs(made.tuned["rate"] - 0.05) < 4 * 2**0.5 * made.tuned["se"]
    assert made.agent.winner == 2 and Path("design.pdf").exists()
    assert made.lead["difference_lower"] < 0.2 < made.lead["difference_upper"]
    assert ((made.arms["lower"] < made.cure_rates) & (made.arms["upper"] > made.cure_rates)).all()


def assert_shows(shown, printed):
    """The same words, and numbers as near as another JAX version's runs and draws would be."""
    assert re.sub(NUMBER, "#", shown).split() == re.sub(NUMBER, "#", printed).split(), printed
    ours, theirs = ([float(each) for each in re.findall(NUMBER, text)] for text in (shown, printed))
    assert theirs == pytest.approx(ours, rel=0.2, abs=0.08), printed


def test_a_wrong_output_would_be_noticed():
    assert_shows("regret  33.6", "regret 34.1\n")
    for printed in ("regret 50.0", "reward 33.6", "regret"):
        with pytest.raises(AssertionError):
            assert_shows("regret 33.6", printed)


@pytest.fixture
def coordinators(monkeypatch):
    """A Slurm job that opens no socket. Lists where each coordinator is sought and would listen."""
    found = []
    job = {
        "JOB_ID": "70001",
        "STEP_NODELIST": "n[07-08]",
        "NTASKS": "2",
        "PROCID": "0",
        "LOCALID": "0",
    }
    environment = {f"SLURM_{name}": value for name, value in job.items()}
    monkeypatch.setattr(os, "environ", {**os.environ, **environment, "SLURMD_NODENAME": "n07"})

    def initialize(coordinator_bind_address=None, **_):
        detected = ClusterEnv.auto_detect_unset_distributed_params(*[None] * 4, "slurm", None)
        found.append((detected[0], coordinator_bind_address))

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    return found


def test_the_clusters_coordinator_listens_only_where_it_is_sought(coordinators):
    (script,) = (t for _, t in blocks(ROOT / "docs" / "sweeps.md", *PYTHON) if "distributed" in t)
    exec(script.partition("import pp_bandits")[0], {})
    ((sought, bound),) = coordinators
    assert bound == sought and bound.startswith("n07:")


@pytest.mark.usefixtures("coordinators")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page,
            id=page.name,
            marks=pytest.mark.slow if page.stem in ("README", "tutorial") else pytest.mark.long,
        )
        for page in PAGES
        if blocks(page, *PYTHON)
    ],
)
def test_documentation(page, tmp_path, monkeypatch, capsys):
    """Each page's code runs, and the function named after the page checks what it found."""
    monkeypatch.chdir(tmp_path)
    globals()[page.stem.lower()](run_blocks(blocks(page, *PYTHON, "text"), capsys))


def run_blocks(found, capsys, check=assert_shows):
    made = {"__name__": "__main__"}
    for kind, text in found:
        printed = capsys.readouterr().out
        if kind == "text":
            check(text, printed)
        else:
            # The script for a cluster runs here as one process, on a thousandth of its seeds.
            exec(text.replace("seeds=1_000_000", "seeds=1_000"), made)
    return SimpleNamespace(**made)


RELEASE = "eb66269"
RELEASED_PAGES = "compare data extending figures recommender sweeps trials tutorial"
RELEASED_SCRIPTS = (
    "blackjax_sampler drift neural_langevin neural_linear own_environment own_inference own_model "
    "own_policy own_rule recommender trial wheel"
)
RELEASED = [
    "README.md",
    *(f"docs/{name}.md" for name in RELEASED_PAGES.split()),
    *(f"scripts/examples/{name}.py" for name in RELEASED_SCRIPTS.split()),
]


# As the changelog gives them.
UPGRADE_STEPS = {"docs/trials.md": {'control="usual"': 'control="usual", promote=True'}}


def assert_starts_as_shown(shown, printed):
    """A table may gain rows, after those that it had."""
    assert_shows(shown, "\n".join(printed.splitlines()[: len(shown.splitlines())]))


@pytest.mark.long
@pytest.mark.usefixtures("coordinators", "examples")
@pytest.mark.parametrize("name", RELEASED)
def test_a_program_from_the_releases_docs_still_runs(name, tmp_path, monkeypatch, capsys):
    shown = subprocess.run(["git", "show", f"{RELEASE}:{name}"], cwd=ROOT, capture_output=True)
    if shown.returncode:
        pytest.skip("needs the project's git history")
    (page := tmp_path / Path(name).name).write_bytes(shown.stdout)
    monkeypatch.setattr(sys, "argv", [name])
    monkeypatch.chdir(tmp_path)
    for before, after in UPGRADE_STEPS.get(name, {}).items():
        assert before in page.read_text()
        page.write_text(page.read_text().replace(before, after))
    found = blocks(page, *PYTHON, "text") or [("python", page.read_text())]
    run_blocks(found, capsys, check=assert_starts_as_shown)


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    """The files that the commands name. In each, a learner can earn well over a half."""
    monkeypatch.chdir(tmp_path)
    rng, n = np.random.default_rng(0), 1000
    light, soil, arm = rng.normal(size=n), rng.choice(["clay", "sand"], n), rng.integers(3, size=n)
    level, outcomes = np.digitize(light, [-0.4, 0.4]), rng.random((n, 3)) < [0.1, 0.2, 0.8]
    won, size = outcomes[np.arange(n), arm].astype(int), np.array(["small", "medium", "large"])
    tables = {
        "plants.csv": {"light": light, "soil": soil, "size": size[level]},
        "ads.csv": dict(zip(["red", "green", "blue"], outcomes.T.astype(int), strict=True)),
        "trial.csv": {"treatment": arm + 1, "cured": won},
        "log.csv": {"item": arm + 1, "click": won, "stars": rng.integers(1, 4, n) + 2 * (arm == 2)}
        | {"p": 1 / 3, "age": 40 + 10 * light, "device": rng.choice(["phone", "desktop"], n)},
    }
    for name, columns in tables.items():
        pd.DataFrame(columns).to_csv(name, index=False)
    np.savetxt("shuttle.trn", np.column_stack([light, rng.normal(size=n), level + 1]), "%g")
    Path("mine.py").write_text(
        "import pp_bandits as pb\n\n\n"
        "def model(x, arm, reward=None):\n"
        "    pb.models.Logistic(3, x.shape[1])(x, arm, reward)\n\n\n"
        "method = pb.Scaled(pb.Laplace(), sd=0.3)\n"
    )


@pytest.mark.long
@pytest.mark.usefixtures("users_files")
@pytest.mark.parametrize("line", COMMANDS)
def test_command(line, capsys):
    """Each command in the docs runs, on fewer seeds and steps, and finds what its files hold."""
    command, *words = shlex.split(line)[1:]
    if "warfarin.csv" in words:
        shutil.copy(data_file("warfarin.csv"), ".")
    smaller = {
        "trial": "--seeds 500",
        "estimate": "",
        "scorecard": "--problems rare --seeds 8 --judged 8",
        "compare": "" if "--log" in words else "--seeds 2 --steps 60",
        "table": "--seeds 4 --policies thompson",
    }.get(command, "--seeds 4")
    assert main([command, *words, *smaller.split(), "--json", "--quiet"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert list(Path("results").glob("*.png"))
    if "--calibrate" in words:
        assert abs(found["calibration"]["rate"] - 0.05) < 4 * (2 * 0.05 * 0.95 / 500) ** 0.5
    elif command == "trial":
        winner = found["trial"]["winner"]
        assert abs(winner["mean"] - 0.665) < 4 * winner["se"]
    elif command == "scorecard":
        assert any(row["caught"] for row in found["scorecard"])
    elif command == "estimate":
        assert found["leader"] == "3" and found["leads"]["1"]["lower"] > 0
    elif command == "compare":
        assert 0 < max(found["comparison"]["worst_mean_shift"]) < 1
    else:
        assert found["policies"]["thompson"]["reward"]["mean"] > 0.55


@pytest.mark.long
@pytest.mark.parametrize("line", SINGLE_TESTS)
def test_a_command_for_one_test_selects_one(line):
    command = [sys.executable, "-m", *shlex.split(line)[1:], "--collect-only"]
    assert "1 test collected" in subprocess.check_output(command, cwd=ROOT, text=True)


def test_no_code_block_escapes_the_tests():
    assert {kind for page in PAGES for kind, _ in blocks(page)} <= {*PYTHON, "sh", "text"}
    assert len(blocks(README, *PYTHON)) == 1 and COMMANDS and SINGLE_TESTS
    for line in set(SHELL_LINES) - {*COMMANDS, *SINGLE_TESTS}:
        assert line.startswith(tuple(NOT_RUN_HERE))


def test_every_link_in_the_docs_leads_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in slugs, f"{page.name}: {file}#{anchor}"
