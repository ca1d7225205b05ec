"""Any NumPyro function is a model, and takes only the fast paths that fit it."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import assert_posterior, gaussian_of, one_arm_log, quadrature, scalar_model, thompson
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import pp_bandits as pb
from pp_bandits.model.reading import target_for

RNG = np.random.default_rng(0)
COINS, COUNTS, REALS = RNG.random(60) < 0.7, RNG.poisson(4, 60), RNG.standard_t(3, 60) + 1
NORMAL = stats.norm.logpdf
OTHER_MODELS = {
    "student-t": (
        dist.Normal(),
        lambda t: dist.StudentT(3, t),
        REALS,
        NORMAL,
        lambda y, t: stats.t.logpdf(y, 3, t),
    ),
    "poisson": (
        dist.Normal(),
        lambda t: dist.Poisson(jnp.exp(t)),
        COUNTS,
        NORMAL,
        lambda y, t: y * t - np.exp(t),
    ),
    "probit": (
        dist.Normal(),
        lambda t: dist.Bernoulli(jax.scipy.special.ndtr(t)),
        COINS,
        NORMAL,
        lambda y, t: stats.norm.logcdf(t if y else -t),
    ),
    "cauchy prior": (
        dist.Cauchy(0, 0.5),
        lambda t: dist.Bernoulli(logits=t),
        COINS,
        stats.cauchy(0, 0.5).logpdf,
        lambda y, t: y * t - np.logaddexp(0, t),
    ),
    "nonlinear term": (
        dist.Normal(),
        lambda t: dist.Normal(t + 0.1 * t**3),
        REALS,
        NORMAL,
        lambda y, t: NORMAL(y - t - 0.1 * t**3),
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("name", OTHER_MODELS)
@pytest.mark.parametrize("method", ["laplace", "nuts"])
def test_other_models_match_quadrature_on_the_generic_path(name, method):
    prior, likelihood, rewards, log_prior, log_likelihood = OTHER_MODELS[name]
    model, log = scalar_model(prior, likelihood), one_arm_log(rewards)

    def density(theta):
        return log_prior(theta) + sum(log_likelihood(y, theta) for y in rewards)

    mean, sd = quadrature(density, -4, 5)
    if method == "nuts":
        fit = pb.fit(model, pb.NUTS(), log)
        assert fit.attrs["path"] == "nuts-generic"
        return assert_posterior(fit["posterior"]["theta"].squeeze(), mean, sd)
    assert pb.Laplace().path(target_for(model, 1, 0)) == "laplace-generic"
    with pytest.raises(ValueError, match="Conjugate needs"):
        pb.fit(model, pb.Conjugate(), log)
    found, covariance, _ = gaussian_of(model, log)
    mode = optimize.minimize_scalar(lambda t: -density(t), (mean - sd, mean + sd)).x
    curvature = (2 * density(mode) - density(mode + 1e-3) - density(mode - 1e-3)) / 1e-6
    assert found[0] == pytest.approx(mode, abs=0.01 * sd)
    assert covariance[0, 0] == pytest.approx(1 / curvature, rel=0.01)
    assert abs(found[0] - mean) < 0.2 * sd and abs(covariance[0, 0] ** 0.5 / sd - 1) < 0.1


@pytest.mark.parametrize(
    "predictor",
    [lambda t: t + (t > 30), lambda t: jnp.clip(t, -50, 50), lambda t: t + 1e-9 * t**2, jnp.round],
    ids=["far step", "far clip", "faint square", "round"],
)
def test_a_nonlinearity_that_no_probe_would_meet_is_still_seen(predictor):
    model = scalar_model(dist.Normal(), lambda t: dist.Bernoulli(logits=predictor(t)))
    assert target_for(model, 1, 0).structure.name == "generic"


def test_a_tempered_likelihood_is_not_taken_for_a_plain_one():
    def model(x, arm, reward=None):
        theta = numpyro.sample("theta", dist.Normal())
        with numpyro.handlers.scale(scale=0.25):
            numpyro.sample("reward", dist.Normal(theta), obs=reward)

    _, covariance, _ = gaussian_of(model, one_arm_log([1.0] * 12))
    assert covariance[0, 0] == pytest.approx(1 / 4, rel=1e-3)


def test_a_glm_in_any_layout_with_a_correlated_prior_has_the_closed_form_posterior():
    covariance = np.array([[2.0, 0.9], [0.9, 1.0]])

    def model(x, arm, reward=None):
        with numpyro.plate("arm", 2):
            level = numpyro.sample("level", dist.Normal(3.0, 2.0))
            w = numpyro.sample("w", dist.MultivariateNormal(jnp.ones(2), covariance))
        noise = 1 + 0.5 * arm
        numpyro.sample(
            "reward", dist.Normal(5 + level[arm] + (w[arm] * x).sum(-1), noise), obs=reward
        )

    x, arm, reward = RNG.normal(size=(30, 2)), np.arange(30) % 2, RNG.normal(size=30)
    assert target_for(model, 2, 2).structure.prior.mean.shape == (2, 3)
    mode, found, _ = gaussian_of(model, pb.as_log(x=x, arm=arm, reward=reward, n_arms=2))
    own = np.eye(2)[arm]
    design = np.hstack([own, own[:, :1] * x, own[:, 1:] * x]) / (1 + 0.5 * arm[:, None])
    prior = np.linalg.inv(jax.scipy.linalg.block_diag(4 * np.eye(2), covariance, covariance))
    truth = np.linalg.inv(prior + design.T @ design)
    shift = prior @ [3, 3, 1, 1, 1, 1] + design.T @ ((reward - 5) / (1 + 0.5 * arm))
    assert np.allclose(found, truth, atol=1e-4) and np.allclose(mode, truth @ shift, atol=1e-3)


def test_arms_that_share_weights_are_not_split():
    assert target_for(pb.models.Hierarchical(3, 2), 3, 2).structure.prior.mean.shape == (1, 8)


def test_conjugate_reads_its_prior_from_the_function_even_after_an_edit():
    shapes = [2.0, 5.0]

    def model(x, arm, reward=None):
        p = numpyro.sample("p", dist.Beta(*shapes).expand([2]))
        numpyro.sample("reward", dist.Bernoulli(p[arm]), obs=reward)

    log = pb.as_log(arm=[0, 0, 0], reward=[1, 1, 0], n_arms=2)
    for shapes[0] in (2.0, 0.4):
        draws = pb.fit(model, pb.Conjugate(), log)["posterior"]["p"].squeeze().values
        for arm, exact in enumerate([stats.beta(shapes[0] + 2, 6), stats.beta(*shapes)]):
            assert_posterior(draws[..., arm], exact.mean(), exact.std())


def test_conjugate_refuses_a_beta_model_whose_chance_is_not_the_beta_variable():
    def model(x, arm, reward=None):
        p = numpyro.sample("p", dist.Beta(1, 1).expand([2]))
        numpyro.sample("reward", dist.Bernoulli(0.9 * p[arm]), obs=reward)

    with pytest.raises(ValueError, match="Conjugate needs"):
        pb.Agent(thompson(model, pb.Conjugate()), n_arms=2)


@settings(max_examples=10)
@given(st.integers(2, 6), st.integers(0, 1000), st.sampled_from([1, 40]))
def test_ordinal_chances_are_those_of_an_ordered_logit(n_arms, seed, size):
    theta = np.random.default_rng(seed).normal(size=n_arms - 1)
    target = target_for(pb.models.Ordinal(n_arms, 1), n_arms, 1)
    cuts = np.concatenate([[0], np.cumsum(2 * np.exp(theta[1:]))])
    truth = np.diff(special.expit(cuts - cuts[-1] / 2 - size * theta[0]), prepend=0, append=1)
    x = jnp.array([size], float)
    assert np.allclose(special.expit(jax.jit(target.values)(theta, x)), truth, atol=1e-5)
    assert np.isfinite(jax.jit(jax.jacfwd(target.values))(theta, x)).all()


@pytest.mark.long
def test_scales_ordered_cuts_and_simplexes_keep_their_constraints():
    def model(x, arm, reward=None):
        ordered = dist.TransformedDistribution(
            dist.Normal().expand([3]), dist.transforms.OrderedTransform()
        )
        cuts, share = (
            numpyro.sample("cuts", ordered),
            numpyro.sample("share", dist.Dirichlet(jnp.full(3, 4.0))),
        )
        noise = numpyro.sample("noise", dist.HalfNormal(1))
        numpyro.sample(
            "reward", dist.Normal(jnp.concatenate([cuts, share])[arm], noise), obs=reward
        )

    truth, arm = np.array([-1, 0.5, 2, 0.2, 0.3, 0.5]), np.arange(1200) % 6
    log = pb.as_log(arm=arm, reward=np.random.default_rng(1).normal(truth[arm], 0.2), n_arms=6)
    draws = pb.fit(model, pb.Laplace(), log)["posterior"].to_dataset().squeeze()
    assert (np.diff(draws["cuts"]) > 0).all() and np.allclose(draws["share"].values.sum(-1), 1)
    means = np.bincount(arm, log["reward"]) / 200
    assert np.allclose(draws["cuts"].mean(["chain", "draw"]), means[:3], atol=0.003)
    assert np.allclose(
        draws["cuts"].std(["chain", "draw"]), float(draws["noise"].mean()) / 200**0.5, rtol=0.06
    )
    assert abs(draws["noise"].mean() - 0.2) < 4 * 0.2 / 2400**0.5


def with_site(site):
    def model(x, arm, reward=None):
        w = numpyro.sample("w", dist.Normal().expand([3]))
        numpyro.sample("reward", dist.Bernoulli(logits=w[arm] + site(x, arm)), obs=reward)

    return model


def two_arms(x, arm, reward=None):
    w = numpyro.sample("w", dist.Normal().expand([2]))
    numpyro.sample("reward", dist.Bernoulli(logits=w[arm]), obs=reward)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (with_site(lambda x, arm: numpyro.sample("z", dist.Bernoulli(0.5))), "'z' is discrete"),
        (
            with_site(lambda x, arm: numpyro.sample("e", dist.Normal().expand([len(arm)]))),
            "'e' has a value for each row",
        ),
        (with_site(lambda x, arm: numpyro.param("b", 0.0)), "'b' is a numpyro.param"),
        (with_site(lambda x, arm: x[:, 1] - x[:, 1].mean()), "depends on other rows"),
        (with_site(lambda x, arm: x[:, :1]), "one entry a row"),
        (
            with_site(lambda x, arm: 1 if numpyro.sample("s", dist.Normal()) > 0 else 0),
            "use jnp.where.*test_proof.py",
        ),
        (with_site(lambda x, arm: x @ jnp.ones(4)), "x with 6 features.*test_proof.py"),
        (two_arms, "indexes past the end"),
        (scalar_model(dist.Normal(), dist.Cauchy), "cannot rank them"),
        (lambda x, arm, reward=None: numpyro.sample("w", dist.Normal()), "needs numpyro.sample"),
        (lambda x: None, r"model\(x, arm, reward=None\)"),
        (pb.models.Logistic(3, 5), "n_features=5, but the data has n_features=6"),
        (pb.models.Logistic(4, 6), "n_arms=4"),
    ],
)
def test_a_model_that_breaks_the_contract_is_told_how(model, message):
    with pytest.raises(ValueError, match=message):
        pb.check(thompson(model), pb.envs.Dose())


@pytest.mark.long
def test_ratings_are_valued_by_their_mean():
    def stars(x, arm, reward=None):
        mu = numpyro.sample("mu", dist.Normal().expand([2]))
        numpyro.sample("reward", dist.OrderedLogistic(mu[arm], jnp.array([-1, 1.0])), obs=reward)

    mu = np.array([-0.5, 2.0])
    expected = special.expit(mu + 1) + special.expit(mu - 1)
    assert np.allclose(target_for(stars, 2, 0).values(mu, jnp.zeros(0)), expected, atol=1e-5)
    log = pb.as_log(arm=[0, 1] * 30, reward=[0, 2] * 30, n_arms=2)
    assert pb.fit(stars, pb.Laplace(), log)["decisions"]["p_best"].min("row")[0, 1] == 1


@pytest.mark.parametrize("prior", [dist.LKJCholesky, dist.LKJ])
def test_a_correlation_prior_is_accepted(prior):
    def model(x, arm, reward=None):
        mixing = numpyro.sample("mixing", prior(3, 2.0))
        numpyro.sample("reward", dist.Normal(mixing[arm, 0]), obs=reward)

    assert target_for(model, 3, 0).size == 3
