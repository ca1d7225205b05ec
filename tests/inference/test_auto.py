"""Auto is right or says that it is not, and the checks that need no NUTS see what they should."""

import warnings

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import assert_posterior, one_arm_log, scalar_model, thompson
from numpyro import sample
from truth import eight_arms, thompson_log
from zoo import ZOO

import pp_bandits as pb
from pp_bandits.inference.checks import FIT_LIMIT

pytestmark = pytest.mark.filterwarnings("error::pp_bandits.HealthWarning")
DOSE, LOGISTIC = pb.envs.Dose(), pb.models.Logistic(3, 6)
FAILURES = one_arm_log([0] * 20, np.ones((20, 1)))


@pytest.mark.parametrize(
    ("model", "sizes", "path"),
    [
        (pb.models.BetaBernoulli(3), (3, 2), "conjugate"),
        (pb.models.Linear(3, 2), (3, 2), "conjugate"),
        (pb.models.Logistic(3, 2), (3, 2), "ep-glm"),
        (pb.models.Ordinal(3, 2), (3, 2), "variational-generic"),
        (eight_arms, (8, 0), "nested-generic"),
    ],
)
def test_a_loop_chooses_by_structure(model, sizes, path):
    problem = pb.Problem(n_arms=sizes[0], n_features=sizes[1], capacity=10)
    assert thompson(model, pb.Auto()).path(problem).startswith(path)


@pytest.mark.slow
def test_it_rises_to_nuts_where_no_gaussian_is_right():
    fit = pb.fit(pb.models.Logistic(1, 1, prior_scale=5), pb.Auto(), FAILURES)
    assert fit.attrs["path"] == "nuts-glm"
    assert all(f"{name}-glm was turned down" in fit.attrs["reason"] for name in ("laplace", "ep"))
    assert_posterior(fit["posterior"]["w"].squeeze(), -6.218, 2.632)


@pytest.mark.slow
def test_it_stops_at_the_first_method_that_passes():
    prior = pb.fit(pb.models.Logistic(1, 1, prior_scale=2), pb.Auto(), FAILURES, at=[0])
    assert (prior.attrs["path"], prior.attrs["try_next"]) == ("laplace-glm", "EP()")
    assert_posterior(prior["posterior"]["w"].squeeze(), 0, 2)
    # Under prior sd 1.5, Laplace's mean is off by 0.2 sd.
    skewed = pb.fit(pb.models.Logistic(1, 1, prior_scale=1.5), pb.Auto(), FAILURES)
    assert (skewed.attrs["path"], skewed.attrs["try_next"]) == ("ep-glm", "NUTS()")


@pytest.mark.long
def test_on_the_dose_log_it_takes_ep_and_laplace_knows_its_own_shift():
    log, at = thompson_log(DOSE, LOGISTIC, 5000), [50, 200, 1000, 5000]
    auto, laplace = (pb.fit(LOGISTIC, each, log, at=at) for each in (pb.Auto(), pb.Laplace()))
    assert auto.attrs["path"] == "ep-glm"
    # EP stands for the truth, which test_ep.py shows it to be. Each figure's error is about 0.025.
    shift = abs(pb.compare(laplace, reference=auto)["mean_shift"]).max("parameter")
    assert np.allclose(laplace["diagnostics"]["estimated_shift"], shift, atol=0.1)
    assert (shift > FIT_LIMIT).all() and (auto["diagnostics"]["estimated_shift"] < 0.1).all()


def fit_or_flag(model, log):
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = pb.fit(model, pb.Auto(), log)
    print(fit.attrs["reason"], *(each.message for each in caught))
    return fit, any(each.category is pb.HealthWarning for each in caught)


@pytest.mark.long
@pytest.mark.parametrize(
    ("prior", "family", "rewards", "mean", "sd", "path"),
    [
        (1, lambda t: dist.Poisson(jnp.exp(t)), [1000], 6.9003, 0.0317, "laplace"),
        (10, lambda t: dist.StudentT(3, t), [-5, 5], 0, 4.338, "nuts"),
        (1, dist.Normal, [0] * 99, 0, 0.1, "conjugate"),
    ],
)
def test_small_cases(prior, family, rewards, mean, sd, path):
    fit, flagged = fit_or_flag(scalar_model(dist.Normal(0, prior), family), one_arm_log(rewards))
    assert fit.attrs["path"].startswith(path)
    if not (flagged and path == "nuts"):
        assert_posterior(fit["posterior"]["theta"].squeeze(), mean, sd)


@pytest.mark.long
@pytest.mark.parametrize("name", ZOO)
def test_on_the_zoo_it_is_right_or_flagged(name):
    model, log = ZOO[name]
    fit, flagged = fit_or_flag(model, log)
    if flagged or fit.attrs["path"].startswith("nuts"):
        return  # tests/model/test_target.py holds NUTS to NumPyro's own posterior.
    with warnings.catch_warnings(action="ignore", category=pb.HealthWarning):
        report = pb.compare(fit, reference=pb.fit(model, pb.NUTS(), log, draws=4000))
    errors = abs(report["mean_shift"]).max().item(), abs(report["sd_ratio"] - 1).max().item()
    print(f"{name}: {fit.attrs['path']}, off by {errors[0]:.3f} sd and {errors[1]:.1%}")
    assert max(errors) < 0.15


@pytest.mark.long
def test_a_loop_warns_when_its_gaussian_misses_a_mode():
    model = scalar_model(dist.Normal(0, 10), lambda t: dist.Normal(t**2))
    with pytest.warns(pb.HealthWarning, match="failed checks"):
        pb.simulate(pb.envs.Gaussian([25]), {"auto": thompson(model, pb.Auto())}, steps=20, seeds=8)


@pytest.mark.long
def test_a_loop_on_the_generic_path_warns_of_a_poor_fit():
    def network(x, arm, reward=None):
        hidden = jnp.tanh(x @ sample("inner", dist.Normal().expand([6, 3])))
        logit = (hidden * sample("outer", dist.Normal().expand([3, 3]))[arm]).sum(-1)
        sample("reward", dist.Bernoulli(logits=logit), obs=reward)

    with pytest.warns(pb.HealthWarning, match="poor fits"):
        pb.simulate(DOSE, {"t": thompson(network)}, steps=300, seeds=8)
