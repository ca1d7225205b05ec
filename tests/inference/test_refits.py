"""The GPU's form of a refit gives the CPU's posterior, within the schedule's bound."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import states_along, thompson

import pp_bandits as pb
from pp_bandits.gaussian.newton import factor_any
from tests.inference.test_laplace import dose_log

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
