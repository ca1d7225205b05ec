"""Whatever a user edits between two calls, the second follows it; a new number compiles nothing."""

import copy
import functools
import subprocess
import sys
import sysconfig
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import assert_posterior, compilations, one_arm_log, thompson

import pp_bandits as pb
from pp_bandits.internals.programs import traced

ARMS = pb.envs.Bernoulli([0.2, 0.5, 0.7])
# How a notebook may hold a number: its definitions, the expression that reads it, and an edit.
EDITS = {
    "global": ("N = 0.0", "N", "N = 2.0"),
    "global in a helper": ("N = 0.0\ndef helper(): return N", "helper()", "N = 2.0"),
    "redefined helper": ("def helper(): return 0.0", "helper()", "def helper(): return 2.0"),
    "default argument": ("def f(n=0.0): return n", "f()", "f.__defaults__ = (2.0,)"),
    "closure": ("f = (lambda n: lambda: n)(0.0)", "f()", "f.__closure__[0].cell_contents = 2.0"),
    "class attribute": ("class C: n = 0.0\nc = C()", "c.n", "C.n = 2.0"),
    "private attribute": ("class C: pass\nc = C(); c._n = 0.0", "c._n", "c._n = 2.0"),
    "property": ("class C: n = property(lambda _: N)\nc = C(); N = 0.0", "c.n", "N = 2.0"),
    "slots": ("class C: __slots__ = 'n',\nc = C(); c.n = 0.0", "c.n", "c.n = 2.0"),
    "config object": ("c = types.SimpleNamespace(n=0.0)", "c.n", "c.n = 2.0"),
    "module attribute": ("m = types.ModuleType('m'); m.n = 0.0", "m.n", "m.n = 2.0"),
    "deep dict": (
        "d = [[[[[[[{'n': 0.0}]]]]]]]",
        "d[0][0][0][0][0][0][0]['n']",
        "d[0][0][0][0][0][0][0]['n'] = 2.0",
    ),
    "rebound prior": ("prior = dist.Normal(0.0)", "prior.loc", "prior = dist.Normal(2.0)"),
    "edited table": ("t = np.zeros(5000, 'f')", "jnp.asarray(t)[4321]", "t[4321] = 2"),
    "data frame": (
        "import pandas\nt = pandas.DataFrame({'n': [0.0]})",
        "t.n[0]",
        "t.loc[0, 'n'] = 2",
    ),
    "integer": ("N = 0", "(jnp.arange(3.0) * 1)[N]", "N = 2"),
    "branch": ("ON = False", "(jnp.sqrt(4.0) if ON else 0.0)", "ON = True"),
    "jitted helper": ("N = 0.0\nf = jax.jit(lambda: jnp.ones(()) * N)", "f()", "N = 2.0"),
    "jitted object": (
        "N = 0.0\nclass C:\n    def __call__(self): return jnp.ones(()) * N\nf = jax.jit(C())",
        "f()",
        "N = 2.0",
    ),
    "scanned helper": (
        "N = 0.0\ndef body(c, _): return c + N, None",
        "jax.lax.scan(body, 0.0, length=1)[0]",
        "N = 2.0",
    ),
}
PARTS = """
def model(x, arm, reward=None):
    theta = numpyro.sample("theta", dist.Normal({read}, 1.0))
    numpyro.sample("reward", dist.Normal(theta + 0 * arm, 1.0), obs=reward)

class Policy(pb.Policy):
    def init(self, problem, key): return None
    def choose(self, state, x, key): return pb.Choice(arm=jnp.int32({read}))

class Rule(pb.Rule):
    def choose(self, belief, key): return pb.Choice(arm=jnp.int32({read}))

class Method(pb.Inference):
    def init(self, target, key): return jnp.zeros(3)
    def refit(self, target, state, rows, key): return -abs(jnp.arange(3.0) - {read})
    def draw(self, target, state, key): return state

class Env(pb.Environment):
    n_arms = 3
    def step(self, state, t, key):
        means = jnp.full(3, {read})
        return state, pb.Round(x=jnp.zeros(0), rewards=means, means=means)
"""


def notebook(kind):
    setup, read, edit = EDITS[kind]
    scope = {"types": types, "jax": jax, "jnp": jnp, "np": np, "pb": pb}
    scope |= {"numpyro": numpyro, "dist": dist}
    exec(setup + PARTS.format(read=read), scope)
    return types.SimpleNamespace(**scope), lambda: exec(edit, scope)


@pytest.mark.parametrize("kind", EDITS)
def test_an_edit_to_a_model_reaches_the_next_fit(kind):
    cell, edit = notebook(kind)
    for prior_mean in (0, 2):
        fit = pb.fit(cell.model, pb.Conjugate(), one_arm_log([1.0] * 3))
        assert_posterior(fit["posterior"]["theta"].squeeze(), (prior_mean + 3) / 4, 0.5)
        edit()


@pytest.mark.parametrize("kind", EDITS)
def test_an_edit_to_a_policy_reaches_the_next_run_and_a_live_agent(kind):
    cell, edit = notebook(kind)
    policy = cell.Policy()
    agent = pb.Agent(policy, n_arms=3, seed=0, propensity_draws=1)
    for arm in (0, 2):
        assert (pb.simulate(ARMS, {"p": policy}, steps=3, seeds=1)["arm"] == arm).all()
        assert agent.choose().arm == arm
        edit()


@pytest.mark.parametrize("kind", ["global in a helper", "jitted helper"])
def test_an_edit_to_a_rule_a_method_or_an_environment_reaches_the_next_run(kind):
    cell, edit = notebook(kind)
    model, env = pb.models.BetaBernoulli(3), cell.Env()
    policies = {
        "rule": pb.Bayes(model, pb.Conjugate(), cell.Rule()),
        "method": thompson(model, cell.Method()),
    }
    log = pb.as_log(arm=[0] * 4 + [2] * 7, reward=[1] * 11, prob=0.5, n_arms=3)
    for number, matches in ((0, 4), (2, 7)):
        assert (pb.simulate(ARMS, policies, steps=3, seeds=1)["arm"] == number).all()
        runs = pb.simulate(env, {"p": pb.policies.Uniform()}, steps=3, seeds=1)
        assert (runs["reward"] == number).all()
        assert (
            np.argmax(pb.fit(model, cell.Method(), log)["decisions"]["p_best"].values[0, 0])
            == number
        )
        with warnings.catch_warnings(action="ignore", category=pb.HealthWarning):
            assert pb.replay(log, {"p": policies["rule"]}, seeds=1)["accepted"] == matches
        edit()


def test_an_edit_to_a_custom_derivative_is_seen():
    slope = 1.0
    identity = jax.custom_jvp(lambda t: t)
    identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
    digests = []
    for slope in (1.0, 2.0, 1.0):  # noqa: B007
        digests.append(traced(identity, np.float32(0)).code.digest)
    assert digests[0] == digests[2] != digests[1]


def test_an_edit_to_a_built_in_is_seen():
    env, first = pb.envs.Labelled(np.zeros((4, 1)), [0, 0, 0, 1]), pb.policies.Fixed(0)

    def total():
        return pb.simulate(env, {"p": first}, steps=4, seeds=1)["reward"].sum()

    assert total() == 3
    env.labels[0] = 1
    assert total() == 2
    env.init = lambda key: jnp.zeros(4, jnp.int32)
    assert total() == 0


def test_a_live_agent_follows_an_edit_to_its_model_or_refuses_it():
    loc, family = [5.0, -5.0], dist.Normal

    def model(x, arm, reward=None):
        w = numpyro.sample("w", dist.Normal(jnp.array(loc), 0.1))
        numpyro.sample("reward", family(w[arm]), obs=reward)

    agent = pb.Agent(thompson(model), n_arms=2, propensity_draws=1, seed=0)
    agent.update(None, 0, 0.5)
    assert agent.choose().arm == 0
    loc.reverse()
    assert agent.choose().arm == 1
    family = dist.BernoulliLogits
    with pytest.raises(ValueError, match="reward is 0.5 at row 0"):
        agent.choose()


def test_a_checkpoint_folder_is_refused_after_an_edit(tmp_path):
    cell, edit = notebook("global in a helper")
    run = functools.partial(pb.simulate, ARMS, {"p": cell.Policy()}, steps=3, seeds=1)
    run(checkpoint=tmp_path / "old")
    edit()
    with pytest.raises(ValueError, match="other settings"):
        run(checkpoint=tmp_path / "old")
    run(checkpoint=tmp_path / "new")
    assert (pb.load(tmp_path / "new")["arm"] == 2).all()


def test_a_saved_agent_never_loads_as_another_policy_in_silence(tmp_path):
    cell, edit = notebook("global in a helper")
    path, model = tmp_path / "agent.nc", pb.models.BetaBernoulli(3)
    for saved, change in (
        (pb.policies.UCB1(c=1), lambda: pb.policies.UCB1(c=2)),
        (thompson(model, pb.Conjugate()), lambda: thompson(model, pb.Conjugate(), 3)),
        (cell.Policy(), lambda: edit() or cell.Policy()),
    ):
        pb.Agent(saved, n_arms=3).save(path)
        with warnings.catch_warnings(action="error", category=pb.HealthWarning):
            pb.Agent.load(path, copy.copy(saved))
        with pytest.warns(pb.HealthWarning, match="was saved"):
            pb.Agent.load(path, change())


ELSEWHERE = """
import sys, warnings, numpyro, numpyro.distributions as dist, pp_bandits as pb
warnings.simplefilter("error", pb.HealthWarning)
def model(x, arm, reward=None):
    p = numpyro.sample("p", dist.Beta(1.0, 2.0).expand([2]))
    numpyro.sample("reward", dist.Bernoulli(p[arm]), obs=reward)
class Rule(pb.rules.UCB): pass
policy, folder = pb.Bayes(model, pb.Conjugate(), Rule()), sys.argv[1]
pb.simulate(pb.envs.Bernoulli([0.1, 0.2]), {"p": policy}, steps=9, seeds=2, checkpoint=folder)
first = sys.argv[2] == "1"
pb.Agent(policy, n_arms=2).save(folder + "/a") if first else pb.Agent.load(folder + "/a", policy)
"""


@pytest.mark.slow
@pytest.mark.every_python
def test_unedited_code_is_recognised_in_another_process(tmp_path):
    for turn in "12":
        done = subprocess.run(
            [sys.executable, "-c", ELSEWHERE, tmp_path, turn], capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()


def test_new_numbers_in_built_ins_are_not_compiled():
    def work(n, seed):
        rng = np.random.default_rng(seed)
        table = pb.envs.Labelled(
            rng.normal(size=(30, 2)), rng.permutation(30) % 2, arm_names=[f"{n}", "b"]
        )
        model = pb.models.Logistic(2, 2, prior_scale=n)
        rule = pb.rules.UCB(c=n) if seed else pb.rules.Greedy()
        policy = pb.Bayes(model, pb.Laplace(), rule, refit_every=5 + seed)
        log = pb.simulate(table, {"p": policy}, steps=30, seeds=[seed])
        # A shape under 1 needs another sampler, and so another program.
        beta = thompson(pb.models.BetaBernoulli(2, alpha=1 + n), pb.Conjugate())
        policies = {"ts": beta, "ucb": pb.policies.UCB1(c=n), "fixed": pb.policies.Fixed(seed)}
        runs = pb.simulate(pb.envs.Bernoulli([n / 4, 0.5]), policies, steps=30, seeds=2)
        return pb.fit(model, pb.Laplace(), log, at=[0])["posterior"]["w"], runs

    with compilations() as first:
        work(3, 0)
    with compilations() as second:
        draws, runs = work(0.4, 1)
    assert first and not second
    assert_posterior(draws[:, :, 0, 0, 0], 0, 0.4)
    assert (runs["best_arm"] == 1).all() and (runs["arm"].sel(policy="fixed") == 1).all()


def test_new_numbers_in_a_users_code_are_not_compiled():
    def work(n):
        def model(x, arm, reward=None):
            w = numpyro.sample("w", dist.Normal(0, n).expand([3]))
            numpyro.sample("reward", dist.Bernoulli(logits=w[arm] + n), obs=reward)

        class Rule(pb.Rule):
            def choose(self, belief, key):
                return pb.Choice(arm=(belief.mean + n * belief.sd).argmax())

        env = pb.envs.FromPrior(model, n_arms=3)
        log = pb.simulate(env, {"p": pb.Bayes(model, pb.Laplace(), Rule())}, steps=9, seeds=1)
        return pb.fit(model, pb.Laplace(), log, at=[0])["posterior"]["w"]

    with compilations() as first:
        work(1.0)
    with compilations() as second:
        draws = work(0.4)
    assert first and not second
    assert_posterior(draws[:, :, 0, 0], 0, 0.4)


def test_a_study_is_not_taken_for_one_that_holds_its_value_in_another_setting():
    policy, env = (
        thompson(pb.models.BetaBernoulli(2), pb.Conjugate()),
        pb.envs.Bernoulli([0.5, 0.45]),
    )
    for setting in ("futility", "equivalence"):
        trial = pb.Trial(policy, looks=[200, 400], control=0, **{setting: (0.05, 0.9)})
        endings = pb.simulate(env, {"t": trial}, steps=400, seeds=100)["ending"]
        agent = pb.Agent(trial, n_arms=2, seed=0)
        agent.update(None, [0, 1] * 100, [1, 0, 0, 1] * 40 + [1, 0] * 8 + [0, 0] * 12)
        assert (endings == "futility").any() == (setting == "futility")
        assert (agent.ending == "futility") == (setting == "futility")


def test_a_live_agent_sees_a_value_move_to_another_setting():
    policy = thompson(pb.models.BetaBernoulli(2), pb.Conjugate())
    trial = pb.Trial(policy, looks=[200, 400], control=0, futility=(0.05, 0.9))
    agent = pb.Agent(trial, n_arms=2, seed=0)
    agent.update(None, [0, 1] * 100, [1, 0, 0, 1] * 40 + [1, 0] * 8 + [0, 0] * 12)
    assert agent.ending == "futility"
    trial.equivalence = vars(trial).pop("futility")
    assert agent.ending is None


@pytest.mark.parametrize("kind", ["jitted helper", "scanned helper"])
def test_an_edit_is_seen_in_a_file_among_the_installed_packages(kind):
    setup, read, edit = EDITS[kind]
    scope = {"jax": jax, "jnp": jnp, "pb": pb, "numpyro": numpyro, "dist": dist}
    file = f"{sysconfig.get_path('purelib')}/mine.py"
    exec(compile(setup + PARTS.format(read=read), file, "exec"), scope)
    for prior_mean in (0, 2):
        fit = pb.fit(scope["model"], pb.Conjugate(), one_arm_log([1.0] * 3))
        assert_posterior(fit["posterior"]["theta"].squeeze(), (prior_mean + 3) / 4, 0.5)
        exec(edit, scope)
