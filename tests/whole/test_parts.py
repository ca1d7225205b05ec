"""One contract for every built-in part, for an empty subclass of it, and for a plain wrapper."""

import inspect
from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import RULES, subclassed, thompson
from numpyro.infer import BarkerMH
from numpyro.infer.autoguide import AutoNormal

import pp_bandits as pb
from pp_bandits.core.trees import identity
from pp_bandits.run.learner import prepare
from pp_bandits.run.loop import Loop
from pp_bandits.run.recording import Recorder
from pp_bandits.run.tracing import prepare_environment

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
    "KLUCB": pb.policies.KLUCB(),
    "Batched": pb.policies.Batched(pb.policies.UCB1(), size=5),
    "Wrapper": pb.policies.Wrapper(pb.policies.UCB1()),
}
METHODS = {
    "Conjugate": thompson(LINEAR, pb.Conjugate()),
    "Laplace": thompson(LOGISTIC),
    "Laplace, generic": thompson(pb.models.Ordinal(3, 2)),
    "NUTS": thompson(LOGISTIC, pb.NUTS()),
    "EP": thompson(LOGISTIC, pb.EP()),
    "Variational": thompson(pb.models.Ordinal(3, 2), pb.Variational(restarts=0)),
    "NestedLaplace": thompson(pb.models.Hierarchical(3, 2, scale=None), pb.NestedLaplace()),
    "SVI": thompson(LOGISTIC, pb.SVI(AutoNormal, steps_per_refit=10)),
    "SMC": thompson(LOGISTIC, pb.SMC()),
    "MCMC": thompson(LOGISTIC, pb.MCMC(BarkerMH)),
    "Conjugate, normal": thompson(pb.models.Normal(3), pb.Conjugate()),
    "Auto": thompson(LOGISTIC, pb.Auto()),
    "Scaled": thompson(LOGISTIC, pb.Scaled(pb.Laplace(), sd=0.5)),
}
MARGINS = {"control": 0, "futility": (0.1, 0.8), "equivalence": (0.2, 0.8)}
PROTOCOL = {"control": 0, "success": [(-0.1, 0.9)], "joins": {2: 10}, "lower_is_better": True}
CASES = {
    **{f"envs.{name}": (POLICIES["UCB1"], env) for name, env in ENVS.items()},
    **{f"policies.{name}": (policy, TABLE) for name, policy in POLICIES.items()},
    **{f"rules.{n}": (pb.Bayes(BETA, pb.Conjugate(), rule), TABLE) for n, rule in RULES.items()},
    **{name: (policy, TABLE) for name, policy in METHODS.items()},
    "Trial": (pb.Trial(thompson(BETA, pb.Conjugate()), looks=[20, 40]), ENVS["Bernoulli"]),
    "Trial, control": (pb.Trial(thompson(BETA, pb.Conjugate()), looks=[20, 40], **MARGINS), TABLE),
    "Trial, protocol": (
        pb.Trial(thompson(BETA, pb.Conjugate()), looks=[20, 40], **PROTOCOL),
        TABLE,
    ),
    "Trial, equivalence": (pb.Trial(METHODS["SMC"], looks=[20, 40], equivalence=(0.2, 0.8)), TABLE),
    "Trial, covariates": (pb.Trial(METHODS["Laplace"], looks=[20, 40]), TABLE),
    "Bayes": (thompson(BETA, pb.Conjugate()), TABLE),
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
    assert methods - {"Inference", "GaussianMethod"} <= set(METHODS)


@pytest.mark.parametrize("name", CASES)
def test_no_built_in_leans_on_a_silent_promotion(name):
    policy, env = CASES[name]
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        data, problem = prepare_environment(env, 64)
        learner = prepare(policy, problem, late=True).learner
        loop = Loop(data, learner, Recorder(64, as_trial=True), propensity_draws=4, delay=3)
        runs, _ = jax.eval_shape(loop, np.arange(2, dtype=np.uint32))
    assert runs.records["policy"]["regret"].dtype == np.float32


@pytest.mark.long
@pytest.mark.filterwarnings("error::pp_bandits.HealthWarning")
@pytest.mark.parametrize("name", CASES)
def test_every_built_in_keeps_the_contract(name):
    assert pb.check(*CASES[name]) is None


def wrapped(part):
    """It forwards each public member of the part's contract, and knows nothing else of it."""
    if isinstance(part, pb.Policy):
        return pb.policies.Wrapper(part)
    contract = next(k for k in (pb.Inference, pb.Rule, pb.Environment) if isinstance(part, k))
    members = {}
    for name in {*vars(contract), *inspect.get_annotations(contract)}:
        if name[0] != "_":
            found = getattr(part, name)
            members[name] = staticmethod(found) if callable(found) else found
    return type("Mine", (contract,), members)()


def with_own(name, change):
    """The case, with the part that it is about changed."""
    policy, env = CASES[name]
    if name.startswith("envs."):
        return policy, change(env)
    if name.startswith("rules."):
        return replace(policy, rule=change(policy.rule)), env
    if name in METHODS or name in ("discount", "window"):
        return replace(policy, inference=change(policy.inference)), env
    return change(policy), env


@pytest.mark.parametrize("name", CASES)
def test_an_empty_subclass_is_the_same_program(name):
    def program(policy, env):
        data, problem = prepare_environment(env, 64)
        return identity((data, prepare(policy, problem).learner))

    assert program(*with_own(name, subclassed)) == program(*CASES[name])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=pytest.mark.slow if n in ("Laplace", "Trial") else pytest.mark.long)
        for n in CASES
    ],
)
def test_a_subclass_and_a_wrapper_choose_the_same_arms(name):
    def arms(policy, env):
        return pb.simulate(env, {"p": policy}, steps=64, seeds=2)["arm"].values

    usual = arms(*CASES[name])
    for change in (subclassed, wrapped):
        assert (arms(*with_own(name, change)) == usual).all()
