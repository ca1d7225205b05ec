"""Tracing afresh at every call must not make a long-lived process grow."""

import gc

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import compilations, thompson
from jax.extend import core

import pp_bandits as pb
from pp_bandits.internals.epochs import EPOCHS_BETWEEN_CLEARINGS
from pp_bandits.internals.programs import traced

pytestmark = pytest.mark.every_python


def traces_alive():
    gc.collect()
    return sum(type(each) is core.Jaxpr for each in gc.get_objects())


def test_traces_do_not_pile_up():
    @jax.jit
    def helper(x):
        return jnp.tanh(x) + 1

    def trace_often():
        for _ in range(12 * EPOCHS_BETWEEN_CLEARINGS):
            traced(helper, 1.0)

    # The first calls fill those of JAX's caches that have a limit.
    trace_often()
    before = traces_alive()
    trace_often()
    assert traces_alive() - before < EPOCHS_BETWEEN_CLEARINGS


def test_clearing_costs_no_compiled_code():
    @jax.jit
    def link(logit):
        return 2 * logit

    def model(x, arm, reward=None):
        logit = numpyro.sample("logit", dist.Normal().expand([2]).to_event())
        numpyro.sample("reward", dist.Bernoulli(logits=link(logit[arm])), obs=reward)

    def regret():
        policies = {"mine": thompson(model, pb.Laplace())}
        return pb.simulate(pb.envs.Bernoulli([0.3, 0.6]), policies, steps=20, seeds=2)["regret"]

    before = regret()
    link(1.0)
    for _ in range(EPOCHS_BETWEEN_CLEARINGS):
        traced(link, 1.0)
    with compilations() as compiled:
        after = regret()
        link(1.0)
    assert not compiled
    assert after.equals(before)
