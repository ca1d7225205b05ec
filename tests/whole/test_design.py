"""What holds the design: one-way imports, public contracts, and one schedule for all runners."""

import ast
import graphlib
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import pp_bandits as pb

PACKAGE = Path(pb.__file__).parent
# The public modules that only gather names stand just above what they gather.
LAYERS = [
    "core",
    "internals",
    "kernels",
    "gaussian",
    "model",
    "models",
    "inference",
    "posteriors",
    "units",
    "decide",
    "rules",
    "policies",
    "io",
    "envs",
    "problems",
    "tables",
    "execute",
    "analyse",
    "metrics",
    "run",
    "plots",
    "__init__",
    "cli",
    "__main__",
]


def imports():
    files = {
        ".".join(f.relative_to(PACKAGE).with_suffix("").parts): f for f in PACKAGE.rglob("*.py")
    }

    def module(name):
        own = name.removeprefix("pp_bandits").lstrip(".")
        return next((m for m in (own, f"{own}.__init__".lstrip(".")) if m in files), None)

    def named(node):
        if isinstance(node, ast.Import):
            return [module(a.name) for a in node.names if a.name.startswith("pp_bandits")]
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pp_bandits"):
            return [module(f"{node.module}.{a.name}") or module(node.module) for a in node.names]
        return []

    return {
        name: {each for node in ast.walk(ast.parse(file.read_text())) for each in named(node)}
        for name, file in files.items()
    }


def test_imports_point_one_way_with_no_cycle():
    graph = imports()
    assert "core.contracts" in graph["decide.bayes"]
    for name, used in graph.items():
        for other in used:
            layers = (LAYERS.index(each.split(".")[0]) for each in (other, name))
            assert next(layers) <= next(layers), f"{name} imports {other}"
    graphlib.TopologicalSorter(graph).prepare()


def test_the_tests_mirror_the_source():
    tests = Path(__file__).parents[1]
    files = [file for file in tests.rglob("test_*.py") if file.parent.name != "whole"]
    modules = [str(file.relative_to(tests)).replace("test_", "") for file in files]
    assert modules and not [module for module in modules if not (PACKAGE / module).exists()]


INSIDES = re.compile(
    r"jax\._src|jax\.extend|jax\.interpreters|jaxlib\.|from jax import .*\b(extend|interpreters)"
    r"|_jaxpr|\.jaxpr|compiler_ir|compiler_options|[\"']xla_"
)


def test_only_one_folder_touches_jaxs_insides():
    files = [file for file in PACKAGE.rglob("*.py") if INSIDES.search(file.read_text())]
    assert {file.parent.name for file in files} == {"internals"}, files


def test_only_clusters_and_the_caches_need_jaxs_private_modules():
    files = [PACKAGE / "internals" / name for name in ("cache.py", "coordinator.py", "epochs.py")]
    assert sorted(each for each in PACKAGE.rglob("*.py") if "jax._src" in each.read_text()) == files
    top_level = [node for file in files for node in ast.parse(file.read_text()).body]
    assert not [n for n in top_level if isinstance(n, ast.ImportFrom) and "_src" in n.module]


@pytest.mark.parametrize("contract", [pb.Inference, pb.Policy, pb.Rule, pb.Environment])
def test_a_contract_has_no_private_hook(contract):
    assert not [name for name in vars(contract) if re.match("_[a-z]", name) and name != "_abc_impl"]


class Counter(pb.Policy):
    """Its health is the number of rows not yet digested, and its arm the number of refits."""

    refit_every = 7

    def init(self, problem, key):
        return {"rows": 0, "digested": 0, "refits": 0}

    def choose(self, state, x, key):
        return pb.Choice(arm=state["refits"] - 1)

    def update(self, state, observation):
        return state | {"rows": state["rows"] + 1}

    def refit(self, state, key):
        return state | {"digested": state["rows"], "refits": state["refits"] + 1}

    def health(self, state):
        return {"undigested": state["rows"] - state["digested"]}


@pytest.mark.filterwarnings("ignore:this log")
@pytest.mark.filterwarnings("error:p. .* undigested")
def test_all_runners_keep_one_schedule_and_a_run_ends_with_every_row_digested():
    expected = np.arange(20) // 7
    runs = pb.simulate(pb.envs.Bernoulli([0.2, 0.5, 0.7]), {"p": Counter()}, steps=20, seeds=1)
    assert (runs["arm"].values == expected).all() and runs["undigested"] == 0
    log = pb.as_log(arm=expected, reward=np.ones(20), n_arms=3)
    assert pb.replay(log, {"p": Counter()}, uniform=True, shuffle=False, seeds=1)["accepted"] == 20
    agent = pb.Agent(Counter(), n_arms=3, propensity_draws=1)
    with pytest.warns(pb.HealthWarning, match="undigested"):
        for arm in expected:
            assert agent.choose().arm == arm
            agent.update(None, arm, 1)
    assert agent.health == {"undigested": 6}


def test_a_state_that_starts_as_plain_zeros_takes_the_type_of_its_updates():
    class Total(pb.Policy):
        def init(self, problem, key):
            return 0

        def choose(self, state, x, key):
            return pb.Choice(arm=(state > 0.9).astype(jnp.int32))

        def update(self, state, observation):
            return state + observation.reward

    runs = pb.simulate(pb.envs.Gaussian([0.25, 0], noise=0), {"p": Total()}, steps=6, seeds=1)
    assert runs["arm"].values.ravel().tolist() == [0, 0, 0, 0, 1, 1]
