"""True posteriors in NumPy, and the errors of a method's Gaussian against them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from helpers import thompson
from numpyro import plate, sample
from scipy import special

import pp_bandits as pb
from pp_bandits.core.records import padded_rows
from pp_bandits.io.logs import bucket
from pp_bandits.model.reading import target_for


@functools.cache
def thompson_log(env, model, steps):
    return pb.simulate(env, {"t": thompson(model)}, steps=steps, seeds=1).squeeze(
        ["policy", "seed"]
    )


@functools.partial(jax.jit, static_argnums=0)
def _gaussian(method, target, data, count):
    key, rows = jax.random.key(0), target.rows_from(data.x, data.arm, data.reward, count)
    state = method.refit(target, method.init(target, key), rows, key)
    return *centre_and_root(state.gaussian), state.failed_fits


def centre_and_root(gaussian):
    return gaussian.centre, jax.jacfwd(gaussian.at)(jnp.zeros(gaussian.mean.size))


def gaussian(model, method, log, count=None):
    """The mean and covariance, free of Monte Carlo error. One compilation serves every count."""
    target = target_for(model, log.sizes["arm_name"], log.sizes["feature"])
    data, count = padded_rows(log, bucket(log.sizes["step"])), count or log.sizes["step"]
    mean, root, failed = map(np.asarray, _gaussian(method, target, data, np.int32(count)))
    assert not failed
    return mean.astype(float), root.astype(float) @ root.T


def by_importance(log_density, mean, covariance, draws=40_000):
    """The true mean and sd, and the effective size. The proposal is a t, wider than the guess."""
    rng, dof, size = np.random.default_rng(0), 10, len(mean)
    z = rng.normal(size=(draws, size)) / np.sqrt(rng.chisquare(dof, (draws, 1)) / dof)
    thetas = mean + z @ np.linalg.cholesky(covariance).T
    truth = np.concatenate([log_density(part) for part in np.array_split(thetas, draws // 200)])
    weights = special.softmax(truth + (dof + size) / 2 * np.log1p((z**2).sum(1) / dof))
    centre = weights @ thetas
    return centre, np.sqrt(weights @ (thetas - centre) ** 2), 1 / (weights**2).sum()


def assert_within(mean, sd, truth, shift, width):
    """Each limit must hold with two of the truth's standard errors to spare."""
    true_mean, true_sd, effective = truth
    errors = np.abs((mean - true_mean) / true_sd).max(), np.abs(sd / true_sd - 1).max()
    print(f"mean off by {errors[0]:.3f} sd, sd by {errors[1]:.1%}; effective size {effective:.0f}")
    assert errors[0] + 2 / np.sqrt(effective) < shift
    assert errors[1] + 2 / np.sqrt(2 * effective) < width


def logistic_density(x, reward):
    signed = x.astype(float) * (2 * reward[:, None] - 1)
    return lambda w: -np.log1p(np.exp(-w @ signed.T)).sum(1) - (w**2).sum(1) / 2


def eight_arms(x, arm, reward=None):
    mu, tau = sample("mu", dist.Normal(-2, 1.5)), sample("tau", dist.HalfNormal(1))
    with plate("arm", 8):
        logit = sample("logit", dist.Normal(mu, tau))
    sample("reward", dist.Bernoulli(logits=logit[arm]), obs=reward)


_WINS, _PULLS = [0, 1, 2, 3, 9, 14, 30, 0], [12, 15, 40, 25, 60, 150, 160, 0]
_ORDER = np.random.default_rng(0).permutation(sum(_PULLS))
EIGHT_ARMS_LOG = pb.as_log(
    arm=np.repeat(range(8), _PULLS)[_ORDER],
    reward=np.hstack([np.arange(n) < wins for wins, n in zip(_WINS, _PULLS, strict=True)])[_ORDER],
    n_arms=8,
)
# The means and sds of mu, tau and the logits, by quadrature.
EIGHT_ARMS = (
    np.array([-2.138, 0.539, -2.462, -2.276, -2.451, -2.089, -1.897, -2.223, -1.611, -2.138]),
    np.array([0.317, 0.320, 0.677, 0.547, 0.501, 0.430, 0.308, 0.259, 0.217, 0.703]),
)
