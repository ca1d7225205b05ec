"""How many independent draws a stretch of a chain is worth.

Ranks, thresholds and `p_best` are all chances, so draws are counted by how well they fix one: that
a coordinate, or its distance from the centre, is below a quantile. The worst coordinate decides.
"""

import functools
import math
from typing import NamedTuple, TypeVar, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy import special

from pp_bandits.inference.posteriors import Particles

FEW_DRAWS = 100
MEMORY = 500
"""In draws. Older ones were of a posterior that has since changed."""
CORRELATIONS = np.linspace(0, 0.9999, 64)
SIMULATED_DRAWS = 40_000
TINY = 1e-30
Series = TypeVar("Series", Array, NDArray[np.float64])


class Correlated(Particles):
    """A chain's draws, which are worth `worth` independent ones at most."""

    def __init__(self, thetas: Array, worth: Array) -> None:
        super().__init__(thetas)
        self._worth = worth

    @property
    def effective_draws(self) -> Array:
        return jnp.minimum(super().effective_draws, self._worth)


class Jumps(NamedTuple):
    """A chain's jumps beside its spread, over its recent stretches.

    A dozen draws say little about their own correlation, so the evidence is kept from refit to
    refit. The chain is read as an autoregression of order 1, through von Neumann's ratio.
    """

    share: Array
    """Half the mean squared jump, over that plus the variance: about 0.5 for independent draws.
    It is `[2, size]`, for the coordinates and for their distances from the mean."""
    seen: Array
    """The number of draws behind it."""

    @classmethod
    def none(cls, size: int) -> "Jumps":
        return cls(share=jnp.full((2, size), 0.5, float), seen=jnp.zeros(()))

    def after(self, positions: Array) -> "Jumps":
        centred = positions - positions.mean(0, keepdims=True)
        share = _share(jnp.stack([centred, abs(centred)], 1))
        seen = self.seen * math.exp(-len(positions) / MEMORY) + len(positions)
        return Jumps(self.share + (share - self.share) * len(positions) / seen, seen)

    def worth(self, length: int, draws: int, doubt: float = 0) -> Array:
        """Of so many `draws`, from stretches of this `length`, plus `doubt` standard errors."""
        ratio = self.share / (1 - self.share)
        error = 1 / jnp.sqrt(jnp.maximum(self.seen, 1))
        # The least of many noisy ratios is too low by about this factor.
        luck = jnp.exp(math.sqrt(2 * math.log(self.share.size)) * error)
        least = jnp.minimum(ratio.mean(1).min(), ratio.min() * luck) * jnp.exp(doubt * error)
        return jnp.interp(least, _ratios(length)[::-1], _worths(draws)[::-1])


@functools.cache
def _ratios(length: int) -> NDArray[np.float64]:
    """The odds of the mean `share` at each of `CORRELATIONS`. Short stretches have no formula."""
    noise = np.random.default_rng(0).normal(size=(length, SIMULATED_DRAWS // length + 1, 1))
    steps = [noise[0] * np.ones_like(CORRELATIONS)]
    for each in noise[1:]:
        steps.append(CORRELATIONS * steps[-1] + np.sqrt(1 - CORRELATIONS**2) * each)
    share = _share(np.stack(steps)).mean(0)
    return np.asarray(np.minimum.accumulate(share / (1 - share)))


def _share(series: Series) -> Series:
    jump = ((series[1:] - series[:-1]) ** 2).mean(0) / 2
    # A series that never moves gets 0.
    return cast(Series, jump / (jump + series.var(0, ddof=1) + TINY))


def _worths(draws: int) -> NDArray[np.float64]:
    """At each of `CORRELATIONS`: what so many draws are worth."""
    # Few draws are read only for intervals, which hang on a tail. The median is the worst case.
    chance = 0.05 if draws < FEW_DRAWS else 0.5
    lags = np.arange(1, draws)
    of_events = _event_correlations(np.power.outer(CORRELATIONS, lags), chance)
    return np.asarray(draws / (1 + 2 * of_events @ (1 - lags / draws)))


def _event_correlations(correlations: NDArray[np.float64], chance: float) -> NDArray[np.float64]:
    """Between the events that each of two correlated normals lies below this quantile."""
    angles = np.linspace(0, np.pi / 2, 200)
    # The slope of their joint chance in the angle whose sine is the correlation, up to a factor.
    slopes = np.exp(-(special.ndtri(chance) ** 2) / (1 + np.sin(angles)))
    covariances = np.append(0, np.cumsum(slopes[1:] + slopes[:-1]))
    return np.asarray(np.interp(np.arcsin(correlations), angles, covariances / covariances[-1]))


def worth_of_long(positions: Array) -> Array:
    """Of a stretch that is long enough to show every lag, by Geyer's initial positive sequence."""
    n = len(positions)
    centred = positions - jnp.median(positions, 0, keepdims=True)
    beyond = abs(centred) - jnp.median(abs(centred), 0, keepdims=True)
    events = (jnp.hstack([centred, beyond]) > 0).astype(float)
    spectrum = jnp.fft.rfft(events - events.mean(0, keepdims=True), 2 * n, axis=0)
    covariances = jnp.fft.irfft(abs(spectrum) ** 2, axis=0)[: n - n % 2]
    correlations = jnp.where(covariances[:1] > 0, covariances / covariances[:1], 1)
    pairs = correlations[::2] + correlations[1::2]
    is_initial = (pairs <= 0).cumsum(0) == 0
    time = 2 * jnp.where(is_initial, pairs, 0).sum(0) - 1
    return n / time.max().clip(1, n)
