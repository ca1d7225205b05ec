"""Randomness that never restarts, and files that lose neither rows nor permissions."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import assert_mean, counts, thompson
from jax.scipy.special import ndtr

import pp_bandits as pb

EVEN = pb.as_log(arm=[0, 1, 2] * 4, reward=[0] * 6 + [1] * 6, n_arms=3)


def assert_even(arms):
    """Unseeded, so the bound is one that chance passes less than once in 1e8 runs."""
    assert np.bincount(arms, minlength=3).min() >= 2 and len(arms) >= 60


@pytest.mark.slow
def test_an_agent_made_afresh_for_each_patient_still_randomises(tmp_path):
    assert_even([pb.Agent(counts(3), n_arms=3, history=EVEN).choose().arm for _ in range(60)])
    pb.Agent(counts(3), n_arms=3).save(tmp_path / "a.nc")
    assert_even([pb.Agent.load(tmp_path / "a.nc", counts(3)).choose().arm for _ in range(60)])


def first_allocations(**options):
    trial = pb.Trial(counts(3), looks=[300])
    return pb.Agent(trial, n_arms=3, **options).choose(np.zeros((300, 0))).arm


def test_only_a_seed_repeats_allocations_and_a_longer_history_changes_them():
    assert (first_allocations() != first_allocations()).mean() > 0.4
    assert (first_allocations(seed=1) == first_allocations(seed=1)).all()
    short, longer = (first_allocations(seed=1, history=EVEN.head(step=n)) for n in (6, 9))
    for lag in (0, 3):
        assert_mean(short[lag:] == longer[: 300 - lag], 1 / 3)


def test_a_seeded_agent_whose_choices_are_never_saved_moves_on_with_its_rows(tmp_path):
    path, policy, arms = tmp_path / "a.nc", pb.policies.Uniform(), []
    pb.Agent(policy, n_arms=3, seed=4).save(path)
    for _ in range(60):
        arms.append(pb.Agent.load(path, policy).choose().arm)
        agent = pb.Agent.load(path, policy)
        agent.update(None, arms[-1], 1)
        agent.save(path)
    assert_even(arms)


def test_a_run_continued_from_its_own_log_is_the_longer_run():
    def run(steps, history=None):
        env = pb.envs.Bernoulli([0.4, 0.5, 0.6])
        return pb.simulate(env, {"p": counts(3)}, steps=steps, seeds=1, history=history)

    whole, rest = run(200), run(100, run(100))
    for name in ("arm", "reward"):
        assert (rest[name].values == whole[name].values[..., 100:]).all()


@pytest.mark.parametrize("n_rows", [500, 1])
def test_a_second_writer_is_refused_even_if_its_row_looks_the_same(n_rows, tmp_path):
    path = tmp_path / "a.nc"
    pb.Agent(counts(3), n_arms=3, history=EVEN).save(path)
    first, second = (pb.Agent.load(path, counts(3)) for _ in range(2))
    first.update(None, [0] * n_rows, [1] * n_rows)
    first.save(path)
    second.update(None, 0, 1)
    with pytest.raises(ValueError, match=r"To merge.*slice\(12, None\)"):
        second.save(path)
    with pytest.raises(ValueError, match="which saving would lose"):
        pb.Agent(counts(3), n_arms=3).save(path)
    first.save(path)
    assert pb.load(path).sizes["step"] == 12 + n_rows
    second.save(path, overwrite=True)
    assert pb.load(path).sizes["step"] == 13


WRITER = """
import sys, pp_bandits as pb
done = 0
while done < 15:
    agent = pb.Agent.load(sys.argv[1], pb.policies.Uniform())
    agent.update(None, int(sys.argv[2]), 1)
    try:
        agent.save(sys.argv[1])
        done += 1
    except ValueError as error:
        assert "To merge" in str(error)
"""


@pytest.mark.slow
def test_processes_that_merge_as_told_lose_no_row(tmp_path):
    path = tmp_path / "a.nc"
    pb.Agent(pb.policies.Uniform(), n_arms=3).save(path)
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, path, arm]) for arm in "012"]
    assert [each.wait() for each in writers] == [0, 0, 0]
    assert np.bincount(pb.load(path)["arm"]).tolist() == [15] * 3


@pytest.mark.parametrize("write", [pb.Agent(counts(3), n_arms=3).save, lambda p: pb.save(EVEN, p)])
def test_a_file_keeps_its_mode_and_its_link(write, tmp_path):
    real, link = tmp_path / "real.nc", tmp_path / "link.nc"
    real.touch(0o600)
    link.symlink_to(real)
    write(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert "reward" in pb.load(real)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a regular file"):
        write(tmp_path / "pipe")


def test_agents_with_their_own_models_can_have_a_thread_each():
    def play(prior):
        def model(x, arm, reward=None):
            p = numpyro.sample("p", dist.Beta(prior, 1).expand([2]))
            numpyro.sample("reward", dist.Bernoulli(p[arm]), obs=reward)

        agent = pb.Agent(thompson(model, pb.Conjugate(), 1), n_arms=2, seed=0)
        for _ in range(30):
            arm = agent.choose().arm
            agent.update(None, arm, arm)
        return agent.log["arm"].values.tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(play, (1.0, 2.0))) == [play(1.0), play(2.0)]
    assert not numpyro.primitives._PYRO_STACK


@pytest.mark.slow
def test_a_row_that_the_model_rounds_away_leaves_the_agent_and_its_file_usable(tmp_path):
    def probit(x, arm, reward=None):
        w = numpyro.sample("w", dist.Normal().expand([2]).to_event())
        numpyro.sample("reward", dist.Bernoulli(probs=ndtr(w[arm] * x[:, 0])), obs=reward)

    rng, policy = np.random.default_rng(0), thompson(probit)
    x = rng.normal(size=(1100, 1))
    arm, reward = rng.integers(2, size=1100), rng.normal(size=1100) < x[:, 0]
    x[600], reward[600] = 25, 0
    agent = pb.Agent(policy, n_arms=2, n_features=1)
    agent.update(x[:600], arm[:600], reward[:600])
    with pytest.warns(pb.HealthWarning, match="rounds to 0"):
        agent.update(x[600:], arm[600:], reward[600:])
    agent.save(tmp_path / "a.nc")
    with pytest.warns(pb.HealthWarning, match="rounds to 0"):
        loaded = pb.Agent.load(tmp_path / "a.nc", policy)
    assert loaded.log.sizes["step"] == 1100 and loaded.choose([1]).arm in (0, 1)
