"""What a GPU would be asked to do: its waits for the host, and what its compiler makes."""

import os

import benchmark_gpu
import jax
import numpy as np
import pytest
from helpers import states_along

import pp_bandits as pb
from tests.whole.test_parts import METHODS

needs_the_compiler = pytest.mark.skipif(
    "CUDA_WHEELS" not in os.environ, reason="needs XLA's CUDA compiler; see docs/speed.md"
)


@pytest.mark.parametrize(
    ("name", "seeds", "most"),
    [
        ("Laplace", 16, 5),
        ("EP", 16, 5),
        ("Ordinal Laplace", 16, 15),
        ("SMC", 4, 40),
        pytest.param("SMC", 16, 40, marks=pytest.mark.long),
        pytest.param("Linear Conjugate", 16, 8, marks=pytest.mark.long),
    ],
)
def test_waits_a_refit(name, seeds, most):
    waits = benchmark_gpu.waits_a_refit(name, steps=1000, seeds=seeds)
    print(name, waits)
    assert 1 <= waits <= most


@pytest.mark.long
@needs_the_compiler
@pytest.mark.parametrize("name", benchmark_gpu.STUDIES)
def test_every_method_and_model_compiles_for_an_h100(name):
    figures = benchmark_gpu.compiled(name)
    print(name, figures)
    assert 0 < figures["memory"] < 20e9


@pytest.mark.long
@needs_the_compiler
def test_a_fold_writes_little_whatever_the_horizon():
    written = [benchmark_gpu.compiled("Laplace", steps)["always"][1] for steps in (5000, 50_000)]
    print(written)
    assert max(written) < 30e6 and written[1] < 1.05 * written[0]


def test_the_studies_have_every_built_in():
    models, methods = zip(*benchmark_gpu.STUDIES.values(), strict=True)
    assert {type(model).__name__ for model in models} == set(pb.models.__all__)
    in_the_contract = {type(policy.inference) for policy in METHODS.values()}
    assert {type(method) for method in methods} == in_the_contract


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n == "Conjugate" else pytest.mark.long) for n in METHODS],
)
def test_both_forms_give_the_same_posterior(name, request):
    policy, rng = METHODS[name], np.random.default_rng(0)
    x, arm = np.column_stack([np.ones(400), rng.normal(size=400)]), rng.integers(3, size=400)
    is_right = arm == np.digitize(2 * x[:, 1] + rng.logistic(size=400), [-1.5, 1.5])
    log = pb.as_log(x=x, arm=arm, reward=is_right, n_arms=3)

    def read(state):
        posterior = policy.posterior(state)
        thetas = posterior.draws(jax.random.key(1), 20_000)
        return thetas.mean(0), thetas.std(0), 1.0 * posterior.effective_draws

    def along():
        return [each[9::10] for each in states_along(policy, log, read, jax.random.key(0))]

    cpu_mean, cpu_sd, worth = along()
    request.getfixturevalue("as_on_a_gpu")
    mean, sd, _ = along()
    # The schedule's bound, and four standard errors of two sets of a sampler's own draws.
    allowed = 0.1 + 4 * np.sqrt(2 / worth)[:, None]
    errors = np.maximum(abs(mean - cpu_mean) / cpu_sd, abs(np.log(sd / cpu_sd)))
    print(name, errors.max(), allowed.max())
    assert (errors < allowed).all()
