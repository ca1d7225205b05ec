"""Small tools that several test files share."""

import contextlib
import copy
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest

import pp_bandits as pb
from pp_bandits.model.reading import target_for

RULES = {
    "BayesUCB": pb.rules.BayesUCB(),
    "IDS": pb.rules.IDS(),
    "Proportional": pb.rules.Proportional(),
    "EpsilonGreedy": pb.rules.EpsilonGreedy(),
    "Floored": pb.rules.Floored(pb.rules.Thompson(), floor=0.05),
    "Greedy": pb.rules.Greedy(),
    "Thompson": pb.rules.Thompson(),
    "TopTwo": pb.rules.TopTwo(),
    "UCB": pb.rules.UCB(),
}


def data_file(name):
    folder = os.environ.get("PP_BANDITS_DATA")
    if folder and (Path(folder) / name).is_file():
        return Path(folder) / name
    reason = f"needs {name} in the folder that PP_BANDITS_DATA names"
    return pytest.fail(reason) if os.environ.get("CI") == "true" else pytest.skip(reason)


def assert_mean(samples, expected, expected_se=0.0):
    """Within four combined standard errors."""
    samples = np.asarray(samples, float).ravel()
    se = np.hypot(samples.std(ddof=1) / np.sqrt(len(samples)), expected_se)
    assert abs(samples.mean() - expected) <= 4 * se, f"{samples.mean()} vs {expected}, se {se}"


def assert_posterior(draws, mean, sd, reference_ess=np.inf):
    """Centre and width of `[chain, draw]` draws, each within four Monte Carlo standard errors."""
    from arviz_stats.base import array_stats

    draws = np.asarray(draws, float)
    for series, expected in ((draws, mean), ((draws - mean) ** 2, sd**2)):
        ess = float(array_stats.ess(series, method="mean"))
        se = series.std() * np.sqrt(1 / ess + 1 / reference_ess)
        assert abs(series.mean() - expected) <= 4 * se, f"{series.mean()} vs {expected}, se {se}"


def quadrature(log_density, low, high):
    grid = np.linspace(low, high, 200_001)
    weight = np.exp(log_density(grid) - log_density(grid).max())
    mean = np.average(grid, weights=weight)
    return mean, np.sqrt(np.average((grid - mean) ** 2, weights=weight))


def one_arm_log(rewards, x=None):
    return pb.as_log(x=x, arm=np.zeros(len(rewards)), reward=rewards, n_arms=1)


def states_along(policy, log, read, key):
    """`read(state)` after each refit, as the policy is fed a log in the runners' order."""
    n_rows, every = log.sizes["step"], policy.refit_every
    problem = pb.Problem(
        n_arms=log.sizes["arm_name"], n_features=log.sizes["feature"], capacity=n_rows
    )
    rows = pb.Observation(**{k: jnp.asarray(log[k].values) for k in ("x", "arm", "reward", "prob")})
    blocks = jax.tree.map(lambda a: a.reshape(n_rows // every, every, *a.shape[1:]), rows)

    def block(state, inputs):
        state = jax.lax.scan(lambda s, row: (policy.update(s, row), None), state, inputs[0])[0]
        state = policy.refit(state, inputs[1])
        return state, read(state)

    state = policy.refit(policy.init(problem, key), key)
    return jax.lax.scan(block, state, (blocks, jax.random.split(key, n_rows // every)))[1]


def thompson(model, inference=None, refit_every=10):
    return pb.Bayes(model, inference or pb.Laplace(), pb.rules.Thompson(), refit_every=refit_every)


def counts(n_arms, rule=RULES["Thompson"], **options):
    return pb.Bayes(pb.models.BetaBernoulli(n_arms), pb.Conjugate(), rule, **options)


class Forwarding(pb.Inference):
    """A wrapper as the guide describes one."""

    forgets = True

    def __init__(self, method):
        self.method = method

    def init(self, target, key):
        return self.method.init(target, key)

    def refit(self, target, state, rows, key):
        return self.method.refit(target, state, rows, key)

    def extend(self, target, state, rows, first, key):
        return self.method.extend(target, state, rows, first, key)

    def draw(self, target, state, key):
        return self.method.draw(target, state, key)


def subclassed(part):
    twin = copy.copy(part)
    object.__setattr__(twin, "__class__", type("Mine", (type(part),), {}))
    return twin


def scalar_model(prior, likelihood):
    def model(x, arm, reward=None):
        theta = numpyro.sample("theta", prior)
        numpyro.sample("reward", likelihood(theta * jnp.ones(len(arm))), obs=reward)

    return model


def gaussian_of(model, log, inference=None):
    """The mode and covariance that Laplace finds, free of Monte Carlo error, and its state."""
    method = inference or pb.Laplace(exact=True)
    target = target_for(model, log.sizes["arm_name"], log.sizes["feature"])
    columns = [jnp.asarray(log[name].values) for name in ("x", "arm", "reward")]

    @jax.jit
    def find(key):
        rows = target.rows_from(*columns, jnp.int32(log.sizes["step"]))
        state = method.refit(target, method.init(target, key), rows, key)
        zero = jnp.zeros(target.size)
        root = jax.jacfwd(state.gaussian.at)(zero)
        return state.gaussian.centre, root, state

    mode, root, state = find(jax.random.key(0))
    root = np.asarray(root, float)
    return np.asarray(mode, float), root @ root.T, state


def run_cli(*args, env=None):
    command = [sys.executable, "-m", "pp_bandits", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def long(*cases):
    return [pytest.param(case, marks=pytest.mark.long) for case in cases]


@contextlib.contextmanager
def compilations():
    """The names of all that XLA compiles within the block."""
    names = []

    def note(event, seconds, fun_name="", **_):
        if "backend_compile" in event:
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def residuals_in_turn(rewards):
    """Each reward's distance from the mean of those before it, scaled to the noise's variance."""
    n = np.arange(1, len(rewards))
    return (rewards[1:] - np.cumsum(rewards)[:-1] / n) * np.sqrt(n / (n + 1))
