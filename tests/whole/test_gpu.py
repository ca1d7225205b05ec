import jax
import pytest
from helpers import assert_mean, thompson

import pp_bandits as pb
from pp_bandits.cli.bernoulli import MEANS

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
LOGISTIC = pb.models.Logistic(3, 6)


@pytest.mark.parametrize(
    ("env", "policy", "steps", "seeds", "regret"),
    [
        (
            pb.envs.Bernoulli(MEANS),
            thompson(pb.models.BetaBernoulli(10), pb.Conjugate(), 1),
            2000,
            20_000,
            (30.60, 0.07),
        ),
        (pb.envs.Dose(), thompson(LOGISTIC), 5000, 512, (246.8, 1.3)),
        (pb.envs.Dose(), thompson(LOGISTIC, pb.NUTS(), 50), 5000, 16, (254, 7)),
    ],
    ids=["conjugate", "laplace", "nuts"],
)
def test_reference_regret_on_a_gpu(env, policy, steps, seeds, regret):
    with jax.default_device("gpu"):
        runs = pb.simulate(env, {"ts": policy}, steps=steps, seeds=seeds, record_every=steps)
    assert runs.attrs["device"] == jax.devices("gpu")[0].device_kind
    assert_mean(runs["regret"], *regret)


def test_small_work_runs_on_the_cpu_unless_the_gpu_is_chosen():
    policy, env = thompson(pb.models.Logistic(2, 0)), pb.envs.Bernoulli([0.2, 0.8])
    log = pb.simulate(env, {"ts": policy}, steps=100, seeds=1)
    agent = pb.Agent(policy, n_arms=2, history=log)
    assert agent.choose().probs[1] > 0.9
    assert log.attrs["device"] == agent.posterior().attrs["device"] == "cpu"
    with jax.default_device("gpu"):
        assert pb.Agent(policy, n_arms=2, history=log).choose().probs[1] > 0.9
        assert pb.fit(policy.model, pb.Laplace(), log).attrs["device"] != "cpu"
