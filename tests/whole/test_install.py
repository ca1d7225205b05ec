"""The package works outside the checkout, when installed from a wheel or from a git URL."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from pages import README, ROOT, blocks

from tests.whole.test_examples import readme

pytestmark = pytest.mark.long
KEEP_RESULTS = """
table.to_csv("table.csv")
print(pb.__file__)
"""


def pip(*args):
    subprocess.run([sys.executable, "-m", "pip", *map(str, args), "--no-deps", "-q"], check=True)


def wheel(folder):
    pip("wheel", ROOT, "--wheel-dir", folder)
    (built,) = folder.glob("*.whl")
    return built


def git_url(folder):
    """It installs the last commit, and so misses any edits since."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


def install(source, folder):
    """The folder that it is installed in, and a function that runs Python with it."""
    installed = folder / "installed"
    pip("install", source(folder), "--target", installed)

    def run(*args):
        env = os.environ | {"PYTHONPATH": str(installed)}
        return subprocess.check_output([sys.executable, *args], cwd=folder, env=env, text=True)

    return installed, run


def test_a_method_in_a_file_elsewhere_is_scored_from_a_wheel(tmp_path):
    installed, run = install(wheel, tmp_path)
    shutil.copy(ROOT / "scripts" / "examples" / "diagonal_laplace.py", tmp_path / "mine.py")
    flags = "--method mine.py:DiagonalLaplace --problems correlated --seeds 8 --judged 8"
    run(installed / "bin" / "pp-bandits", "scorecard", *flags.split())
    rows = pd.read_csv(tmp_path / "results" / "scorecard.csv").set_index(["method", "quantity"])
    assert rows.loc[("DiagonalLaplace", "width error"), "caught"]


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_readme_and_the_demo_run_from_an_installed_copy(source, tmp_path, monkeypatch):
    installed, run = install(source, tmp_path)
    assert (installed / "pp_bandits" / "py.typed").exists()
    ((_, example),) = blocks(README, "python")
    assert Path(run("-c", example + KEEP_RESULTS).splitlines()[-1]).is_relative_to(installed)
    monkeypatch.chdir(tmp_path)
    readme(SimpleNamespace(table=pd.read_csv("table.csv", index_col="policy")))
    assert "ordinal-greedy has less regret" in run(installed / "bin" / "pp-bandits", "demo")
    assert Path("results/compare_rare.png").exists()
    version = run(installed / "bin" / "pp-bandits", "--version")
    assert version.strip() == metadata.version("pp-bandits")
