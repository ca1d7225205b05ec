"""What can be known of the GPU path without a GPU: its programs are lowered, or run on the CPU."""

import os
import re
import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from helpers import thompson
from jax.extend.core import subjaxprs

import pp_bandits as pb
from pp_bandits.core import runtime
from pp_bandits.core.trees import Packed
from pp_bandits.execute import batches, compiled
from pp_bandits.execute.compiled import call, executable
from pp_bandits.internals.options import FOR_A_CPU, known_options
from pp_bandits.run.learner import prepare
from pp_bandits.run.loop import Loop
from pp_bandits.run.recording import Recorder
from pp_bandits.run.streams import Streams
from pp_bandits.run.tracing import prepare_environment
from tests.whole.test_parts import CASES, LOGISTIC, METHODS, TABLE

DOSE_POLICY = thompson(pb.models.Logistic(3, 6))


def loop_of(policy, env, steps=64):
    data, problem = prepare_environment(env, steps)
    return Loop(data, prepare(policy, problem).learner, Recorder(steps, steps))


def trace_of(*arguments):
    return call.trace(Packed.of(loop_of(*arguments)), np.arange(4, dtype=np.uint32))


def own_network(x, arm, reward=None):
    hidden = jnp.tanh(x @ numpyro.sample("inner", dist.Normal().expand([x.shape[1], 2])))
    logit = hidden @ numpyro.sample("outer", dist.Normal().expand([2]))
    numpyro.sample("reward", dist.Bernoulli(logits=logit * arm), obs=reward)


ALL = CASES | {"own model": (thompson(own_network), TABLE)}
QUICK = ("Laplace", "own model")


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in ALL]
)
def test_for_cuda_products_are_in_full_precision_and_nothing_calls_the_host(name):
    text = trace_of(*ALL[name]).lower(lowering_platforms=("cuda",)).as_text()
    assert "dot_general" in text or name not in QUICK
    assert_suits_cuda(text)


def assert_suits_cuda(text):
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert all("precision = [HIGHEST, HIGHEST]" in each for each in products)
    assert not re.search("callback|lapack", text)


def equations(jaxpr):
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)


def waits_in(jaxpr):
    """A loop of unknown length waits for the host, and so does a conditional."""
    # A choice between platforms is made before the program runs.
    kept = (each for each in equations(jaxpr) if not each.params.get("branches_platforms"))
    return {each.primitive.name for each in kept} & {"while", "cond"}


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("alpha", [1, 0.5])
def test_a_conjugate_run_never_waits_for_the_host(alpha):
    policy = thompson(pb.models.BetaBernoulli(2, alpha=alpha), pb.Conjugate(), 7)
    assert not waits_in(trace_of(policy, pb.envs.Bernoulli([0.4, 0.5])).jaxpr.jaxpr)
    assert waits_in(trace_of(DOSE_POLICY, pb.envs.Dose()).jaxpr.jaxpr)


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("delay", [0, 3, 64])
@pytest.mark.parametrize("stops", [(), (0, 10, 21, 64), tuple(range(65))])
def test_nor_does_it_with_a_delay_or_with_stops(delay, stops):
    every = 1 if len(stops) > 4 else 7
    policy = thompson(pb.models.BetaBernoulli(2), pb.Conjugate(), every)
    env, problem = prepare_environment(pb.envs.Bernoulli([0.4, 0.5]), 64)
    inspect = (lambda state, key: state.rows.count) if stops else None
    learner = prepare(policy, problem, late=delay > 0, inspect=inspect).learner
    loop = Loop(env, learner, Recorder(64, stops=stops), delay=delay)
    assert not waits_in(jax.make_jaxpr(loop)(np.arange(4, dtype=np.uint32)).jaxpr)


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("name", ALL)
def test_between_refits_no_part_waits_for_the_host(name):
    loop = loop_of(*ALL[name])

    def step(state, seed):
        keys = Streams.of(seed)
        now = loop.env.step(loop.env.init(keys.env_init), 0, keys.rounds)[1]
        shown = pb.Context(x=now.means if loop.learner.sees_means else now.x)
        arm = loop.learner.act(state, shown, keys.choices).arm
        row = pb.Observation(x=now.x, arm=arm, reward=now.rewards[arm], prob=now.means[arm])
        return loop.learner.observe(state, row)

    seeds = np.arange(4, dtype=np.uint32)
    states = jax.eval_shape(jax.vmap(lambda seed: loop.learner.init(Streams.of(seed))), seeds)
    waits = waits_in(jax.make_jaxpr(jax.vmap(step))(states, seeds).jaxpr)
    # Within a trial no refit ends its batches, so it asks at each step whether one is full.
    assert waits == ({"while"} if name == "policies.Batched" else set())


@pytest.mark.long
@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.filterwarnings("ignore::pp_bandits.HealthWarning")
@pytest.mark.parametrize("name", METHODS)
def test_every_program_of_fit_and_assess_suits_cuda(name, monkeypatch):
    policy, texts, machine_for = METHODS[name], [], compiled.machine_for

    def lowering(trace, device):
        texts.append(trace.lower(lowering_platforms=("cuda",)).as_text())
        return machine_for(trace, device)

    monkeypatch.setattr(compiled, "machine_for", lowering)
    monkeypatch.setattr(compiled, "active_device", lambda: jax.devices("cpu")[0])
    options = {"steps": 20, "seeds": 2, "reference": policy.inference, "draws": 25}
    assert pb.assess(TABLE, {"p": policy}, **options)["p_best"].notnull().all()
    assert len(texts) >= 3  # The loop, and the two programs of a fit.
    for text in texts:
        assert_suits_cuda(text)


def test_a_checkpoint_from_another_kind_of_device_is_refused_for_that(request, tmp_path):
    def run():
        policies = {"ts": thompson(pb.models.BetaBernoulli(3), pb.Conjugate())}
        pb.simulate(TABLE, policies, steps=5, seeds=2, checkpoint=tmp_path)

    run()
    request.getfixturevalue("as_on_a_gpu")
    with pytest.raises(ValueError, match="kind of device"):
        run()


def test_an_option_that_xla_has_dropped_costs_only_speed(monkeypatch):
    assert known_options(FOR_A_CPU) == FOR_A_CPU
    monkeypatch.setitem(FOR_A_CPU, "xla_cpu_renamed_since", True)
    runs = pb.simulate(pb.envs.Bernoulli([0, 1]), {"p": pb.policies.Fixed(0)}, steps=13, seeds=3)
    assert (runs["regret"][..., -1] == 13).all()


def test_the_suite_shares_a_gpu():
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


@pytest.mark.slow
def test_fixed_loops_give_the_runs_of_the_cpus(request):
    def run():
        policy = thompson(pb.models.BetaBernoulli(2), pb.Conjugate(), 7)
        history = pb.as_log(arm=[0, 1, 1], reward=[1, 0, 1], n_arms=2)
        env = pb.envs.Bernoulli([0.4, 0.5])
        return pb.simulate(env, {"ts": policy}, steps=50, seeds=16, history=history)

    usual = run()
    request.getfixturevalue("as_on_a_gpu")
    xr.testing.assert_equal(run(), usual)


@pytest.mark.slow
@pytest.mark.usefixtures("as_on_a_gpu")
def test_batches_shrink_until_the_compiled_program_fits(monkeypatch):
    loop, cpu = loop_of(thompson(LOGISTIC), TABLE), jax.devices()[0]

    def needed(lanes):
        return executable(loop, np.zeros(lanes, np.uint32), device=cpu).bytes_needed()

    room = needed(64) // 2  # Of which four fifths may be used.
    monkeypatch.setattr(batches, "free_bytes", lambda device: room)
    assert batches.Batches(loop, 64, [cpu]).lanes == 22 and needed(22) < room


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_batch_is_as_wide_as_memory_allows(monkeypatch):
    monkeypatch.setattr(batches, "free_bytes", lambda device: 4 * 10**9)
    for seeds, bytes_a_run, n_batches in ((10**6, 100, 1), (70_000, 100, 1), (70_000, 10**5, 7)):
        lanes = batches.choose_lanes(1, seeds, bytes_a_run, None)
        assert -(-seeds // lanes) == n_batches and lanes * n_batches < 1.13 * seeds


@pytest.fixture
def beside_a_gpu(monkeypatch):
    """JAX's default device is a GPU, which has no `device_kind` to record."""
    # Imported first, so that no module keeps the stand-in.
    assert all(getattr(pb, name) for name in pb.__all__)
    gpu, usual = SimpleNamespace(platform="gpu"), runtime.active_device
    monkeypatch.setattr(
        runtime, "active_device", lambda: usual() if jax.default_device.value else gpu
    )


def test_small_work_goes_to_the_cpu_and_says_so(beside_a_gpu, tmp_path):
    policy = thompson(pb.models.BetaBernoulli(3), pb.Conjugate())
    runs = pb.simulate(TABLE, {"p": policy}, steps=64, seeds=4, propensity_draws=10)
    log = runs.isel(seed=0)
    agent = pb.Agent(policy, n_arms=3)
    agent.update(None, agent.choose().arm, 1)
    agent.save(tmp_path / "agent.nc")
    with warnings.catch_warnings(action="ignore", category=pb.HealthWarning):
        replayed = pb.replay(log, {"p": pb.policies.Fixed(0)}, seeds=2)
    fit = pb.fit(policy.model, policy.inference, log)
    for result in (runs, replayed, fit, pb.load(tmp_path / "agent.nc")):
        assert result.attrs["device"] == "cpu"


@pytest.mark.parametrize(("seeds", "steps", "where"), [(4096, 5000, "gpu"), (64, 10**6, "cpu")])
def test_only_a_study_that_fills_a_gpu_goes_to_it(seeds, steps, where, beside_a_gpu):
    class Asking(pb.policies.Uniform):
        def init(self, problem, key):
            raise ValueError("on the " + ("cpu" if runtime.on_cpu() else "gpu"))

    with pytest.raises(ValueError, match=f"on the {where}"):
        pb.simulate(pb.envs.Bernoulli([0, 1]), {"p": Asking()}, steps=steps, seeds=seeds)


def test_on_a_gpu_references_are_fitted_side_by_side_with_progress(request, tmp_path, capsys):
    def assessed(**options):
        policies = {"p": thompson(pb.models.BetaBernoulli(3), pb.Conjugate())}
        sizes = {"steps": 20, "seeds": 6, "at": [10, 20], "draws": 100}
        return pb.assess(TABLE, policies, reference=pb.Conjugate(), **sizes, **options)

    one_by_one = assessed()
    request.getfixturevalue("as_on_a_gpu")
    together = assessed(batch_size=4, checkpoint=tmp_path, progress=True)
    assert np.allclose(together["mean_shift"], one_by_one["mean_shift"], atol=1e-4, equal_nan=True)
    assert "6 of 6 runs" in capsys.readouterr().err and len(list(tmp_path.glob("*.nc"))) == 2
