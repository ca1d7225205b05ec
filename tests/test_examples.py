"""The examples and the documentation's Python run, with public names only."""

import re
import runpy
from pathlib import Path

import pytest
from helpers import slow

import pp_bandits as pb

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python\n" in page.read_text()
]


@pytest.mark.parametrize(
    "name",
    ["rule", "policy", *slow("model", "environment", "inference")],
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


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(p, id=p.name, marks=() if p.name == "README.md" else pytest.mark.slow)
        for p in PAGES
    ],
)
def test_documentation(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(
        "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)),
        {"__name__": "page"},
    )
    assert capsys.readouterr().out
