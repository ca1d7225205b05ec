"""Every built-in model, inference method and rule together; and what pb.check tells an author."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import compilations, long, thompson

import pp_bandits as pb

MODELS = {
    "beta": pb.models.BetaBernoulli(3),
    "logistic": pb.models.Logistic(3, 2, prior_scale=2),
    "ordinal": pb.models.Ordinal(3, 2),
    "linear": pb.models.Linear(3, 2),
    "learned noise": pb.models.Linear(3, 2, noise=None),
    "hierarchical": pb.models.Hierarchical(3, 2, scale=2),
    "learned scale": pb.models.Hierarchical(3, 2, scale=None),
}
# One environment a model, so that its rules share compiled loops.
ENVS = {name: pb.envs.FromPrior(model, n_arms=3, n_features=2) for name, model in MODELS.items()}
METHODS = {"conjugate": pb.Conjugate(), "laplace": pb.Laplace(), "nuts": pb.NUTS()}
RULES = {name: getattr(pb.rules, name)() for name in ("UCB", "EpsilonGreedy", "Greedy", "Thompson")}
QUICK_PAIRS = {("beta", "conjugate"), ("logistic", "laplace")}


def refusal(model, method):
    if method == "conjugate" and model not in ("beta", "linear", "learned noise"):
        return "use Laplace or NUTS"
    return "use NUTS, or fix the scale" if (model, method) == ("learned scale", "laplace") else None


def combinations():
    for model, method, rule in itertools.product(MODELS, METHODS, RULES):
        quick = refusal(model, method) or (rule == "Thompson" and (model, method) in QUICK_PAIRS)
        yield pytest.param(model, method, rule, marks=() if quick else pytest.mark.long)


@pytest.mark.filterwarnings("ignore::pp_bandits.HealthWarning")
@pytest.mark.parametrize(("model", "method", "rule"), list(combinations()))
def test_each_combination_learns_or_gives_its_refusal(model, method, rule):
    policy = pb.Bayes(MODELS[model], METHODS[method], RULES[rule], refit_every=10)
    if message := refusal(model, method):
        with pytest.raises(ValueError, match=message):
            pb.Agent(policy, n_arms=3, n_features=2)
        return
    runs = pb.simulate(
        ENVS[model],
        {"bayes": policy, "uniform": pb.policies.Uniform()},
        steps=300,
        seeds=48,
        record_every=300,
    )
    gain = pb.metrics.paired_regret(runs, baseline="bayes").sel(policy="uniform")
    assert gain["mean"] > 4 * gain["se"]
    assert runs["path"].values[0].startswith(method)
    for trouble in {"failed_fits", "stuck_refits"} & set(runs):
        assert runs[trouble].sum() <= 0.01 * 48 * 30


@pytest.mark.filterwarnings("ignore::pp_bandits.HealthWarning")
@pytest.mark.parametrize("method", ["laplace", *long("conjugate", "nuts")])
def test_nothing_recompiles_as_data_grows(method):
    model, env = pb.models.Linear(2, 1, prior_scale=3), pb.envs.Gaussian([[0.0], [1.0]])
    policies = {"p": thompson(model, METHODS[method])}
    agent, counts = pb.Agent(policies["p"], n_arms=2, n_features=1, propensity_draws=1, seed=0), []
    for seed, rows in enumerate([5, 900]):
        with compilations() as names:
            runs = pb.simulate(env, policies, steps=900, seeds=[seed])
            log = runs.squeeze(["policy", "seed"]).isel(step=slice(rows))
            pb.fit(model, METHODS[method], log, at=[1, rows // 2, rows])
            agent.update(log["x"], log["arm"], log["reward"])
            agent.choose(log["x"])
        counts.append(len(names))
    assert counts[0] > 0 == counts[1]


def test_a_sweep_of_a_rule_compiles_once_and_runs_each_setting():
    class Inlined(pb.rules.UCB):
        pass

    def run(rule):
        env, model = pb.envs.Bernoulli([0.4, 0.5, 0.6]), pb.models.BetaBernoulli(3)
        policy = pb.Bayes(model, pb.Conjugate(), rule)
        return pb.simulate(env, {"p": policy}, steps=60, seeds=4)["arm"].values

    narrow, inlined = run(pb.rules.UCB(c=0.25)), run(Inlined(c=4))
    with compilations() as names:
        wide = run(pb.rules.UCB(c=4))
    assert (wide == inlined).all() and (wide != narrow).any() and not names


def test_laplace_refuses_a_centred_hierarchy_too():
    def model(x, arm, reward=None):
        w = numpyro.sample(
            "w", dist.Normal(0, numpyro.sample("tau", dist.HalfNormal())).expand([3])
        )
        numpyro.sample("reward", dist.Bernoulli(logits=w[arm]), obs=reward)

    with pytest.raises(ValueError, match="scale of 'w' is learned.*use NUTS"):
        pb.check(thompson(model), ARMS)


ARMS = pb.envs.Bernoulli([0.2, 0.5, 0.7])


def policy_with(**methods):
    defaults = {
        "init": lambda self, problem, key: jnp.zeros(3),
        "choose": lambda self, state, x, key: pb.Choice(arm=state.argmax()),
    }
    return type("Mine", (pb.Policy,), defaults | methods)()


def rule_with(choose):
    return pb.Bayes(
        pb.models.BetaBernoulli(3), pb.Conjugate(), type("MyRule", (pb.Rule,), {"choose": choose})()
    )


def inference_with(**methods):
    defaults = {
        "init": lambda *_: jnp.zeros(3),
        "refit": lambda *args: args[2],
        "draw": lambda *args: args[2],
    }
    return thompson(
        pb.models.BetaBernoulli(3), type("MyMethod", (pb.Inference,), defaults | methods)()
    )


def env_with(**parts):
    def step(self, state, t, key):
        fields = {"x": jnp.zeros(0), "rewards": jnp.ones(3), "means": jnp.ones(3)}
        return state, pb.Round(**fields | {name: part(t) for name, part in parts.items()})

    return type("MyEnv", (pb.Environment,), {"n_arms": 3, "step": step})()


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (policy_with(choose=lambda *_: 1), "Mine.choose must return pb.Choice"),
        (policy_with(choose=lambda *_: pb.Choice(arm=0.5)), "must be an integer"),
        (
            policy_with(choose=lambda *_: pb.Choice(arm=5)),
            "chose arm 5, but the arms are numbered 0 to 2",
        ),
        (
            policy_with(choose=lambda *a: pb.Choice(arm=int(a[1][0]))),
            "needs a Python number.*test_check.py, line",
        ),
        (policy_with(choose=lambda *a: pb.Choice(arm=0 if a[1][0] else 1)), "use jnp.where"),
        (
            policy_with(choose=lambda *_: pb.Choice(arm=0, probs=jnp.ones(3) / 3)),
            "states the probabilities",
        ),
        (
            policy_with(
                choose=lambda *a: pb.Choice(
                    arm=jax.random.choice(jax.random.fold_in(a[3], np.random.randint(2**31)), 3)
                )
            ),
            "two results for one seed",
        ),
        (policy_with(update=lambda *_: None), "is a return missing"),
        (
            policy_with(update=lambda self, state, row: jnp.append(state, row.reward)),
            r"from float32\[3\] to float32\[4\]",
        ),
        (
            rule_with(lambda self, belief, key: belief.mean.argmax()),
            "MyRule.choose must return pb.Choice",
        ),
        (
            rule_with(lambda self, belief, key: pb.Choice(arm=np.asarray(belief.mean).argmax())),
            "MyRule.choose passes a JAX array to NumPy",
        ),
        (inference_with(draw=lambda *_: jnp.zeros(2)), "MyMethod.draw must return a flat array"),
        (inference_with(refit=lambda *a: a[3].reward[: a[3].count]), "MyMethod.refit"),
        (pb.policies.UCB1, "the class UCB1; call it"),
    ],
)
def test_check_explains_a_faulty_policy(policy, message):
    with pytest.raises(ValueError, match=message):
        pb.check(policy, ARMS)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (env_with(means=lambda t: jnp.ones(2)), r"MyEnv.step's means must have shape \(3,\)"),
        (env_with(means=lambda t: jnp.full(3, jnp.nan)), "MyEnv's means is nan"),
        (env_with(rewards=lambda t: jnp.full(3, 7.0)), "reward 7, which is outside the support"),
        (
            env_with(means=lambda t: jnp.ones(3) if t < 5 else jnp.zeros(3)),
            "MyEnv.step branches in Python",
        ),
    ],
)
def test_check_explains_a_faulty_environment(env, message):
    with pytest.raises(ValueError, match=message):
        pb.check(thompson(pb.models.BetaBernoulli(3), pb.Conjugate()), env)


def test_a_bad_reward_late_in_a_run_is_not_swallowed():
    env = env_with(rewards=lambda t: jnp.full(3, jnp.where(t == 300, 7.0, 1.0)))
    with pytest.raises(ValueError, match="at step 301 of seed 0"):
        pb.simulate(
            env, {"ts": thompson(pb.models.BetaBernoulli(3), pb.Conjugate())}, steps=400, seeds=1
        )


def test_an_environment_that_uses_numpys_randomness_is_blamed():
    class Frozen(pb.Environment):
        n_arms = 2

        def step(self, state, t, key):
            rewards = jnp.array(np.random.normal(size=2))
            return state, pb.Round(x=jnp.zeros(0), rewards=rewards, means=jnp.zeros(2))

    with pytest.raises(ValueError, match="Frozen.step gave two results"):
        pb.check(pb.policies.UCB1(), Frozen())
