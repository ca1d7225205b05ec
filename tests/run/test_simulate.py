import json
import os
import signal
import socket
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from helpers import assert_mean, thompson

import pp_bandits as pb
from pp_bandits.core.trees import Packed
from pp_bandits.execute.compiled import call
from pp_bandits.internals.compiling import batches_lapack
from pp_bandits.run.learner import prepare
from pp_bandits.run.loop import Loop
from pp_bandits.run.recording import Recorder
from pp_bandits.run.tracing import prepare_environment

ARMS = pb.envs.Bernoulli([0.6, 0.2, 0.9])
BETA = thompson(pb.models.BetaBernoulli(3), pb.Conjugate(), refit_every=1)
LOGISTIC = thompson(pb.models.Logistic(3, 6))


@pytest.mark.parametrize(
    ("env", "policy"),
    [
        (ARMS, BETA),
        (pb.envs.Dose(), LOGISTIC),
        pytest.param(pb.envs.Dose(), thompson(pb.models.Ordinal(3, 6)), marks=pytest.mark.long),
    ],
    ids=["conjugate", "laplace", "laplace-generic"],
)
def test_a_seed_gives_one_run_whatever_runs_beside_it(env, policy):
    def run(policies, **options):
        runs = pb.simulate(env, policies, steps=1000, **options).sel(policy="ts", seed=[5, 37])
        return runs[["arm", "reward", "regret", "x"]]

    alone = run({"ts": policy}, seeds=[37, 5])
    xr.testing.assert_equal(alone, run({"ucb": pb.policies.UCB1(), "ts": policy}, seeds=150))
    xr.testing.assert_equal(alone, run({"ts": policy}, seeds=range(3, 40), batch_size=7))
    assert (alone["arm"][0] != alone["arm"][1]).any()


def test_policies_meet_the_same_rounds():
    runs = pb.simulate(ARMS, {"ts": BETA, "last": pb.policies.Fixed(2)}, steps=200, seeds=20)
    same_arm = runs["arm"].values[0] == 2
    assert np.array_equal(runs["reward"].values[0][same_arm], runs["reward"].values[1][same_arm])
    totals = runs["total_reward"].values
    assert np.array_equal(runs["realised_regret"][0], totals[1] - totals[0])


def test_sparse_records_are_those_of_the_full_run():
    policies = {"ts": thompson(pb.models.BetaBernoulli(3), pb.Conjugate(), refit_every=4)}
    full, sparse = (pb.simulate(ARMS, policies, steps=53, seeds=3, record_every=n) for n in (1, 7))
    assert sparse["step"].values.tolist() == [7, 14, 21, 28, 35, 42, 49, 53]
    xr.testing.assert_equal(sparse, full.sel(step=sparse["step"]))
    with pytest.raises(ValueError, match="record_every=1"):
        pb.fit(BETA.model, pb.Conjugate(), sparse.sel(seed=0))


def test_regret_follows_a_moving_best_arm():
    class Swap(pb.Environment):
        n_arms = 2

        def step(self, state, t, key):
            means = jnp.where(t < 5, jnp.array([0.9, 0.1]), jnp.array([0.1, 0.9]))
            return state, pb.Round(x=jnp.zeros(0), rewards=means, means=means)

    runs = pb.simulate(Swap(), {"first": pb.policies.Fixed(0)}, steps=10, seeds=2)
    assert pb.metrics.regret(runs)["mean"].item() == pytest.approx(4.0)
    assert pb.metrics.reward(runs, edges=[0, 4, 10])["mean"].values[0] == pytest.approx(
        [0.9, 1.4 / 6]
    )
    assert pb.metrics.best_arm_share(runs)["mean"].item() == 0.5


def test_regret_stays_right_over_a_million_steps():
    runs = pb.simulate(
        pb.envs.Bernoulli([0.5, 0.6]),
        {"p": pb.policies.Fixed(0)},
        steps=10**6,
        seeds=1,
        record_every=10**6,
    )
    assert runs["regret"].item() == pytest.approx(1e5, rel=1e-5)


def test_intervals_over_seeds_cover_at_their_rate():
    values = xr.DataArray(np.random.default_rng(0).normal(size=(4000, 5)), dims=("trial", "seed"))
    summary = pb.metrics.over_seeds(values)
    assert_mean((summary["lower"] < 0) & (summary["upper"] > 0), 0.95)


def test_propensities_are_recorded_where_known_or_asked_for():
    policies = {"ts": BETA, "epsilon": pb.policies.EpsilonGreedy(epsilon=0.3)}
    plain, asked = (
        pb.simulate(ARMS, policies, steps=20, seeds=500, propensity_draws=n) for n in (0, 100)
    )
    assert plain["prob"][0].isnull().all()
    assert np.unique(plain["prob"][1].round(5)).tolist() == pytest.approx([0.1, 0.8, 1])
    assert (plain["arm"] == asked["arm"]).all()
    assert_mean(((asked["arm"] == 1) / asked["prob"])[0, :, :3], 1)


def test_labelled_rows_are_shuffled_and_met_once():
    env = pb.envs.Labelled(np.arange(30.0)[:, None], ["b", "a", "a"] * 10)
    runs = pb.simulate(env, {"a": pb.policies.Fixed(0)}, steps=30, seeds=2)
    order = runs["x"].values[..., 0]
    assert (np.sort(order) == np.arange(30)).all() and (order[0] != order[1]).any()
    assert (runs["row"] == order).all() and (runs["reward"][0] == (order % 3 > 0)).all()


def test_gaussian_rewards_have_their_mean_and_noise():
    runs = pb.simulate(
        pb.envs.Gaussian([[1, 2], [0, 0]], noise=3),
        {"p": pb.policies.Fixed(0)},
        steps=100,
        seeds=100,
    )
    noise = runs["reward"][0] - runs["x"].values @ [1, 2]
    assert_mean(noise, 0)
    assert_mean(noise**2, 9)


def test_a_policy_changed_in_place_is_not_served_stale_code():
    class Mutable(pb.policies.Uniform):
        def choose(self, state, x, key):
            return pb.Choice(arm=self.favourite)

    policy = Mutable()
    for arm in (0, 2):
        policy.favourite = arm
        assert (pb.simulate(ARMS, {"p": policy}, steps=3, seeds=1)["arm"] == arm).all()


@pytest.mark.long
def test_an_arm_that_never_fails_is_no_reason_for_float64():
    env = pb.envs.Bernoulli([0.9999, 0.5])
    runs = pb.simulate(env, {"first": pb.policies.Fixed(0)}, steps=20, seeds=2)
    assert runs.attrs["dtype"] == "float32" and (runs["reward"] == 1).all()


def test_float64_on_request():
    with jax.enable_x64(True):
        runs = pb.simulate(pb.envs.Dose(), {"ts": LOGISTIC}, steps=100, seeds=2)
    assert runs.attrs["dtype"] == "float64" and runs["regret"].dtype == np.float64
    assert runs["failed_fits"].sum() == 0 and not jax.enable_x64.value


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pb.envs.Bernoulli([0.5, 1.2]), "mean of arm 1 must be a number from 0 to 1"),
        (lambda: pb.envs.Bernoulli([]), "number of means"),
        (lambda: pb.envs.Labelled([[1], [np.nan]], [0, 1]), "x is nan at row 1, column 0"),
        (lambda: pb.envs.Labelled([[1], [2]], [1, 2]), "no row has label 0"),
        (lambda: pb.simulate(ARMS, {"ts": BETA}, steps=0, seeds=1), "steps must be"),
        (lambda: pb.simulate(ARMS, {"ts": BETA}, steps=5, seeds=[1, 1]), "seeds must all differ"),
        (lambda: pb.simulate(ARMS, {"ts": BETA}, steps=5, seeds=[]), "seeds must be"),
        (lambda: pb.simulate(ARMS, BETA, steps=5, seeds=1), "must be a dict"),
        (lambda: pb.simulate(ARMS, {"p": pb.policies.Fixed(3)}, steps=5, seeds=1), "fixed arm"),
        (
            lambda: pb.simulate(
                pb.envs.Labelled([[1], [2]], [0, 1]), {"p": pb.policies.Uniform()}, steps=3, seeds=1
            ),
            "has 2 rows",
        ),
        (lambda: pb.simulate(ARMS, {"ts": BETA}, steps=10**6, seeds=10**6), "GB.*record_every="),
        (
            lambda: pb.simulate(
                pb.envs.Dose(), {"ts": LOGISTIC}, steps=10**9, seeds=99, record_every=10**9
            ),
            "fewer steps",
        ),
        (lambda: pb.as_log(arm=[0, 5], reward=[1, 1], n_arms=3), "arm is 5 at row 1"),
        (
            lambda: pb.fit(
                BETA.model, pb.Conjugate(), pb.as_log(arm=[0, 1], reward=[1, 7], n_arms=3)
            ),
            "reward is 7 at row 1",
        ),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("env", [ARMS, pb.envs.Gaussian([[1], [2]])])
def test_runs_save_and_load(env, tmp_path):
    runs, path = (
        pb.simulate(env, {"é=1": pb.policies.UCB1()}, steps=9, seeds=2),
        tmp_path / "runs.nc",
    )
    pb.save(runs, path)
    xr.testing.assert_identical(pb.load(path), runs)
    runs.assign_attrs(pp_bandits_format=99).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="format version 99"):
        pb.load(path)


STUDY = """
import signal, sys, jax, pp_bandits as pb
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
out, folder, *cluster = sys.argv[1:]
if cluster:
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(cluster[0], 2, int(cluster[1]), coordinator_bind_address=cluster[0],
                               cluster_detection_method="deactivate")
policy = pb.Bayes(pb.models.Logistic(3, 6), pb.Laplace(), pb.rules.Thompson(), refit_every=10)
policies = {"ts": policy, "ucb": pb.policies.UCB1()}
runs = pb.simulate(pb.envs.Dose(), policies, steps=3000, seeds=320, record_every=30,
                   checkpoint=folder or None)
pb.save(runs, out)
assert not {"arviz_base", "arviz_stats", "matplotlib"} & set(sys.modules)
"""


def start_study(*args, **env):
    return subprocess.Popen([sys.executable, "-c", STUDY, *map(str, args)], env=os.environ | env)


@pytest.fixture(scope="module")
def whole_study():
    policies = {"ts": LOGISTIC, "ucb": pb.policies.UCB1()}
    return pb.simulate(pb.envs.Dose(), policies, steps=3000, seeds=320, record_every=30)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_study_resumes_to_the_same_result(whole_study, tmp_path, stop):
    folder, out = tmp_path / "batches", tmp_path / "runs.nc"
    process = start_study(out, folder)
    while not list(folder.glob("batch-0-*.nc")):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(stop)
    process.wait()
    kept = {file: file.stat().st_ino for file in folder.glob("batch-*.nc")}
    assert not out.exists() and start_study(out, folder).wait() == 0
    assert len(list(folder.glob("batch-*.nc"))) > len(kept)
    assert all(file.stat().st_ino == inode for file, inode in kept.items())
    xr.testing.assert_identical(pb.load(out), whole_study)


def test_a_folder_with_other_settings_is_refused(tmp_path):
    def run(steps=20, arm=0):
        class Edited(pb.policies.Uniform):
            choose = eval(f"lambda *_: pb.Choice(arm={arm})")

        return pb.simulate(ARMS, {"p": Edited()}, steps=steps, seeds=3, checkpoint=tmp_path)

    xr.testing.assert_identical(run(), run())
    with pytest.raises(ValueError, match="steps differs"):
        run(steps=21)
    with pytest.raises(ValueError, match="code differs"):
        run(arm=1)
    assert json.loads((tmp_path / "settings.json").read_text())["steps"] == 20


@pytest.mark.slow
@pytest.mark.every_python
def test_two_processes_give_the_runs_of_one(whole_study, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # The second has more workers, and so would choose smaller batches.
    devices = [{"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": count} for count in "15"]
    processes = [
        start_study(tmp_path / f"{rank}.nc", "", address, rank, **devices[rank])
        for rank in range(2)
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for rank in range(2):
        xr.testing.assert_equal(pb.load(tmp_path / f"{rank}.nc"), whole_study)


@pytest.mark.slow
@pytest.mark.every_python
def test_several_local_devices_give_the_runs_of_one(whole_study, tmp_path):
    assert (
        start_study(tmp_path / "runs.nc", "", JAX_NUM_CPU_DEVICES="3", JAX_PLATFORMS="cpu").wait()
        == 0
    )
    xr.testing.assert_equal(pb.load(tmp_path / "runs.nc"), whole_study)


@pytest.mark.parametrize("model", [pb.models.Logistic(3, 30), pb.models.Ordinal(3, 30)])
def test_fits_make_no_batched_lapack_call_since_those_can_deadlock(model):
    env, problem = prepare_environment(pb.envs.Gaussian(np.zeros((3, 30))), 20)
    loop = Loop(env, prepare(thompson(model), problem).learner, Recorder(20, 20))
    lowered = call.lower(Packed.of(loop), np.arange(16, dtype=np.uint32))
    assert not batches_lapack(lowered)


def test_a_users_batched_lapack_call_is_noticed():
    lowered = jax.jit(jax.vmap(jax.numpy.linalg.cholesky)).lower(np.ones((16, 30, 30)))
    assert batches_lapack(lowered) == (jax.default_backend() == "cpu")


@pytest.mark.parametrize("one", [{"policy": "worst"}, {"seed": 1}, {"policy": "worst", "seed": 1}])
def test_one_policy_or_one_seed_can_be_summarised_and_drawn(one):
    runs = pb.simulate(ARMS, {"worst": pb.policies.Fixed(1)}, steps=10, seeds=2).sel(one)
    assert pb.metrics.regret(runs)["median"].item() == pytest.approx(7)
    assert pb.plots.regret(runs).axes[0].lines[0].get_ydata()[-1] == pytest.approx(7)
    assert pb.plots.best_arm_share(runs).axes[0].lines[0].get_ydata()[-1] == 0
    assert [bar.get_height() for bar in pb.plots.arm_shares(runs).axes[0].patches] == [0, 1, 0]
