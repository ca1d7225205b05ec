"""Recognise normal arms under a normal-inverse-gamma prior, and read that prior's four numbers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from pp_bandits.core.runtime import precision
from pp_bandits.internals.programs import run_now
from pp_bandits.model.density import Density

N_POINTS = 24


def normal_shapes(density: Density) -> NDArray[Any] | None:
    """Those of `NormalArms`, if the sites are the arms' sds and then their means."""
    n_arms, sites = density.n_arms, density.outline.sites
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
    inverse = np.exp(-2 * log_sd)
    expected = (mean - rewards) * np.sqrt(inverse), mean
    if not np.allclose((residuals, values), expected, 1e-4, 1e-4):
        return None

    # The log prior is -(2 shape + 1) log_sd - (rate + worth (mean - centre)**2 / 2) / sd**2.
    by_sd, by_mean = np.split(slopes.astype(np.float64), 2, 1)
    slope, intercept = _lines(mean, by_mean / inverse)
    with np.errstate(all="ignore"):
        worth, centre = -slope, -intercept / slope
        rest = by_sd - worth * (mean - centre) ** 2 * inverse
        twice_rate, constant = _lines(inverse, rest)
    shapes = np.array([centre, worth, -(constant + 1) / 2, twice_rate / 2])
    fitted = twice_rate * inverse + constant, worth * (centre - mean) * inverse
    holds = np.allclose(rest, fitted[0], 1e-4, 1e-3) and np.allclose(by_mean, fitted[1], 1e-3, 1e-7)
    # A shape over 1 gives each mean a finite variance.
    is_proper = (shapes[1:] > np.array([[0], [1], [0]])).all()
    return shapes.astype(precision()) if holds and is_proper else None


def _lines(x: NDArray[Any], y: NDArray[Any]) -> tuple[Any, Any]:
    """The slope and the intercept of a line through each column."""
    slope = ((x - x.mean(0)) * y).mean(0) / x.var(0)
    return slope, (y - slope * x).mean(0)


@run_now
def _numbers(density: Density, points: Array, rewards: Array) -> tuple[Array, ...]:
    arms = jnp.arange(density.n_arms, dtype=jnp.int32)
    x = jnp.asarray(density.probe[1][: density.n_arms])

    def at(theta: Array, reward: Array) -> tuple[Array, ...]:
        by_arm = (density.each_row(name, theta, x, arms, reward) for name in ("residual", "value"))
        return jax.grad(density.log_prior)(theta), *by_arm

    return jax.vmap(at)(points, rewards)
