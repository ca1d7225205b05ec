"""SMC's steps one by one, and its two forms, the CPU's and the GPU's, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import quadrature
from jax.extend.core import subjaxprs
from scipy import special

import pp_bandits as pb
from pp_bandits.inference import smc
from pp_bandits.inference.tempering import LogTerms
from pp_bandits.kernels import queueing
from pp_bandits.model.reading import target_for

N = 1024
MODELS = {
    "by arm": (pb.models.Logistic(3, 2), 3),
    "one block": (pb.models.Logistic(1, 2), 1),
    "ordinal": (pb.models.Ordinal(3, 2), 3),
}


@pytest.fixture(params=["CPU", "GPU"])
def either_form(request):
    if request.param == "GPU":
        request.getfixturevalue("as_on_a_gpu")


def particles_with(log_likelihood):
    return smc.Particles(
        points=jnp.arange(N, dtype=float)[None],
        log_weights=jnp.zeros(N),
        log_terms=LogTerms(previous=jnp.zeros(N), increment=jnp.asarray(log_likelihood, float)),
        exponent=jnp.zeros(()),
        step_size=jnp.ones(()),
        stages=jnp.int32(0),
        is_unmixed=jnp.array(False),
    )


def ess_of(log_weights):
    return 1 / (special.softmax(log_weights) ** 2).sum() / N


def test_resampling_copies_each_particle_as_often_as_its_weight_asks():
    log_likelihood = np.random.default_rng(0).normal(size=N)
    weighted = jax.jit(smc.reweight)(particles_with(log_likelihood), 1.0)
    assert np.isclose(smc.relative_ess(weighted), ess_of(log_likelihood), rtol=1e-4)
    resampled = jax.jit(smc.resample)(weighted, jax.random.key(0))
    ancestors = np.asarray(resampled.points[0], int)
    copies = np.bincount(ancestors, minlength=N)
    assert (abs(copies - N * special.softmax(log_likelihood)) < 1).all()
    assert np.allclose(resampled.log_terms.increment, log_likelihood[ancestors])
    assert smc.relative_ess(resampled) == 1


@pytest.mark.parametrize("spread", [0.1, 10, 1e12])
def test_tempering_lets_in_as_much_as_leaves_enough_particles(spread):
    log_likelihood = spread * np.random.default_rng(0).normal(size=N)
    rise = jax.jit(smc.tempered_rise)(particles_with(log_likelihood)).item()
    assert ess_of(rise * log_likelihood) >= smc.LEAST_ESS
    assert rise == 1 or ess_of(1.02 * rise * log_likelihood) < smc.LEAST_ESS


def random_rows(n_arms, n_rows):
    rng = np.random.default_rng(0)
    return pb.Rows(
        x=rng.normal(size=(n_rows, 2)).astype(np.float32),
        arm=rng.choice(n_arms, n_rows, p=special.softmax(2.0 * np.arange(n_arms))).astype(np.int32),
        reward=rng.integers(2, size=n_rows).astype(np.float32),
        count=np.int32(n_rows - 50),
    )


@pytest.mark.usefixtures("either_form")
@pytest.mark.parametrize("name", MODELS)
def test_a_blocks_likelihood_is_the_sum_over_its_own_rows(name):
    model, n_arms = MODELS[name]
    target = target_for(model, n_arms, 2)
    rows = random_rows(n_arms, 700)
    block = len(target.blocks) - 1
    thetas = np.random.default_rng(1).normal(size=(5, target.size)).astype(np.float32)
    of_rows = jax.jit(jax.vmap(lambda t: target.log_likelihood(t, rows.x, rows.arm, rows.reward)))
    each_row = np.where((rows.arm == block) | (block == 0), of_rows(thetas), 0)
    total = functools.partial(
        jax.jit(target.block_log_likelihood), block, thetas[:, target.blocks[block]].T, rows
    )
    assert np.allclose(total(), each_row[:, :650].sum(1), rtol=1e-4)
    assert np.allclose(total(np.int32(613)), each_row[:, 613:650].sum(1), rtol=1e-4)


def equations(jaxpr):
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("name", MODELS)
def test_on_a_gpu_new_rows_take_one_loop_and_little_memory_however_many_came_before(name):
    model, n_arms = MODELS[name]
    target = target_for(model, n_arms, 2)
    points = jnp.zeros((target.blocks.shape[1], N))
    rows = random_rows(n_arms, 100_000)
    traced = jax.make_jaxpr(target.block_log_likelihood)(0, points, rows, rows.count - 10)
    steps = list(equations(traced.jaxpr))
    assert [each.primitive.name for each in steps if each.primitive.name in ("while", "scan")] == [
        "while"
    ]
    assert max(result.aval.size for each in steps for result in each.outvars) <= 16 * points.size


def moments_in_a_batch(policy, arms, rewards):
    """Of each arm's logit, `[run, arm]`, after runs with these rewards; and their last states."""
    problem = pb.Problem(n_arms=2, n_features=0, capacity=len(arms))

    def observe(state, row):
        arm, reward = row
        seen = pb.Observation(x=jnp.zeros(0), arm=arm, reward=reward, prob=jnp.ones(()))
        return policy.update(state, seen), None

    def digest(state, batch):
        rows, key = batch
        return policy.refit(jax.lax.scan(observe, state, rows)[0], key), None

    def run(rewards, key):
        rows = arms.reshape(-1, 10), rewards.reshape(-1, 10)
        keys = jax.random.split(key, len(arms) // 10)
        state = jax.lax.scan(digest, policy.init(problem, key), (rows, keys))[0]
        thetas = policy.posterior(state).draws(key, 20_000)
        return thetas.mean(0), thetas.std(0), policy.health(state), policy.quantities(state)

    return jax.jit(jax.vmap(run))(rewards, jax.random.split(jax.random.key(0), len(rewards)))


def assert_exact(means, sds, arms, rewards, weights):
    """Within the bound that `test_populations.py` holds a loop to, under a prior of sd 5."""
    for run, arm in np.ndindex(means.shape):
        wins = (weights * rewards[run])[arms == arm].sum()
        pulls = weights[arms == arm].sum()

        def log_density(logit, wins=wins, pulls=pulls):
            return wins * logit - pulls * np.logaddexp(0, logit) - logit**2 / 50

        mean, sd = quadrature(log_density, -30, 30)
        assert abs(means[run, arm] - mean) < 0.2 * sd
        assert abs(sds[run, arm] / sd - 1) < 0.2


ARMS = np.tile(np.array([0, 1, 1], np.int32), 40)
CHANCES = np.array([0, 0.5, 0.1, 0.5, 1])
REWARDS = (np.random.default_rng(0).random((5, 120)) < CHANCES[:, None]).astype(np.float32)
WIDE = pb.models.Logistic(2, 0, prior_scale=5)


@pytest.mark.usefixtures("either_form")
@pytest.mark.parametrize("discount", [1, pytest.param(0.97, marks=pytest.mark.slow)])
def test_runs_in_one_batch_each_reach_their_own_posterior(discount, monkeypatch):
    monkeypatch.setattr(queueing, "FEWEST_SLOTS", 3)  # So that the ten blocks must queue.
    policy = pb.Bayes(WIDE, pb.SMC(), pb.rules.Thompson(), discount=discount)
    means, sds, health, _ = moments_in_a_batch(policy, ARMS, REWARDS)
    assert_exact(means, sds, ARMS, REWARDS, weights=discount ** np.arange(120.0)[::-1])
    assert not any(count.any() for count in health.values())


@pytest.mark.slow
@pytest.mark.usefixtures("as_on_a_gpu")
def test_in_one_batch_auto_takes_particles_only_in_the_runs_that_need_them():
    policy = pb.Bayes(WIDE, pb.Auto(), pb.rules.Thompson())
    means, sds, health, quantities = moments_in_a_batch(policy, ARMS, REWARDS)
    assert_exact(means, sds, ARMS, REWARDS, weights=np.ones(120))
    assert quantities["particles"][CHANCES % 1 == 0].all()
    assert not quantities["particles"][CHANCES == 0.5].any()
    assert not any(count.any() for count in health.values())
