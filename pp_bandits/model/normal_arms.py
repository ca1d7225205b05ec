"""Recognise normal arms under a normal-inverse-gamma prior, and read that prior's four numbers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pp_bandits.core.arrays import Floats
from pp_bandits.core.runtime import precision
from pp_bandits.internals.programs import run_now
from pp_bandits.model.density import Density

N_POINTS = 24


def normal_shapes(density: Density) -> Floats | None:
    """Those of `NormalArms`, if the sites are the arms' sds and then their means."""
    n_arms = density.n_arms
    sites = density.outline.sites
    if [site.free_shape for site in sites] != [(n_arms,)] * 2 or not density.has("residual"):
        return None
    reads_x = any(density.entry(name).reads[1] for name in ("residual", "value"))
    if reads_x or density.program.results["terms"]:
        return None
    generator = np.random.RandomState(2)
    log_sd, rewards = generator.uniform(-2, 2, (2, N_POINTS, n_arms))
    mean = generator.normal(0, 5, log_sd.shape)
    points = np.hstack([log_sd, mean]).astype(precision())
    slopes, residuals, values = _numbers(density, points, rewards.astype(precision()))
    inverse_variance = np.exp(-2 * log_sd)
    expected = (mean - rewards) * np.sqrt(inverse_variance), mean
    if not np.allclose((residuals, values), expected, rtol=1e-4, atol=1e-4):
        return None
    return _shapes_from_slopes(mean, inverse_variance, slopes)


def _shapes_from_slopes(mean: Floats, inverse_variance: Floats, slopes: Floats) -> Floats | None:
    """Fit the four numbers to the log prior's slopes, and check that they give those back.

    The log prior is -(2 shape + 1) log_sd - (rate + worth (mean - centre)**2 / 2) / sd**2.
    """
    by_sd, by_mean = np.split(slopes.astype(np.float64), 2, 1)
    slope, intercept = _lines(mean, by_mean / inverse_variance)
    with np.errstate(all="ignore"):
        worth = -slope
        centre = -intercept / slope
        rest = by_sd - worth * (mean - centre) ** 2 * inverse_variance
        twice_rate, constant = _lines(inverse_variance, rest)
    shape = -(constant + 1) / 2
    rate = twice_rate / 2

    fits_sds = np.allclose(rest, twice_rate * inverse_variance + constant, rtol=1e-4, atol=1e-3)
    fitted_by_mean = worth * (centre - mean) * inverse_variance
    fits_means = np.allclose(by_mean, fitted_by_mean, rtol=1e-3, atol=1e-7)
    # A shape over 1 gives each mean a finite variance.
    is_proper = ((worth > 0) & (shape > 1) & (rate > 0)).all()
    if not (fits_sds and fits_means and is_proper):
        return None
    return np.array([centre, worth, shape, rate]).astype(precision())


def _lines(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """The slope and the intercept of a line through each column."""
    slope = ((x - x.mean(0)) * y).mean(0) / x.var(0)
    return slope, (y - slope * x).mean(0)


@run_now
def _numbers(density: Density, points: Array, rewards: Array) -> tuple[Array, ...]:
    arms = jnp.arange(density.n_arms, dtype=jnp.int32)
    x = jnp.asarray(density.probe.x[: density.n_arms])

    def at(theta: Array, reward: Array) -> tuple[Array, ...]:
        slopes = jax.grad(density.log_prior)(theta)
        residuals = density.each_row("residual", theta, x, arms, reward)
        values = density.each_row("value", theta, x, arms, reward)
        return slopes, residuals, values

    return jax.vmap(at)(points, rewards)
