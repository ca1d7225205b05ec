"""The package's names are imported on first use."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import pp_bandits as pb


def test_importing_the_package_or_the_command_loads_no_heavy_library():
    code = "import sys, pp_bandits.cli; print(*{'jax', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_type_checkers_and_dir_see_the_names_that_python_does():
    lines = ast.parse(Path(pb.__file__).with_suffix(".pyi").read_text()).body
    homes = {
        n.asname: f"pp_bandits.{each.module or ''}".strip(".") for each in lines for n in each.names
    }
    assert sorted(homes) == sorted(pb.__all__) and set(homes) <= set(dir(pb))
    for name, home in homes.items():
        assert getattr(pb, name) is getattr(sys.modules[home], name)
    with pytest.raises(AttributeError, match="attribute simulat"):
        _ = pb.simulat
