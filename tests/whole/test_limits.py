"""Requests that are huge or endless are refused at once, and the extras are as documented."""

import itertools
import re
import sys
import tomllib
from importlib import metadata

import pytest
from pages import ROOT

import pp_bandits as pb
from pp_bandits.cli import main
from pp_bandits.core import validate
from tests.whole.test_mishaps import python

ENV = pb.envs.Bernoulli([0.2, 0.4])
FIXED = {"p": pb.policies.Fixed(0)}
BAYES = pb.Bayes(pb.models.BetaBernoulli(2), pb.Conjugate(), pb.rules.Thompson())
LOG = pb.as_log(arm=[0, 1], reward=[1, 0], prob=0.5, n_arms=2)
TAKERS = {
    "looks": lambda many: pb.Trial(BAYES, looks=many),
    "superiority": lambda many: pb.Trial(BAYES, looks=[9], superiority=many),
    "margins": lambda many: pb.Trial(BAYES, looks=[9], equivalence=(many, 0.9)),
    "seeds": lambda many: pb.simulate(ENV, FIXED, steps=5, seeds=many),
    "replays": lambda many: pb.replay(LOG, FIXED, seeds=many),
    "grid": lambda many: pb.sweep(lambda c: (ENV, FIXED), {"c": many}, steps=5, seeds=1),
    "names": lambda many: pb.as_log(arm=[0], reward=[0], n_arms=2, arm_names=many),
    "features": lambda many: pb.Agent(BAYES, n_arms=2, feature_names=many),
}


@pytest.mark.parametrize("taker", TAKERS)
def test_a_huge_or_endless_list_is_refused(taker):
    for many in (range(1, 10**9), range(1, 10**30), itertools.count(1)):
        with pytest.raises(ValueError, match="at most"):
            TAKERS[taker](many)


def test_huge_counts_and_ranges_of_numbers_are_refused():
    with pytest.raises(ValueError, match="number of arms"):
        pb.as_log(arm=[0], reward=[0], n_arms=10**9)
    with pytest.raises(ValueError, match="at most"):
        pb.estimate(LOG, bounds=range(10**9))


@pytest.mark.parametrize("seeds", [range(3), range(9, 2, -3), range(2**32 - 1, 0, -(2**31))])
def test_a_range_of_seeds_is_its_list(seeds):
    assert validate.seed_list(seeds).tolist() == list(seeds)


@pytest.mark.parametrize("flags", ["--looks 1:1000000000:1", "--seeds 4000000000"])
def test_the_command_refuses_them_too(flags, tmp_path, capsys):
    assert main(["trial", "--means", ".2,.3", "--out", str(tmp_path), *flags.split()]) == 2
    assert "100,000" in capsys.readouterr().err


UNDER_A_LIMIT = """
import resource, sys, jax, psutil, pp_bandits as pb
from pp_bandits.execute.resources import free_bytes
env, policies = pb.envs.Bernoulli([0.2, 0.4]), {"p": pb.policies.Fixed(0)}
pb.simulate(env, policies, steps=5, seeds=2)
for kind, field in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
    before = resource.getrlimit(kind)
    used = getattr(psutil.Process().memory_info(), field)
    resource.setrlimit(kind, (used + 3 * 10**8, before[1]))
    assert 2 * 10**8 < free_bytes() < 4 * 10**8
    for seeds in (20_000, 10**8):
        try:
            pb.simulate(env, policies, steps=1000, seeds=seeds)
        except ValueError as error:
            print(error)
    resource.setrlimit(kind, before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")
def test_the_memory_guard_respects_ulimit():
    done = python(UNDER_A_LIMIT)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("GB is free") == done.stdout.count("would not fit") == 2


def test_every_extra_that_is_named_exists_and_is_what_it_says():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    text = " ".join(" ".join(page.read_text().split()) for page in pages)
    named = re.findall(r"(?:['\" ]\.|pp.bandits|`)\[([a-z][a-z0-9,]{2,})\]['\"` ]", text)
    # Shapes are written in brackets too.
    named = [each for each in named if f".[{each}]" in text or "cuda" in each]
    named = {*",".join(named).split(","), *re.findall(r"extras? `(\w+)`", text)}
    assert {"cuda", "cuda12", "cuda13", "peers"} <= named <= set(extras)
    (usual,) = set(
        re.findall(r"`\[cuda\]` ha(?:s|ve) CUDA (\d+)", (ROOT / "README.md").read_text())
    )
    for name in filter(lambda name: name.startswith("cuda"), extras):
        of_jax = f"cuda{usual}" if name == "cuda" else name
        assert extras[name] == [f"jax[{of_jax}]"]
        assert of_jax in metadata.metadata("jax").get_all("Provides-Extra")
