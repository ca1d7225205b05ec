"""Compiled code is kept between scripts, and never stands for another program."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from pp_bandits.core import cache_folder
from pp_bandits.internals import cache
from pp_bandits.internals.compiling import machine_code

pytestmark = pytest.mark.every_python


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_folder.platformdirs, "user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr(cache, "_is_wanted", lambda: True)
    # JAX's own cache, which the tests share, would answer first. It reads this setting only once.
    with jax._src.config.enable_compilation_cache(False):
        compilation_cache.reset_cache()
        yield tmp_path
    compilation_cache.reset_cache()


def result(function, *arguments):
    lowered = jax.jit(function).trace(*arguments).lower()
    return machine_code(lowered, jax.devices("cpu")[0], fuse=False)(*arguments)


def test_programs_that_differ_only_outside_the_compilers_sight_are_told_apart(folder):
    for _ in range(2):
        assert result(lambda a, b: a + 1, 1.0, 5.0) == 2
        assert result(lambda a, b: b + 1, 1.0, 5.0) == 6
        assert result(lambda a, b: {"b": b + 1}, 1.0, 5.0) == {"b": 6}
        for table in np.arange(5000.0), -np.arange(5000.0):
            assert result(lambda at, table=table: jnp.asarray(table)[at], 4321) == table[4321]
    assert len(list(folder.iterdir())) >= 3


def test_a_program_that_calls_back_is_not_kept(folder):
    for answer in np.float32([1, 2]):
        assert result(lambda a, n=answer: jax.pure_callback(lambda _: n, a, a), 0.0) == answer
    assert not list(folder.iterdir())


@pytest.mark.parametrize("damage", [b"", b"not machine code"])
def test_an_entry_that_does_not_load_is_replaced(damage, folder):
    result(lambda a: a + 7, 1.0)
    (entry,) = folder.iterdir()
    cache_folder.write(entry.name, damage)
    assert result(lambda a: a + 7, 1.0) == 8
    assert cache_folder.read(entry.name) != damage


SCRIPT = """
import json, jax, pp_bandits as pb
before = dict(jax.config.values)
"""
STUDY = """
policy = pb.Bayes(pb.models.Logistic(3, 6), pb.Laplace(), pb.rules.Thompson(), refit_every=10)
runs = pb.simulate(pb.envs.Dose(), {"ts": policy}, steps=200, seeds=4)
agent = pb.Agent(pb.policies.UCB1(), n_arms=2, seed=0)
agent.update(None, 0, 1.0)
found = [*runs["regret"].values[0, :, -1].tolist(), agent.choose().arm]
"""
TINY_STUDY = """
runs = pb.simulate(pb.envs.Bernoulli([0, 1]), {"p": pb.policies.Fixed(0)}, steps=3, seeds=1)
found = runs["regret"].values.max().item()
"""
REPORT = """
assert jax.config.values == before
print(json.dumps(found))
"""


def run(study, folder, **variables):
    env = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    env |= {"XDG_CACHE_HOME": str(folder), **variables}
    command = [sys.executable, "-c", SCRIPT + study + REPORT]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr
    return json.loads(done.stdout)


def test_a_second_run_of_a_script_compiles_none_of_its_loops_and_finds_the_same(tmp_path):
    def written():
        return {file.name: file.stat().st_ino for file in (tmp_path / "pp-bandits").iterdir()}

    first, entries = run(STUDY, tmp_path), written()
    assert len(entries) >= 4
    assert (run(STUDY, tmp_path), written()) == (first, entries)


@pytest.mark.parametrize(
    "setting",
    ["PP_BANDITS_CACHE=0", "JAX_ENABLE_COMPILATION_CACHE=false", "JAX_COMPILATION_CACHE_DIR={}"],
)
def test_the_switch_and_the_users_own_settings_win(setting, tmp_path):
    name, value = setting.format(tmp_path / "theirs").split("=")
    assert run(TINY_STUDY, tmp_path / "ours", **{name: value}) == 3
    assert not (tmp_path / "ours").exists()
