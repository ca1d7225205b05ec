"""What can be known of the GPU path without a GPU: its programs are lowered, or run on the CPU."""

import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from helpers import assert_mean, thompson
from jax import lax
from jax.extend.core import subjaxprs
from test_parts import CASES, LOGISTIC, METHODS, TABLE

import pp_bandits as pb
from pp_bandits.core.trees import Packed
from pp_bandits.execute import batches, compiled
from pp_bandits.execute.compiled import call, executable
from pp_bandits.internals.options import FOR_A_CPU, known_options
from pp_bandits.run.learner import prepare
from pp_bandits.run.loop import Loop
from pp_bandits.run.recording import Recorder
from pp_bandits.run.streams import Streams
from pp_bandits.run.tracing import prepare_environment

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
    assert not waits_in(jax.make_jaxpr(jax.vmap(step))(states, seeds).jaxpr)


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
@pytest.mark.usefixtures("as_on_a_gpu")
def test_5000_logistic_steps_wait_for_the_host_at_most_9000_times(monkeypatch):
    turns, while_loop, fori_loop = [], lax.while_loop, lax.fori_loop

    def counted(body):
        return lambda *state: (jax.debug.callback(lambda: turns.append(1)), body(*state))[1]

    def counted_fori(first, end, body, state):
        return fori_loop(first, end, body if isinstance(end, int) else counted(body), state)

    monkeypatch.setattr(lax, "while_loop", lambda go, body, at: while_loop(go, counted(body), at))
    monkeypatch.setattr(lax, "fori_loop", counted_fori)
    jax.clear_caches()
    loops = equations(trace_of(DOSE_POLICY, pb.envs.Dose(), 5000).jaxpr.jaxpr)
    for loop in (each for each in loops if each.primitive.name == "while"):
        assert any("callback" in e.primitive.name for e in loop.params["body_jaxpr"].jaxpr.eqns)
    seeds = np.arange(64, dtype=np.uint32)
    runs = executable(loop_of(DOSE_POLICY, pb.envs.Dose(), 5000), seeds)(seeds)[0].records["policy"]
    jax.effects_barrier()
    jax.clear_caches()
    print(len(turns), "turns")
    assert 1000 <= len(turns) <= 9000
    assert_mean(runs["regret"], 246.8, 1.3)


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

    room = needed(64) // 2
    monkeypatch.setattr(batches, "free_bytes", lambda device: room)
    assert batches.Batches(loop, 64, [cpu]).lanes == 16 and needed(16) < room
