"""The package works outside the checkout, when installed from a wheel or from a git URL."""

import os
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
table.to_csv("table.csv", index=False)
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


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_readme_and_the_demo_run_from_an_installed_copy(source, tmp_path, monkeypatch):
    installed = tmp_path / "installed"
    pip("install", source(tmp_path), "--target", installed)
    assert (installed / "pp_bandits" / "py.typed").exists()

    def run(*args):
        env = os.environ | {"PYTHONPATH": str(installed)}
        return subprocess.check_output([sys.executable, *args], cwd=tmp_path, env=env, text=True)

    ((_, example),) = blocks(README, "python")
    assert Path(run("-c", example + KEEP_RESULTS).splitlines()[-1]).is_relative_to(installed)
    monkeypatch.chdir(tmp_path)
    readme(SimpleNamespace(table=pd.read_csv("table.csv")))
    assert "ordinal-greedy has less regret" in run(installed / "bin" / "pp-bandits", "demo")
    assert Path("results/compare_rare.png").exists()
    version = run(installed / "bin" / "pp-bandits", "--version")
    assert version.strip() == metadata.version("pp-bandits")
