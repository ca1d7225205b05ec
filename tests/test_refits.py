"""The GPU's form of a refit gives the CPU's posterior, within the schedule's bound."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import states_along, thompson
from test_laplace import dose_log

import pp_bandits as pb
from pp_bandits.gaussian.newton import factor_any
from pp_bandits.inference import groups

LOGISTIC, ORDINAL = pb.models.Logistic(3, 6), pb.models.Ordinal(3, 6)
POLICIES = {
    "Laplace": thompson(LOGISTIC),
    "EP": thompson(LOGISTIC, pb.EP()),
    "Laplace, ordinal": thompson(ORDINAL),
    "Variational, ordinal": thompson(ORDINAL, pb.Variational()),
}
MARKS = {"Laplace": (), "EP": pytest.mark.slow}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, pytest.mark.long)) for name in POLICIES]
)
def test_both_forms_give_the_same_posterior(name, request):
    def read(state):
        return state.posterior.gaussian.centre, state.posterior.gaussian.sd

    def along():
        return states_along(POLICIES[name], dose_log(2000), read, jax.random.key(0))

    cpu_mean, cpu_sd = along()
    request.getfixturevalue("as_on_a_gpu")
    mean, sd = along()
    errors = np.maximum(abs(mean - cpu_mean) / cpu_sd, abs(sd / cpu_sd - 1)).max(-1)
    print(name, np.quantile(errors, [0.5, 0.99, 1]))
    assert (errors < 0.1).mean() >= 0.99


@pytest.mark.parametrize("group", [2, 256])
def test_a_loop_in_groups_is_each_runs_own_loop(group, monkeypatch):
    monkeypatch.setattr(groups, "GROUP", group)

    def climb(stride, start, extra):
        def step(given, height):
            return height + given[0] + given[1]

        return groups.while_in_groups(lambda height: height < 10, step, (stride, extra), start)

    strides = jnp.array([1.0, 3, 6, 2, 20])
    starts = jnp.array([0.0, 11, 0, 9, 0])
    climbed = jax.vmap(functools.partial(climb, extra=jnp.ones(())))(strides, starts)
    assert climbed.tolist() == [10, 11, 14, 12, 21]
    assert climb(strides[2], starts[2], jnp.ones(())) == 14


@pytest.mark.parametrize("form", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("values", "mirrored", "is_minimum"),
    [([9, -4, 2], [9, 4, 2], False), ([9, 0, 2], [9, 1, 2], True)],
)
def test_a_saddle_is_mirrored_and_a_flat_direction_kept(
    values, mirrored, is_minimum, form, request
):
    if form == "gpu":
        request.getfixturevalue("as_on_a_gpu")
    axes = np.array([[0.6, 0, 0.8], [0, 1, 0], [-0.8, 0, 0.6]])
    curvature = factor_any(jnp.asarray(axes * values @ axes.T, float)[None])
    factor = curvature.factor[0]
    assert np.allclose(factor.T @ factor, axes * mirrored @ axes.T, atol=0.11)
    assert curvature.is_minimum == curvature.is_flat == is_minimum
