"""Small tools that several test files share."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pp_bandits as pb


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
