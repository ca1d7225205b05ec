"""The examples and the documentation's Python run, with public names only."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_mean, long, slow

import pp_bandits as pb

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python\n" in page.read_text()
]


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


def readme(made):
    assert_mean(made.runs["regret"].sel(policy="ts", step=5000), 246.8, 1.3)
    shift = abs(pb.compare(made.laplace, reference=made.nuts)["mean_shift"]).max("parameter")
    assert ((shift > 0.1) & (shift < 0.8)).all()


def compare(made):
    assert "not trusted" in made.report["verdict"].values


def data(made):
    assert pb.metrics.reward(made.runs)["lower"] > 0.65
    assert made.agent.log.sizes["step"] == 100
    assert made.agent.choose([[1, 3, 0], [1, -3, 0]]).arm.tolist() == [0, 1]


def extending(made):
    assert pb.metrics.best_arm_share(made.runs, edges=[400, 500])["lower"] > 0.7
    assert (made.counted["pulls_so_far"].sum("arm_name") == np.arange(50)).all()


def replay(made):
    first = made.found.sel(policy="first", estimator="snips")
    assert abs(first["value"] - 0.5) < 4 * first["se"]
    assert made.found["lower"].sel(policy="thompson", estimator="replay") > 0.6


def rounds(made):
    assert np.mean(made.clicks) > 0.8
    assert made.larger.choose(arm_x=np.vstack([np.zeros((49, 3)), made.taste])).prob > 0.99


def sweeps(made):
    assert made.so_far.identical(made.runs) and Path("regret_by_scale.pdf").exists()
    assert (made.regret["mean"].sel(scale=0.03) != made.regret["mean"].sel(scale=3)).all()


def trials(made):
    assert_mean(made.runs["size"], 1496.9, 3.8)
    assert (made.found["lower"] < [0.25, 0.25, 0.32]).all() and (made.found["upper"] > 0.25).all()


@pytest.mark.parametrize("page", [*slow(PAGES[0]), *long(*PAGES[1:])], ids=lambda page: page.name)
def test_documentation(page, tmp_path, monkeypatch):
    """Each page's code runs, and the function named after the page checks what it found."""
    monkeypatch.chdir(tmp_path)
    made = {"__name__": "page"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), made)
    globals()[page.stem.lower()](SimpleNamespace(**made))


def test_every_link_in_the_docs_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in slugs, f"{page.name}: {file}#{anchor}"
