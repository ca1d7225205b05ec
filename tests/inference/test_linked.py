"""Chances among arms that share parameters, against the multivariate normal's CDF."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import pp_bandits as pb
from pp_bandits.kernels.random import normal_table
from pp_bandits.model.predictor import predictor_of_value
from pp_bandits.model.reading import target_for

SIZE, DRAWS = 9, 8192
FAMILIES = {
    "normal": (dist.Normal, lambda predictor: predictor),
    "logistic": (lambda predictor: dist.Bernoulli(logits=predictor), jax.nn.sigmoid),
    "falling": (lambda predictor: dist.Poisson(jnp.exp(-predictor)), lambda p: np.exp(-p)),
}


def belief_of(design, mean, covariance, family="normal", available=None, seed=0):
    def model(x, arm, reward=None):
        w = numpyro.sample("w", dist.Normal().expand([SIZE]).to_event(1))
        predictor = (jnp.asarray(design, float)[arm] * w).sum(-1) * x[:, 0]
        numpyro.sample("reward", FAMILIES[family][0](predictor), obs=reward)

    target = target_for(model, len(design), 1)
    assert predictor_of_value(target.density)
    posterior = pb.posteriors.Gaussian(jnp.array(mean, float), root=upper_root(covariance))
    context = pb.Context(x=jnp.ones(1), available=available)
    return pb.Belief(posterior, target, context, t=0, key=jax.random.key(seed))


def upper_root(covariance):
    return jnp.array(np.flip(np.linalg.cholesky(np.flip(covariance))), float)


def exact_p_best(design, mean, covariance):
    def chance(arm):
        lags = np.delete(design, arm, 0) - design[arm]
        lag = stats.multivariate_normal(lags @ mean, lags @ covariance @ lags.T, seed=0)
        return lag.cdf(np.zeros(len(lags)))

    return np.array([chance(arm) for arm in range(len(design))])


def assert_chances(found, expected):
    assert (abs(found - expected) <= 4 * np.sqrt(expected * (1 - expected) / DRAWS) + 1e-4).all()


def random_problem(n_arms, seed):
    generator = np.random.default_rng(seed)
    design, root = generator.normal(size=(n_arms, SIZE)), generator.normal(size=(SIZE, SIZE))
    return design / 3, generator.normal(size=SIZE) / 2, root @ root.T / SIZE


@pytest.mark.parametrize(("family", "n_arms"), [("normal", 3), ("logistic", 4), ("falling", 3)])
def test_chances_and_quantiles_are_the_gaussians(family, n_arms):
    design, mean, covariance = random_problem(n_arms, seed=n_arms)
    belief = belief_of(design, mean, covariance, family)
    sign = -1 if family == "falling" else 1
    assert_chances(belief.p_best, exact_p_best(sign * design, mean, covariance))

    values, _ = belief.posterior.weighted_values(belief.target, belief.x, jax.random.key(1), DRAWS)
    sd = np.sqrt(np.diag(design @ covariance @ design.T))
    an_sd_up = FAMILIES[family][1](design @ mean + sign * sd)
    assert_chances((values < an_sd_up).mean(0), np.full(n_arms, stats.norm.cdf(1)))


def test_a_vague_shared_level_hides_no_difference_and_equal_arms_tie():
    design, mean, covariance = random_problem(3, seed=0)
    design[:, 0] = 1
    covariance[0], covariance[:, 0] = 0, 0
    covariance[0, 0] = 1e8
    expected = exact_p_best(design, mean, covariance)
    offered = jnp.array([True] * 4 + [False])
    belief = belief_of([*design, design[2], 9 * design[0]], mean, covariance, available=offered)
    assert belief.p_best[2] == belief.p_best[3] and belief.p_best[4] == 0
    assert_chances(np.append(belief.p_best[:2], 2 * belief.p_best[2]), expected)


def test_the_tables_noise_has_no_bias_and_is_no_more_than_fresh_draws():
    def all_positive(key):
        return (normal_table(key, 3, 1024) > 0).all(0).mean()

    shares = np.array(jax.vmap(all_positive)(jax.random.split(jax.random.key(0), 2000)))
    assert abs(shares.mean() - 1 / 8) < 4 * shares.std() / np.sqrt(len(shares))
    assert 0 < shares.std() < np.sqrt(1 / 8 * 7 / 8 / 1024)
