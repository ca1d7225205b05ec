"""A fit is a whole ArviZ object; SVI runs any autoguide; agents keep the new methods."""

import functools

import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import assert_mean, thompson
from numpyro import deterministic, sample
from numpyro.infer import autoguide
from scipy import stats
from truth import assert_within, eight_arms

import pp_bandits as pb
from pp_bandits.analyse.draws import flat_draws

pytestmark = pytest.mark.filterwarnings("error::pp_bandits.HealthWarning")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 2)) @ [[1, 0.9], [0, 0.45]]
Y = X @ [0.5, -1] + RNG.normal(size=40)
LOG = pb.as_log(x=X, arm=np.zeros(40), reward=Y, n_arms=1)


def regression(x, arm, reward=None):
    w = sample("w", dist.Normal().expand([2]).to_event())
    deterministic("gap", w[0] - w[1])
    sample("reward", dist.Normal(deterministic("mean", x @ w)), obs=reward)


def exact(rows):
    covariance = np.linalg.inv(np.eye(2) + X[rows].T @ X[rows])
    return covariance @ X[rows].T @ Y[rows], covariance


@functools.cache
def whole_fit():
    return pb.fit(regression, pb.NUTS(), LOG, at=[25, 40], log_likelihood=True, predictive=True)


@pytest.mark.slow
@pytest.mark.every_python
def test_deterministic_sites_data_and_predictions(tmp_path):
    pb.save(whole_fit(), tmp_path / "fit.nc")
    fit = pb.load(tmp_path / "fit.nc").sel(checkpoint=25)
    w = fit["posterior"]["w"].values
    assert np.allclose(fit["posterior"]["gap"], w[..., 0] - w[..., 1], atol=1e-6)
    assert flat_draws(whole_fit())["parameter"].values.tolist() == ["w[0]", "w[1]"]
    assert np.allclose(fit["observed_data"]["reward"], Y)
    assert np.allclose(fit["constant_data"]["x"], X)
    assert np.allclose(fit["posterior_predictive"]["mean"], w @ X.T, atol=1e-5)
    noise = fit["posterior_predictive"]["reward"].values - w @ X.T
    assert_mean(noise, 0)
    assert_mean(noise**2, 1)
    assert_mean(noise[:, 1:] * noise[:, :-1], 0)
    assert_mean(noise[..., 1:] * noise[..., :-1], 0)
    found = fit["log_likelihood"]["reward"].values
    assert np.allclose(found[..., :25], stats.norm.logpdf(Y, w @ X.T)[..., :25], atol=1e-4)
    assert np.isnan(found[..., 25:]).all()


@pytest.mark.slow
@pytest.mark.every_python
def test_arviz_works_on_a_checkpoint():
    import arviz_plots
    import arviz_stats
    from matplotlib import pyplot

    fit, left_out = whole_fit().sel(checkpoint=25, step=slice(25)), 0
    for row in range(25):
        mean, covariance = exact(np.delete(np.arange(25), row))
        sd = np.sqrt(1 + X[row] @ covariance @ X[row])
        left_out += stats.norm.logpdf(Y[row], X[row] @ mean, sd)
    # The estimate's Monte Carlo error is about 0.04.
    assert arviz_stats.loo(fit).elpd == pytest.approx(left_out, abs=0.16)
    for plot in (arviz_plots.plot_ppc_dist, arviz_plots.plot_energy):
        figure = plot(fit, backend="matplotlib").viz["figure"].item()
        assert any(axes.lines for axes in figure.axes)
        pyplot.close(figure)


@pytest.mark.parametrize(
    "guide",
    [
        pytest.param(autoguide.AutoNormal, marks=pytest.mark.slow),
        pytest.param(autoguide.AutoMultivariateNormal, marks=pytest.mark.long),
        pytest.param(autoguide.AutoLaplaceApproximation, marks=pytest.mark.long),
    ],
)
def test_svi_finds_the_best_in_the_guides_family(guide):
    mean, covariance = exact(slice(None))
    # A mean-field guide has each weight's variance given the other, which here is far smaller.
    variance = np.diag(covariance)
    if guide is autoguide.AutoNormal:
        variance = 1 / np.diag(np.linalg.inv(covariance))
    draws = pb.fit(regression, pb.SVI(guide), LOG)["posterior"]["w"].values.reshape(-1, 2)
    assert_within(draws.mean(0), draws.std(0), (mean, np.sqrt(variance), 4000), 0.15, 0.1)


@pytest.mark.long
def test_svi_says_when_it_has_not_finished_or_has_no_spread():
    far = pb.as_log(x=X, arm=np.zeros(40), reward=Y + X @ [900, 0], n_arms=1)
    with pytest.warns(pb.HealthWarning, match="failed fits.*point fits"):
        pb.fit(regression, pb.SVI(autoguide.AutoDelta, steps=200), far)


def test_svi_takes_what_makes_a_guide():
    with pytest.raises(ValueError, match="pass the class itself"):
        pb.SVI(autoguide.AutoNormal(regression))


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "method"),
    [
        (pb.models.Logistic(8, 1), pb.Auto()),
        (eight_arms, pb.NestedLaplace()),
        (pb.models.Logistic(8, 1), pb.SVI(autoguide.AutoNormal)),
    ],
    ids=["Auto", "NestedLaplace", "SVI"],
)
def test_an_agent_learns_and_goes_on_after_loading(model, method, tmp_path):
    def play(agent, steps):
        for _ in range(steps):
            arm = agent.choose([1.0]).arm
            agent.update([1.0], arm, arm == 5)
            yield arm

    policy = thompson(model, method, refit_every=5)
    agent = pb.Agent(policy, n_arms=8, n_features=1, propensity_draws=1, seed=0)
    list(play(agent, 62))
    agent.save(tmp_path / "agent.nc")
    arms = list(play(agent, 60))
    assert arms == list(play(pb.Agent.load(tmp_path / "agent.nc", policy), 60))
    assert arms[-30:].count(5) > 20


def test_draws_that_no_memory_holds_are_refused_with_their_sizes():
    log = pb.as_log(x=np.ones((1, 500)), arm=[0], reward=[1], n_arms=2)
    with pytest.raises(ValueError, match="4,000,000,000 draws of 1,000 parameters would not fit"):
        pb.fit(pb.models.Logistic(2, 500), pb.Laplace(), log, chains=4, draws=10**9)
