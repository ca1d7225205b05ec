import jax.numpy as jnp
import numpy as np
import pytest

from pp_bandits.units.conflict import contradicts
from pp_bandits.units.estimate import Units
from pp_bandits.units.summary import LeastSquares


def least_squares(x, reward):
    """One block's, from NumPy's QR."""
    upper = np.linalg.qr(np.c_[x, reward], mode="r")[:-1]
    pivots = np.diag(upper)
    return LeastSquares(pivots[None] ** 2, np.triu(upper / pivots[:, None], 1)[None])


def units(scale, noise):
    return Units(jnp.zeros(len(scale)), jnp.array([scale]), jnp.array([noise]), jnp.array(True))


@pytest.mark.parametrize("sds", [-4.6, -4.4, 4.4, 4.6])
def test_a_mean_conflicts_beyond_so_many_sds_of_what_the_prior_predicts(sds):
    predicted_sd = np.sqrt(3**2 + 40**2 / 100)
    fit = least_squares(np.ones((100, 1)), np.full(100, sds * predicted_sd))
    assert contradicts(fit, units([3.0], 40.0)) == (abs(sds) > 4.5)


def test_weights_from_the_prior_do_not_conflict_but_a_slope_that_noise_hides_does():
    rng = np.random.default_rng(0)
    scale = np.array([0.01, 5, 1])
    for _ in range(50):
        x = rng.normal(size=(200, 3)) + np.array([0, 30, 30])
        reward = x @ rng.normal(0, scale) + rng.normal(0, 100, 200)
        assert not contradicts(least_squares(x, reward), units(scale, 100.0))
    x = rng.normal(size=(200, 3))
    reward = 100 * x[:, 2] + rng.normal(0, 100, 200)
    assert contradicts(least_squares(x, reward), units(scale, 100.0))


def test_an_arm_with_no_rows_does_not_conflict():
    blank = LeastSquares(jnp.zeros((1, 2)), jnp.zeros((1, 2, 3)))
    assert not contradicts(blank, units([1.0, 1.0], 1.0))
