"""Models in the styles of NumPyro's own examples, with rows for three arms and two features."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.infer.reparam import LocScaleReparam, TransformReparam

import pp_bandits as pb

_RNG, N = np.random.default_rng(0), 90
X, ARM = _RNG.normal(size=(N, 2)), np.arange(N) % 3
_ETA = np.array([-0.5, 0.2, 0.9])[ARM] + X @ [0.6, -0.3]
REWARDS = {
    "real": _ETA + 0.7 * _RNG.normal(size=N),
    "binary": _RNG.logistic(size=N) < _ETA,
    "count": _RNG.poisson(np.exp(_ETA)),
    "positive": _RNG.gamma(3, np.exp(_ETA) / 3),
    "share": _RNG.beta(4 * np.exp(_ETA / 2), 4 * np.exp(-_ETA / 2)),
    "stars": np.digitize(_ETA + _RNG.logistic(size=N), [-0.7, 1]),
    "of ten": _RNG.binomial(10, 1 / (1 + np.exp(-_ETA))),
}
ZOO = {}


def animal(kind):
    def add(model):
        ZOO[getattr(model, "fn", model).__name__] = (
            model,
            pb.as_log(x=X, arm=ARM, reward=REWARDS[kind], n_arms=3),
        )
        return model

    return add


def predictor(x, arm):
    with plate("arm", 3):
        level = sample("level", dist.Normal())
    return level[arm] + x @ sample("slope", dist.Normal(jnp.zeros(2)).to_event(1))


@animal("real")
def regression_in_a_plate(x, arm, reward=None):
    mean, noise = predictor(x, arm), sample("noise", dist.Exponential(1.0))
    with plate("rows", len(arm)):
        sample("reward", dist.Normal(deterministic("mean", mean), noise), obs=reward)


@animal("real")
def robust_regression(x, arm, reward=None):
    dof = sample("dof", dist.Gamma(4, 0.5))
    sample("reward", dist.StudentT(1 + dof, predictor(x, arm), 0.7), obs=reward)


@animal("real")
def flat_priors(x, arm, reward=None):
    level = sample("level", dist.ImproperUniform(dist.constraints.real, (), (3,)))
    noise = sample("noise", dist.ImproperUniform(dist.constraints.positive, (), ()))
    sample("reward", dist.Normal(level[arm], noise), obs=reward)


@animal("real")
def masked_prior(x, arm, reward=None):
    level = sample("level", dist.Normal(50, 0.1).expand([3]).mask(False))
    sample("reward", dist.Normal(level[arm]), obs=reward)


@animal("real")
def soft_constraint(x, arm, reward=None):
    level = sample("level", dist.Normal(0, 2).expand([3]))
    factor("sum_to_zero", -50 * level.sum() ** 2)
    sample("reward", dist.Normal(level[arm]), obs=reward)


@animal("real")
def factor_for_each_row(x, arm, reward=None):
    mean = predictor(x, arm)
    factor("shrink", -0.5 * (mean**2).sum())
    sample("reward", dist.Normal(mean), obs=reward)


@animal("real")
def earlier_study(x, arm, reward=None):
    level = sample("level", dist.Normal(0, 2).expand([3]))
    sample("earlier", dist.Normal(level, 0.2), obs=jnp.array([1.0, 0.0, -1.0]))
    sample("reward", dist.Normal(level[arm]), obs=reward)


@animal("real")
def weighted_rows(x, arm, reward=None):
    mean = predictor(x, arm)
    with handlers.scale(scale=jnp.where(x[:, 0] < 0, 0.01, 1.0)):
        sample("reward", dist.Normal(mean), obs=reward)


@animal("real")
def masked_rows(x, arm, reward=None):
    mean = deterministic("value", predictor(x, arm))
    with handlers.mask(mask=x[:, 1] > -0.3):
        sample("reward", dist.Normal(mean), obs=reward)


@animal("real")
def scoped_parts(x, arm, reward=None):
    with handlers.scope(prefix="main"):
        mean = predictor(x, arm)
    sample("reward", dist.Normal(mean, jnp.exp(0.2 * x[:, 1])), obs=reward)


@animal("real")
def options_before_the_reward(x, arm, n_arms=3, reward=None):
    w = sample("w", dist.Normal(), sample_shape=(n_arms, 2))
    sample("reward", dist.Normal(jnp.einsum("nd,nd->n", w[arm], x)), obs=reward)


@animal("real")
def censored(x, arm, reward=None):
    latent = dist.Normal(deterministic("value", predictor(x, arm)), 0.7)
    factor("above", jnp.where(reward > 1, jax.scipy.stats.norm.logsf(1, latent.loc, 0.7), 0))
    sample("reward", latent.mask(reward <= 1), obs=reward)


@animal("real")
def outliers(x, arm, reward=None):
    share, mean = sample("share", dist.Beta(2, 20)), predictor(x, arm)
    parts = dist.Normal(mean[:, None], jnp.array([0.7, 3.0]))
    mixing = dist.Categorical(jnp.stack([1 - share, share]))
    sample("reward", dist.MixtureSameFamily(mixing, parts), obs=reward)


@animal("real")
def saturating_dose(x, arm, reward=None):
    top, half = sample("top", dist.Normal(1, 1)), sample("half", dist.LogNormal(0, 0.5))
    sample("reward", dist.Normal(top * arm / (half + arm) - 0.5), obs=reward)


@animal("real")
def gaussian_process_over_arms(x, arm, reward=None):
    length = sample("length", dist.LogNormal(0, 0.3))
    kernel = jnp.exp(-(((jnp.arange(3.0)[:, None] - jnp.arange(3.0)) / length) ** 2) / 2)
    f = jnp.linalg.cholesky(kernel + 0.01 * jnp.eye(3)) @ sample("z", dist.Normal().expand([3]))
    sample("reward", dist.Normal(f[arm]), obs=reward)


@animal("real")
def random_walk_over_arms(x, arm, reward=None):
    level = sample("level", dist.GaussianRandomWalk(0.5, 3))
    sample("reward", dist.Normal(level[arm]), obs=reward)


@animal("real")
def correlated_slopes(x, arm, reward=None):
    root = jnp.array([[1.0], [0.5]]) * sample("root", dist.LKJCholesky(2, 4.0))
    with plate("arm", 3):
        w = sample("w", dist.MultivariateNormal(jnp.zeros(2), scale_tril=root))
    sample("reward", dist.Normal((w[arm] * x).sum(-1)), obs=reward)


@animal("real")
@handlers.reparam(config={"level": LocScaleReparam(centered=0)})
def reparameterised_hierarchy(x, arm, reward=None):
    mu, tau = sample("mu", dist.Normal()), sample("tau", dist.LogNormal(-0.5, 0.4))
    with plate("arm", 3):
        level = sample("level", dist.Normal(mu, tau))
    sample("reward", dist.Normal(level[arm], 2), obs=reward)


@animal("binary")
def transformed_prior(x, arm, reward=None):
    shifted = dist.TransformedDistribution(
        dist.Normal(jnp.zeros(3)), dist.transforms.AffineTransform(0.5, 2)
    )
    with handlers.reparam(config={"level": TransformReparam()}):
        level = sample("level", shifted)
    sample("reward", dist.Bernoulli(logits=level[arm]), obs=reward)


@animal("binary")
def probit(x, arm, reward=None):
    sample("reward", dist.Bernoulli(jax.scipy.special.ndtr(predictor(x, arm))), obs=reward)


@animal("binary")
def partial_pooling(x, arm, reward=None):
    mu, kappa = sample("mu", dist.Beta(2, 2)), sample("kappa", dist.Gamma(4, 0.3))
    with plate("arm", 3):
        p = sample("p", dist.Beta(mu * kappa, (1 - mu) * kappa))
    sample("reward", dist.Bernoulli(p[arm]), obs=reward)


@animal("binary")
def monotone_arms(x, arm, reward=None):
    p = jnp.cumsum(sample("steps", dist.Dirichlet(jnp.full(4, 2.0))))
    sample("reward", dist.Bernoulli(deterministic("p", p)[arm]), obs=reward)


@animal("of ten")
def binomial(x, arm, reward=None):
    sample("reward", dist.Binomial(10, logits=predictor(x, arm)), obs=reward)


@animal("count")
def overdispersed_counts(x, arm, reward=None):
    mean, shape = jnp.exp(predictor(x, arm)), sample("shape", dist.Gamma(4, 0.5))
    sample("reward", dist.NegativeBinomial2(mean, shape), obs=reward)


@animal("count")
def zero_inflated_counts(x, arm, reward=None):
    gate = sample("gate", dist.Beta(2, 8))
    sample("reward", dist.ZeroInflatedPoisson(gate, jnp.exp(predictor(x, arm))), obs=reward)


@animal("positive")
def gamma_regression(x, arm, reward=None):
    sample("reward", dist.Gamma(3, 3 * jnp.exp(-predictor(x, arm))), obs=reward)


@animal("positive")
def survival(x, arm, reward=None):
    shape = sample("shape", dist.TruncatedNormal(1.5, 1, low=0.5))
    sample("reward", dist.Weibull(jnp.exp(predictor(x, arm)), shape), obs=reward)


@animal("share")
def beta_regression(x, arm, reward=None):
    mean = jax.nn.sigmoid(predictor(x, arm))
    sample("reward", dist.BetaProportion(mean, sample("size", dist.Gamma(4, 0.5))), obs=reward)


@animal("stars")
def ordinal_regression(x, arm, reward=None):
    ordered = dist.TransformedDistribution(
        dist.Normal().expand([2]), dist.transforms.OrderedTransform()
    )
    sample("reward", dist.OrderedLogistic(predictor(x, arm), sample("cuts", ordered)), obs=reward)
