"""NestedLaplace, against quadrature."""

import json

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import data_file, states_along, thompson
from numpyro import sample
from scipy import special, stats
from truth import EIGHT_ARMS, EIGHT_ARMS_LOG, assert_within, eight_arms

import pp_bandits as pb
from pp_bandits.analyse.draws import flat_draws
from pp_bandits.model.reading import target_for
from tests.inference.test_nuts import eight_schools

pytestmark = pytest.mark.filterwarnings("error::pp_bandits.HealthWarning")
DRAWS = 40_000


def moments(fit):
    draws = flat_draws(fit).values[0].reshape(-1, DRAWS)
    return draws.mean(1), draws.std(1)


@pytest.mark.slow
def test_the_eight_arms():
    fit = pb.fit(eight_arms, pb.NestedLaplace(), EIGHT_ARMS_LOG, draws=DRAWS // 4)
    assert_within(*moments(fit), (*EIGHT_ARMS, DRAWS), 0.05, 0.05)
    assert fit.attrs["path"] == "nested-generic" and fit.attrs["try_next"] == "NUTS()"


@pytest.mark.long
def test_the_eight_arms_row_by_row():
    method, target = pb.NestedLaplace(), target_for(eight_arms, 8, 0)
    policy, key = thompson(eight_arms, method, refit_every=7), jax.random.key(0)
    states = states_along(policy, EIGHT_ARMS_LOG, lambda state: state.posterior, key)
    last = jax.tree.map(lambda each: each[-1], states)
    assert last.failed_fits == 0 and last.rows_at_full_fit < EIGHT_ARMS_LOG.sizes["step"]
    draws = np.array(jax.jit(method.draws, static_argnums=3)(target, last, key, DRAWS))
    draws[:, 1] = np.exp(draws[:, 1])
    assert_within(draws.mean(0), draws.std(0), (*EIGHT_ARMS, DRAWS), 0.05, 0.05)


@pytest.mark.long
def test_eight_schools_not_centred():
    case = json.loads(data_file("eight_schools.json").read_text())
    data = case["data"]
    log = pb.as_log(x=np.c_[data["sigma"]], arm=range(8), reward=data["y"], n_arms=8)
    fit = pb.fit(eight_schools, pb.NestedLaplace(), log, draws=DRAWS // 4)
    draws = fit["posterior"].to_dataset().squeeze()
    effects = (draws["mu"] + draws["tau"] * draws["z"]).values.reshape(-1, 8)
    found = np.column_stack([draws["mu"].values.ravel(), draws["tau"].values.ravel(), effects])
    names = ["mu", "tau", *(f"theta[{j + 1}]" for j in range(8))]
    truth = [np.array([case["reference"][n][each] for n in names]) for each in ("mean", "sd")]
    assert_within(found.mean(0), found.std(0), (*truth, case["n_draws"]), 0.05, 0.06)


def with_scales(n):
    def model(x, arm, reward=None):
        tau = sample("tau", dist.HalfNormal(1).expand([n]))
        w = sample("w", dist.Normal(0, tau).expand([2, n]))
        sample("reward", dist.Normal((w[arm] * x).sum(-1)), obs=reward)

    return model


@pytest.mark.long
def test_three_scales():
    rng = np.random.default_rng(0)
    x, arm = rng.normal(size=(40, 3)), np.arange(40) % 2
    reward = (np.array([[1, 0, 0.3], [-1.5, 0, 0.4]])[arm] * x).sum(1) + rng.normal(size=40)
    # Given the scales, each arm's least-squares estimate is normal.
    taus = np.stack(np.meshgrid(*[np.arange(0.04, 5, 0.08)] * 3), -1).reshape(-1, 3)
    log_mass = stats.norm.logpdf(taus).sum(1)
    for k in range(2):
        noise = np.linalg.inv(x[arm == k].T @ x[arm == k])
        estimate, total = (
            noise @ x[arm == k].T @ reward[arm == k],
            noise + taus[:, None] ** 2 * np.eye(3),
        )
        log_mass -= (np.linalg.inv(total) @ estimate @ estimate + np.linalg.slogdet(total)[1]) / 2
    mass = special.softmax(log_mass)
    truth = mass @ taus, np.sqrt(mass @ taus**2 - (mass @ taus) ** 2), DRAWS
    log = pb.as_log(x=x, arm=arm, reward=reward, n_arms=2)
    mean, sd = moments(pb.fit(with_scales(3), pb.NestedLaplace(), log, draws=DRAWS // 4))
    assert_within(mean[:3], sd[:3], truth, 0.05, 0.05)


def test_what_it_cannot_integrate_is_refused():
    with pytest.raises(ValueError, match=r"no learned scale.*use EP"):
        pb.NestedLaplace().init(target_for(pb.models.Logistic(3, 2), 3, 2), jax.random.key(0))
    with pytest.raises(ValueError, match="has 4; use NUTS"):
        pb.NestedLaplace().init(target_for(with_scales(4), 2, 4), jax.random.key(0))
