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
    tree = ast.parse(Path(pb.__file__).read_text())
    (typed,) = (node for node in tree.body if isinstance(node, ast.If))
    homes = {name.asname: line.module for line in typed.body for name in line.names}
    assert sorted(homes) == pb.__all__ and set(homes) <= set(dir(pb))
    for name, home in homes.items():
        assert getattr(pb, name) is getattr(sys.modules[home], name)
    with pytest.raises(AttributeError, match="no attribute 'simulat'"):
        _ = pb.simulat
