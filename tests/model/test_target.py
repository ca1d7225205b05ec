"""A model that NumPyro fits gets NumPyro's posterior."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from arviz_stats.base import array_stats
from helpers import assert_posterior
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import potential_energy
from zoo import ZOO

import pp_bandits as pb
from pp_bandits.model.reading import target_for

HIERARCHIES = {"reparameterised_hierarchy", "partial_pooling"}
BUILT_INS = [
    pb.models.BetaBernoulli(3, alpha=[0.5, 1, 2], beta=3),
    pb.models.Logistic(3, 2, prior_scale=[[1], [2], [3]]),
    pb.models.Linear(3, 2, prior_scale=[1, 2], noise=[1, 2, 3]),
    pb.models.Linear(3, 2, noise=None),
    pb.models.Hierarchical(3, 2, prior_scale=[1, 2], scale=[[1], [2], [3]]),
    pb.models.Hierarchical(3, 2, scale=None),
    pb.models.Ordinal(3, 2, prior_scale=[1, 2], log_h_loc=[0.1], log_h_scale=[0.3]),
]


def arguments(log):
    """As a NumPyro user passes them: whole numbers as integers."""
    x, arm, reward = (log[name].values for name in ("x", "arm", "reward"))
    return (jnp.asarray(x), jnp.asarray(arm)), {
        "reward": jnp.asarray(reward, float if (reward % 1).any() else int)
    }


def assert_density_is_numpyros(model, log):
    target, (args, kwargs) = target_for(model, 3, 2), arguments(log)

    def both(theta):
        rows = target.rows_from(*args, kwargs["reward"], jnp.int32(log.sizes["step"]))
        free = target.density.outline.split(theta)
        return target.log_density(theta, rows), -potential_energy(model, args, kwargs, free)

    thetas = np.random.default_rng(0).uniform(-0.7, 0.7, (6, target.size))
    quick = jax.jit(jax.vmap(both), compiler_options={"xla_backend_optimization_level": 0})
    ours, theirs = quick(thetas)
    assert np.allclose(ours - ours[0], theirs - theirs[0], rtol=1e-4, atol=2e-3)
    return target


@pytest.mark.long
@pytest.mark.parametrize("name", ZOO)
def test_the_density_is_numpyros_and_only_hierarchies_are_called_so(name):
    target = assert_density_is_numpyros(*ZOO[name])
    assert bool(target.scales) == (name in HIERARCHIES)


@pytest.mark.slow
@pytest.mark.parametrize("model", BUILT_INS, ids=lambda model: type(model).__name__)
def test_the_built_in_models_have_numpyros_density(model):
    assert_density_is_numpyros(model, ZOO["probit"][1])


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::pp_bandits.HealthWarning")
@pytest.mark.parametrize("name", ZOO)
def test_the_posterior_is_that_of_numpyros_mcmc(name):
    model, log = ZOO[name]
    args, kwargs = arguments(log)
    mcmc = MCMC(
        NUTS(model, target_accept_prob=0.9), num_warmup=500, num_samples=8000, progress_bar=False
    )
    mcmc.run(jax.random.key(0), *args, **kwargs)
    ours = pb.fit(model, pb.NUTS(), log)["posterior"]
    for site in target_for(model, 3, 2).sites:
        theirs = np.asarray(mcmc.get_samples()[site.name], float).reshape(8000, -1)
        draws = ours[site.name.replace("/", ".")].values.reshape(4, 1000, -1)
        for own, other in zip(np.moveaxis(draws, -1, 0), theirs.T, strict=True):
            if other.std() > 1e-6:
                ess = min(
                    array_stats.ess(each[None], method="mean")
                    for each in (other, (other - other.mean()) ** 2)
                )
                assert_posterior(own, other.mean(), other.std(), ess)
