"""What must hold for any study, whatever its model, method, rule and settings."""

import pickle
import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import studies
import xarray as xr
from helpers import Forwarding, subclassed
from studies import KINDS, N_ARMS, SAMPLERS, STEPS, draw_study, neighbours

import pp_bandits as pb

# Untidy arms may rightly be warned of.
pytestmark = pytest.mark.filterwarnings("ignore::pp_bandits.HealthWarning")
QUICK, WIDE = (0, 3), 28
STUDIES = [
    pytest.param(study, id=str(study), marks=() if study.seed in QUICK else pytest.mark.long)
    for study in map(draw_study, range(WIDE))
]
REPEATS = 4000
any_study = pytest.mark.parametrize("study", STUDIES)


@any_study
def test_order_does_not_matter(study, tmp_path):
    command = [sys.executable, studies.__file__, str(study.seed), tmp_path / "runs"]
    subprocess.run(command, check=True, capture_output=True)
    first_in_a_process = pickle.loads((tmp_path / "runs").read_bytes())
    for neighbour in neighbours(study):
        neighbour.simulate()
        xr.testing.assert_identical(study.simulate(), first_in_a_process)


def standing(study, policy=None):
    """After one log: each arm's chance at the next choice, by name; and how a trial stands."""
    agent = study.agent(policy, seed=0, propensity_draws=REPEATS, history=study.log(40))
    x, _, _, available = (each[40] for each in study.rounds())
    chances = agent.choose(x, available=available if study.has_mask else None).probs
    assert ((chances >= 0) & (chances <= 1)).all() and chances.sum() == pytest.approx(1)
    return chances[np.argsort(study.order)], (agent.ending, agent.dropped)


def assert_alike(study, one, other):
    # Two sets of repeats differ, and so do two sets of a sampler's draws.
    draws = 500 if study.method in SAMPLERS else REPEATS
    if study.method in SAMPLERS and one[1] != other[1]:
        return  # A chance lay within the sampler's error of a threshold.
    assert one[1] == other[1]
    assert one[0] == pytest.approx(other[0], abs=4 * np.sqrt(2 * 0.25 / draws))


@any_study
def test_the_arms_names_do_not_matter(study):
    usual, renamed = study.simulate(), replace(study, names=("2", "0", "a, b")).simulate()
    for name, values in usual.data_vars.items():
        assert np.array_equal(values, renamed[name], equal_nan=values.dtype.kind == "f"), name


@any_study
def test_the_arms_order_and_the_rewards_unit_do_not_matter(study):
    usual = standing(study)
    order = (2, 1, 0) if study.kind == "ordinal" else (1, 2, 0)
    assert_alike(study, usual, standing(replace(study, order=order)))
    if not KINDS[study.kind].is_binary:
        for unit, origin in ((1e-4, 0), (300, -5000)):
            assert_alike(study, usual, standing(replace(study, unit=unit, origin=origin)))


@any_study
def test_a_sweeps_point_and_a_resumed_run_are_the_simulation(study, tmp_path):
    runs = study.simulate(checkpoint=tmp_path, batch_size=2)
    max(tmp_path.glob("*.nc")).unlink()
    xr.testing.assert_identical(study.simulate(checkpoint=tmp_path, batch_size=2), runs)

    def point(shift):
        other = replace(study, seed=study.seed + shift)
        return other.env(), {"p": other.policy()}

    swept = pb.sweep(point, {"shift": [1000, 0]}, **study.options).sel(shift=0)
    for name, values in runs.data_vars.items():
        assert np.array_equal(values, swept[name], equal_nan=values.dtype.kind == "f"), name


@any_study
def test_an_agent_is_the_simulation_and_a_history_is_its_updates(study):
    run, env = study.simulate().isel(policy=0, seed=1), study.env()
    agent = study.agent(seed=1, propensity_draws=8, history=study.history)
    arms = []
    for t in range(int(run.get("size", STEPS))):
        choice = agent.choose(env.x[t], available=env.available[t] if study.has_mask else None)
        arms.append(choice.arm)
        assert choice.prob == pytest.approx(run["prob"][t].item(), abs=1e-3)
        if (due := t - study.delay) >= 0:
            agent.update(env.x[due], arms[due], env.rewards[due, arms[due]])
    assert arms == run["arm"].values[: len(arms)].tolist()
    if arms:
        assert 0 < run["prob"].min() <= run["prob"].max() <= 1
    else:  # The history alone reached the first look, and ended the trial.
        assert agent.ending and agent.ending == run["ending"].item()

    log, updated = study.log(40), study.agent(seed=0, propensity_draws=REPEATS)
    updated.update(log["x"], log["arm"], log["reward"])
    x, _, _, available = (each[40] for each in study.rounds())
    chances = updated.choose(x, available=available if study.has_mask else None).probs
    assert_alike(study, standing(study), (chances, (updated.ending, updated.dropped)))


def plainly_wrapped(role, part):
    class Rule(pb.Rule):
        def choose(self, belief, key):
            return part.choose(belief, key)

    def model(x, arm, reward=None):
        part(x, arm, reward)

    wrappers = {"model": lambda _: model, "rule": lambda _: Rule(), "method": Forwarding}
    return wrappers.get(role, pb.policies.Wrapper)(part)


@any_study
def test_a_subclass_and_a_plain_wrapper_are_the_built_in(study):
    children = {"p": study.policy(lambda role, part: subclassed(part))}
    runs = pb.simulate(study.env(), children, **study.options)
    assert (runs["arm"] == study.simulate()["arm"]).all()
    # A wrapper's answers come from draws, whose noise would tip a rule that takes the highest.
    study = replace(study, rule="Thompson", trial=None)
    assert_alike(study, standing(study), standing(study, study.policy(plainly_wrapped)))


@any_study
def test_chances_lie_between_0_and_1(study):
    """With the arms far apart too, where sums round past 1."""
    policy, log = replace(study, trial=None, batch=None).policy(), study.log(60)
    problem = pb.Problem(n_arms=N_ARMS, n_features=log.sizes["feature"], capacity=60)

    @jax.jit
    def chances(reward, key):
        rows = {name: jnp.asarray(log[name].values) for name in ("x", "arm", "prob")}
        seen = pb.Observation(**rows, reward=reward)
        state = policy.init(problem, key)
        state = jax.lax.scan(lambda now, row: (policy.update(now, row), None), state, seen)[0]
        belief = policy.belief(policy.refit(state, key), pb.Context(x=seen.x[0]), key)
        margins = [belief.p_ahead(m) for m in (0, 0.1, -0.9)] + [
            belief.p_within(m) for m in (0.01, 9)
        ]
        return belief.p_best, jnp.exp(belief.log_p_best), belief.rewards_if_best[0], *margins

    for reward in (log["reward"].values, 1.0 * (log["arm"].values == 1)):
        for each in chances(jnp.asarray(reward, float), jax.random.key(study.seed)):
            assert 0 <= each.min() <= each.max() <= 1


class Untidy(pb.Environment):
    """Arm 1 is the better: noisier by a hundred times, or paying twice as often among zeros."""

    n_arms = 2

    def __init__(self, world, model, unit, origin):
        self.is_quiet, self.unit, self.origin = world == "quiet and noisy", unit, origin
        self.n_arm_features = 2 * getattr(model, "pooled", False)
        self.n_features = getattr(model, "n_features", 0) - self.n_arm_features

    def step(self, state, t, key):
        for_x, for_rewards = jax.random.split(key)
        x = jax.random.normal(for_x, [self.n_features]).at[:1].set(1)
        if self.is_quiet:
            means = jnp.array([0, 0.4])
            rewards = means + jnp.array([0.01, 1]) * jax.random.normal(for_rewards, [2])
        else:
            means = jnp.array([0.04, 0.08])
            rewards = jax.random.bernoulli(for_rewards, means)
        rewards, means = (self.origin + self.unit * each for each in (rewards, means))
        arm_x = jnp.eye(2) if self.n_arm_features else None
        return state, pb.Round(x=x, rewards=rewards, means=means, arm_x=arm_x)


def untidy_cases():
    models = pb.models
    of_numbers = {
        "Normal": (models.Normal(2), pb.Conjugate()),
        "Linear": (models.Linear(2, 2), pb.Conjugate()),
        "Linear, pooled": (models.Linear(2, 2, pooled=True), pb.Conjugate()),
        "Linear, no features": (models.Linear(2, 0), pb.Laplace()),
        "Linear, noise=None": (models.Linear(2, 2, noise=None), pb.Variational()),
        "Normal, SMC": (models.Normal(2), pb.SMC(n_particles=128)),
        "Normal, wrapped": (models.Normal(2), Forwarding(pb.Conjugate())),
    }
    of_successes = {
        "BetaBernoulli": (models.BetaBernoulli(2), pb.Conjugate()),
        "Logistic": (models.Logistic(2, 2), pb.Laplace()),
        "Hierarchical": (models.Hierarchical(2, 0), pb.Laplace()),
    }
    rng = np.random.default_rng(0)
    for name, parts in (of_numbers | of_successes).items():
        marks = () if name in ("Normal", "Linear", "BetaBernoulli") else pytest.mark.long
        for world in ("mostly zero", "quiet and noisy")[: 1 + (name in of_numbers)]:
            unit = 10 ** rng.uniform(-3, 3) if name in of_numbers else 1
            origin = unit * rng.choice([0, 20]) * (name in of_numbers and "pooled" not in name)
            env = Untidy(world, parts[0], unit, origin)
            yield pytest.param(*parts, env, id=f"{name}; {world}", marks=marks)


@pytest.mark.parametrize(("model", "method", "env"), list(untidy_cases()))
def test_thompson_seldom_gives_up_the_best_arm(model, method, env):
    policy = pb.Bayes(model, method, pb.rules.Thompson())
    runs = pb.simulate(env, {"p": policy}, steps=3000, seeds=256, record_every=500)
    late = runs["best_pulls"].values[0, :, -1] - runs["best_pulls"].values[0, :, -2]
    print(f"{(late < 100).mean():.1%}")
    assert (late < 100).mean() < 0.03


@pytest.mark.parametrize("study", STUDIES[:2])
def test_klucb_is_the_same_in_a_simulation_an_agent_and_batches_of_one(study):
    study = replace(study, kind="beta")
    policies = {"p": pb.policies.KLUCB(), "ones": pb.policies.Batched(pb.policies.KLUCB(), 1)}
    runs, env = pb.simulate(study.env(), policies, **study.options), study.env()
    assert (runs["arm"][0] == runs["arm"][1]).all()
    assert (runs["simple_regret"] >= 0).all() and (runs["correct_selection"] <= 1 + 1e-6).all()
    agent, arms = study.agent(policies["p"], history=study.history), runs["arm"].values[0, 0]
    for t in range(STEPS):
        assert agent.choose(available=env.available[t] if study.has_mask else None).arm == arms[t]
        if (due := t - study.delay) >= 0:
            agent.update(None, arms[due], env.rewards[due, arms[due]])
