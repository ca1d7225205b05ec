"""A user's kernel is right, refused or flagged, and a chain's draws count for their worth."""

import functools
import warnings
from dataclasses import dataclass

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from blackjax.mcmc.random_walk import RWState
from helpers import (
    assert_mean,
    assert_posterior,
    one_arm_log,
    quadrature,
    scalar_model,
    slow,
    thompson,
)
from numpyro import infer
from scipy import signal, special, stats

import pp_bandits as pb
from pp_bandits.gaussian.blocks import Gaussian
from pp_bandits.inference.mixing import Jumps, worth_of_long
from pp_bandits.inference.rehearsal import Known, rehearse
from pp_bandits.inference.whitened import Whitened
from pp_bandits.model.reading import target_for

pytestmark = pytest.mark.filterwarnings("error::pp_bandits.HealthWarning")

MODEL = pb.models.Logistic(2, 0, prior_scale=2)
SUCCESSES = 3, 8
LOG = pb.as_log(arm=[0] * 12 + [1] * 12, reward=[1] * 3 + [0] * 9 + [1] * 8 + [0] * 4, n_arms=2)
FROM_PRIOR = pb.envs.FromPrior(MODEL, n_arms=2)
ONES = np.ones(2, np.float32)


def mala(log_density):
    return blackjax.mala(log_density, 0.1)


def elliptical(log_likelihood):
    return blackjax.elliptical_slice(log_likelihood, mean=jnp.zeros(2), cov=jnp.ones(2))


def from_move(move):
    """A kernel from `move(log_density, position, key)`."""

    def kernel(log_density):
        def step(key, state):
            return RWState(move(log_density, state.position, key), 0.0), None

        return blackjax.base.SamplingAlgorithm(lambda position: RWState(position, 0.0), step)

    return kernel


def langevin(step, heat=1):
    def move(log_density, z, key):
        noise = jnp.sqrt(2 * heat * step) * jax.random.normal(key, z.shape)
        return z + step * jax.grad(log_density)(z) + noise

    return from_move(move)


def without_hastings(log_density, z, key):
    for_proposal, for_accept = jax.random.split(key)
    proposal = 0.8 * z + jax.random.normal(for_proposal, z.shape)
    ratio = jnp.exp(log_density(proposal) - log_density(z))
    return jnp.where(jax.random.uniform(for_accept) < ratio, proposal, z)


RIGHT = {
    "mala": mala,
    "barker": lambda density: blackjax.barker(density, 0.8),
    "hmc": lambda density: blackjax.hmc(density, 0.3, ONES, 5),
    "dynamic_hmc": lambda density: blackjax.dynamic_hmc(density, 0.3, ONES),
    "nuts": lambda density: blackjax.nuts(density, 0.4, ONES),
    "ghmc": lambda density: blackjax.ghmc(density, 0.4, ONES, 0.3, 0.1),
    "rmhmc": lambda density: blackjax.rmhmc(density, 0.3, ONES, 5),
    "normal_random_walk": lambda density: blackjax.normal_random_walk(density, ONES),
    "elliptical_slice": lambda density: elliptical(lambda z: density(z) + z @ z / 2),
    "HMC": functools.partial(infer.HMC, trajectory_length=2),
    "NUTS": infer.NUTS,
    "BarkerMH": infer.BarkerMH,
    "SA": functools.partial(infer.SA, adapt_state_size=20),
}
WRONG = {
    "elliptical_slice": elliptical,
    "unadjusted": langevin(0.3),
    "mgrad_gaussian": lambda density: blackjax.mgrad_gaussian(density, covariance=jnp.eye(2)),
    "exploding": langevin(5.0),
    "slow and too cold": langevin(0.003, heat=0.5),
    "without Hastings": from_move(without_hastings),
    "deaf": from_move(lambda density, z, key: jax.random.normal(key, z.shape)),
    "tempered": lambda density: mala(lambda z: 0.8 * density(z)),
}
UNFIT = {
    "sgld": blackjax.sgld,
    "sghmc": blackjax.sghmc,
    "orbital_hmc": lambda density: blackjax.orbital_hmc(density, 0.3, ONES, 4),
    "no step size": blackjax.mala,
    "wrong size": lambda density: blackjax.hmc(density, 0.3, jnp.ones(3), 5),
    "AIES": infer.AIES,
    "ESS": infer.ESS,
    "HMCGibbs": infer.HMCGibbs,
}


def quick_and_slow(cases, n_quick):
    names = list(cases)
    return [*names[:n_quick], *slow(*names[n_quick:])]


@dataclass(frozen=True)
class Forwarding(pb.Inference):
    inner: pb.Inference

    def init(self, target, key):
        return self.inner.init(target, key)

    def refit(self, target, state, rows, key):
        return self.inner.refit(target, state, rows, key)

    def extend(self, target, state, rows, first, key):
        return self.inner.extend(target, state, rows, first, key)

    def draw(self, target, state, key):
        return self.inner.draw(target, state, key)


def exact_moments(successes):
    return quadrature(lambda w: -(w**2) / 8 + successes * w - 12 * np.logaddexp(0, w), -12, 12)


@pytest.mark.parametrize("name", quick_and_slow(RIGHT, 1))
def test_a_right_kernel_is_right_and_healthy(name):
    fit = pb.fit(MODEL, pb.MCMC(RIGHT[name]), LOG, draws=4000)
    draws = fit["posterior"]["w"].squeeze().values
    for arm, successes in enumerate(SUCCESSES):
        assert_posterior(draws[..., arm], *exact_moments(successes))


def test_no_chain_starts_stuck_on_a_steep_side():
    method = pb.MCMC(lambda density: blackjax.mala(density, 0.3))
    fit = pb.fit(pb.models.Logistic(1, 0, prior_scale=10), method, one_arm_log([0] * 40), chains=16)
    exact = quadrature(lambda w: -(w**2) / 200 - 40 * np.logaddexp(0, w), -70, 10)
    assert_posterior(fit["posterior"]["w"].squeeze(), *exact)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 40])
@pytest.mark.parametrize("kernel", [mala, RIGHT["barker"], infer.BarkerMH, infer.NUTS])
def test_a_right_kernel_is_accepted_at_any_size(kernel, size):
    assert rehearse(kernel, size) > 0


@pytest.mark.parametrize("name", quick_and_slow(WRONG, 2))
def test_a_kernel_that_changes_the_distribution_is_refused(name):
    method = pb.MCMC(WRONG[name])
    with pytest.raises(ValueError, match="invariant.*wants a likelihood"):
        pb.fit(MODEL, method, LOG)
    with pytest.raises(ValueError, match="invariant"):
        pb.simulate(FROM_PRIOR, {"p": thompson(MODEL, Forwarding(method))}, steps=10, seeds=1)


def test_a_verdict_is_not_reused_for_other_numbers():
    assert rehearse(langevin(0.003), 2) == pytest.approx(1 / 0.003, rel=0.3)
    with pytest.raises(ValueError, match="invariant"):
        rehearse(langevin(0.3), 2)


@pytest.mark.parametrize("name", UNFIT)
def test_a_kernel_of_another_kind_is_told_what_kernels_are_like(name):
    with pytest.raises(ValueError, match="A kernel must move one unweighted position"):
        pb.fit(MODEL, pb.MCMC(UNFIT[name]), LOG)


def test_the_known_density_is_that_of_its_draws():
    known, normal = Known(jnp.array(0.6)), jnp.array([0.3, -1.2, 2.0])
    position = known.from_normal(normal)
    np.testing.assert_allclose(known.to_normal(position), normal, atol=1e-5)
    stretch = np.linalg.det(jax.jacfwd(known.from_normal)(normal)) / 0.6**3
    assert np.isclose(known.log_density(position), -normal @ normal / 2 - np.log(stretch), 1e-4)


def pooled_arms(x, arm, reward=None):
    """A learned scale, so chains run in the prior's coordinates, where the posterior is narrow."""
    scale = numpyro.sample("scale", dist.LogNormal(0, 0.2))
    means = numpyro.sample("means", dist.Normal(0, scale).expand([2]))
    numpyro.sample("reward", dist.Normal(means[arm], 1), obs=reward)


def test_a_kernel_that_is_wrong_only_on_this_posterior_is_flagged_in_a_fit():
    log = pb.as_log(arm=[0, 1] * 100, reward=np.random.default_rng(0).normal(size=200), n_arms=2)
    with pytest.warns(pb.HealthWarning, match="biased chains"):
        fit = pb.fit(pooled_arms, pb.MCMC(langevin(0.01)), log)
    assert fit["posterior"]["means"].std(["chain", "draw"]).min() > 1.2 / np.sqrt(101)


@pytest.mark.slow
def test_a_kernel_that_is_wrong_only_on_this_posterior_is_flagged_in_a_loop():
    policies = {
        "unadjusted": thompson(pooled_arms, pb.MCMC(langevin(0.005)), 2),
        "adjusted": thompson(pooled_arms, pb.MCMC(lambda f: blackjax.mala(f, 0.005)), 2),
    }
    with pytest.warns(pb.HealthWarning, match="unadjusted.*biased chains"):
        runs = pb.simulate(pb.envs.Gaussian([0, 1], noise=1), policies, steps=250, seeds=8)
    assert runs["biased_chains"].sum("seed").values.tolist() == [8, 0]


@pytest.mark.every_python
@pytest.mark.parametrize(
    "model",
    [
        pb.models.Logistic(1, 0, prior_scale=2),
        scalar_model(dist.Laplace(-9, 4), lambda t: dist.Bernoulli(logits=t)),
    ],
    ids=["glm", "generic"],
)
def test_a_kernels_density_has_every_derivative(model):
    target = target_for(model, 1, 0)
    log = one_arm_log([1] * 3 + [0] * 9)
    rows = target.rows_from(*(log[name].values for name in ("x", "arm", "reward")), jnp.int32(12))
    frame = Gaussian(jnp.full((1, 1), -1.0), jnp.full((1, 1, 1), 0.5))

    @jax.jit
    def derivatives(rows, z):
        density = Whitened(target.structure, rows, frame).log_density()
        forward = jax.hessian(density)
        backward = jax.jacrev(jax.grad(density))
        return forward(z), backward(z), jax.jacrev(forward)(z)

    p = special.expit(-1 + 0.5 * 0.4)
    prior = 1 / 4 if isinstance(model, pb.models.Logistic) else 0
    second = -(12 * p * (1 - p) + prior) * 0.5**2
    third = -12 * p * (1 - p) * (1 - 2 * p) * 0.5**3
    found = [each.item() for each in derivatives(rows, jnp.array([0.4]))]
    assert found == pytest.approx([second, second, third], rel=1e-4)


def autoregression(correlation, shape, seed=0):
    """Stationary standard normal chains along the last axis."""
    noise = np.random.default_rng(seed).normal(size=shape)
    noise[..., 1:] *= np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise)


def worth_by_simulation(correlation, draws, chance):
    shares = (autoregression(correlation, (20_000, draws), 1) < stats.norm.ppf(chance)).mean(1)
    return chance * (1 - chance) / shares.var()


@pytest.mark.parametrize("correlation", [0, 0.6, 0.9])
@pytest.mark.parametrize(("draws", "chance"), [(12, 0.05), (128, 0.5), (2000, 0.5)])
def test_draws_are_worth_what_their_chances_vary_by(correlation, draws, chance):
    def worth(stretches):
        if draws >= 1000:
            return worth_of_long(stretches[0])
        jumps = jax.lax.scan(
            lambda so_far, new: (so_far.after(new), None), Jumps.none(1), stretches
        )
        return jumps[0].worth(draws, draws)

    chains = autoregression(correlation, (32, 20, draws))[..., None]
    found = jax.jit(jax.vmap(worth))(jnp.asarray(chains, float))
    expected = worth_by_simulation(correlation, draws, chance)
    # Taking the worse of two estimates leans low.
    assert_mean(found, expected, 0.04 * expected)


def test_a_chain_that_only_flips_its_sign_is_worth_little():
    flips = (-1.0) ** np.arange(2000) * (3 + autoregression(0.99, 2000))
    positions = jnp.asarray(flips[:, None], float)
    assert worth_of_long(positions) < 100
    assert Jumps.none(1).after(positions[:128]).worth(128, 128) < 16


@pytest.mark.parametrize(
    "method",
    [pb.MCMC(mala), *slow(Forwarding(pb.MCMC(mala)), pb.MCMC(mala, thin=10), pb.NUTS())],
    ids=["mala", "forwarded", "thin", "NUTS"],
)
def test_intervals_in_a_loop_cover_the_truth(method):
    policies = {"p": thompson(MODEL, method)}
    runs = pb.assess(FROM_PRIOR, policies, steps=60, seeds=1000, reference=None, draws=100)
    assert_mean((abs(runs["rank"] - 0.5) <= 0.45).mean("parameter"), 0.9)
    assert_mean(runs["rank"].mean("parameter"), 0.5)


def test_a_crawling_chain_in_a_loop_is_counted_and_flagged():
    policy = thompson(MODEL, pb.MCMC(lambda density: blackjax.mala(density, 0.01), thin=1))
    problem = pb.Problem(n_arms=2, n_features=0, capacity=10)

    @jax.jit
    def refitted(key):
        keys = jax.random.split(key, 10)
        start = policy.init(problem, key)
        state = jax.lax.scan(lambda s, own: (policy.refit(s, own), None), start, keys)[0]
        posterior = policy.inference.posterior(state.target, state.posterior)
        return posterior.effective_draws, state.posterior.health()

    worth, health = refitted(jax.random.key(0))
    assert worth < 3
    assert health["slow_chains"] == 1


def hierarchy(x, arm, reward=None):
    centre = numpyro.sample("centre", dist.Normal(0, 1.5))
    scale = numpyro.sample("scale", dist.HalfNormal(1))
    offsets = numpyro.sample("offsets", dist.Normal().expand([5]))
    numpyro.sample("reward", dist.Bernoulli(logits=centre + scale * offsets[arm]), obs=reward)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "method", "is_blind"),
    [
        (hierarchy, pb.NUTS(), False),
        (pb.models.Logistic(5, 0), pb.MCMC(mala), False),
        (pb.models.Logistic(5, 0), pb.MCMC(lambda f: blackjax.mala(f, 0.001), thin=1), True),
    ],
    ids=["NUTS", "mala", "crawling"],
)
def test_a_trial_is_blind_only_if_thinning_cannot_save_its_draws(model, method, is_blind):
    trial = pb.Trial(pb.Bayes(model, method, pb.rules.Proportional()), looks=[600])
    env = pb.envs.Bernoulli([0.2, 0.3, 0.4, 0.5, 0.45])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pb.HealthWarning)
        runs = pb.simulate(env, {"trial": trial}, steps=600, seeds=4)
    assert (runs["blind_looks"] == is_blind).all()
