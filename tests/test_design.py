"""What holds the design: one-way imports, explicit types and ranks, and one contract for all."""

import ast
import graphlib
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import RULES, thompson
from numpyro.infer.autoguide import AutoNormal

import pp_bandits as pb
from pp_bandits.run.learner import prepare
from pp_bandits.run.loop import Loop, prepare_environment

PACKAGE = Path(pb.__file__).parent
# The public modules that only gather names stand just above what they gather.
LAYERS = [
    "core",
    "kernels",
    "gaussian",
    "model",
    "models",
    "inference",
    "posteriors",
    "decide",
    "rules",
    "policies",
    "io",
    "envs",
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


def test_only_clusters_touch_jaxs_private_modules():
    assert [f.name for f in PACKAGE.rglob("*.py") if "jax._src" in f.read_text()] == ["cluster.py"]
    top_level = ast.parse((PACKAGE / "execute" / "cluster.py").read_text()).body
    assert not [n for n in top_level if isinstance(n, ast.ImportFrom) and "_src" in n.module]


LINEAR, LOGISTIC = pb.models.Linear(3, 2), pb.models.Logistic(3, 2)
BETA = pb.models.BetaBernoulli(3)
TABLE = pb.envs.Labelled(np.random.default_rng(0).normal(size=(90, 2)), np.arange(90) % 3)
ENVS = {
    "Bernoulli": pb.envs.Bernoulli([0.2, 0.5, 0.7]),
    "Dose": pb.envs.Dose(),
    "FromPrior": pb.envs.FromPrior(LOGISTIC, n_arms=3, n_features=2),
    "Gaussian": pb.envs.Gaussian(np.eye(3, 2)),
    "Labelled": TABLE,
}
POLICIES = {
    "UCB1": pb.policies.UCB1(random_ties=True),
    "EpsilonGreedy": pb.policies.EpsilonGreedy(decay=True),
    "Fixed": pb.policies.Fixed(1),
    "Greedy": pb.policies.Greedy(),
    "Oracle": pb.policies.Oracle(),
    "Uniform": pb.policies.Uniform(),
    "Wrapper": pb.policies.Wrapper(pb.policies.UCB1()),
}
METHODS = {
    "Conjugate": thompson(LINEAR, pb.Conjugate()),
    "Laplace": thompson(LOGISTIC),
    "Laplace, generic": thompson(pb.models.Ordinal(3, 2)),
    "NUTS": thompson(LOGISTIC, pb.NUTS()),
    "EP": thompson(LOGISTIC, pb.EP()),
    "Variational": thompson(pb.models.Linear(3, 2, noise=None), pb.Variational(restarts=0)),
    "NestedLaplace": thompson(pb.models.Hierarchical(3, 2, scale=None), pb.NestedLaplace()),
    "SVI": thompson(LOGISTIC, pb.SVI(AutoNormal, steps_per_refit=10)),
    "Auto": thompson(LOGISTIC, pb.Auto()),
}
CASES = {
    **{f"envs.{name}": (POLICIES["UCB1"], env) for name, env in ENVS.items()},
    **{f"policies.{name}": (policy, TABLE) for name, policy in POLICIES.items()},
    **{f"rules.{n}": (pb.Bayes(BETA, pb.Conjugate(), rule), TABLE) for n, rule in RULES.items()},
    **{name: (policy, TABLE) for name, policy in METHODS.items()},
    "Trial": (pb.Trial(thompson(BETA, pb.Conjugate()), looks=[20, 40]), ENVS["Bernoulli"]),
    "Trial, covariates": (pb.Trial(METHODS["Laplace"], looks=[20, 40]), TABLE),
    "discount": (replace(METHODS["Laplace"], discount=0.9), TABLE),
    "window": (replace(thompson(BETA, pb.Conjugate()), window=9), TABLE),
}


def test_the_suite_has_every_built_in():
    # IWPC is Labelled with a reader, and needs its file.
    assert set(ENVS) == set(pb.envs.__all__) - {"IWPC"}
    assert set(RULES) == set(pb.rules.__all__)
    assert set(POLICIES) == set(pb.policies.__all__)
    classes = (getattr(pb, name) for name in pb.__all__)
    methods = {c.__name__ for c in classes if isinstance(c, type) and issubclass(c, pb.Inference)}
    assert methods - {"Inference"} <= set(METHODS)


@pytest.mark.parametrize("name", CASES)
def test_no_built_in_leans_on_a_silent_promotion(name):
    policy, env = CASES[name]
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        data, problem = prepare_environment(env, 64)
        loop = Loop(
            data, prepare(policy, problem, delayed=True).learner, 64, 1, 4, delay=3, as_trial=True
        )
        runs, _ = jax.eval_shape(loop, np.arange(2, dtype=np.uint32))
    assert runs["policy"]["regret"].dtype == np.float32


@pytest.mark.long
@pytest.mark.filterwarnings("error::pp_bandits.HealthWarning")
@pytest.mark.parametrize("name", CASES)
def test_every_built_in_keeps_the_contract(name):
    assert pb.check(*CASES[name]) is None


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
    runs = pb.simulate(ENVS["Bernoulli"], {"p": Counter()}, steps=20, seeds=1)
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
