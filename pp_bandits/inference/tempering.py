"""The densities that particles pass through, from one posterior to the next.

For one block, they are `previous(theta) * increment(theta) ** exponent`, as the exponent goes from
0 to 1. The increment is the new rows' likelihood, or in general the ratio of the two posteriors.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target

IMPOSSIBLE = -1e30
"""The log increment where the next posterior has no density. Unlike -inf, it can be scaled by 0."""


class LogTerms(NamedTuple):
    """The logs of the two factors at each particle, both `[n]`."""

    previous: Array
    increment: Array

    @property
    def is_possible(self) -> Array:
        return self.increment > IMPOSSIBLE

    def log_density(self, exponent: Array) -> Array:
        return jnp.where(self.is_possible, self.previous + exponent * self.increment, -jnp.inf)


class Bridge(NamedTuple):
    """From a block's posterior given the rows before `first`, to that given all the rows."""

    target: Target
    block: Array
    rows: Rows
    first: Array
    is_fresh: Array
    """Whether the particles have just come from `draw_start`. Then `first` is 0."""

    def log_terms(self, points: Array, previous: Array | None = None) -> LogTerms:
        """At `points`, `[width, n]`. Give `previous` if it is known, since it reads every row."""
        if previous is None:
            previous = self._log_previous(points)
        increment = self._log_increment(points, previous)
        is_possible = jnp.isfinite(previous + increment)
        return LogTerms(previous=previous, increment=jnp.where(is_possible, increment, IMPOSSIBLE))

    def _log_previous(self, points: Array) -> Array:
        earlier = self.target.remembered(replace(self.rows, count=self.first))
        likelihood = self.target.block_log_likelihood(self.block, points, earlier)
        return self._log_base(points) + likelihood

    def _log_increment(self, points: Array, previous: Array) -> Array:
        target = self.target
        if target.memory:  # Old rows leave or fade too, so the whole posterior is read again.
            remembered = target.remembered(self.rows)
            likelihood = target.block_log_likelihood(self.block, points, remembered)
            return target.block_log_prior(self.block, points) + likelihood - previous
        likelihood = target.block_log_likelihood(self.block, points, self.rows, self.first)
        if _can_draw_prior(target):
            return likelihood
        return likelihood + target.block_log_prior(self.block, points) - self._log_base(points)

    def _log_base(self, points: Array) -> Array:
        """The prior's part in `previous`: for fresh particles, what they were drawn from."""
        prior = self.target.block_log_prior(self.block, points)
        if _can_draw_prior(self.target):
            return prior
        return jnp.where(self.is_fresh, log_start(self.target, self.block, points), prior)


def draw_start(target: Target, key: Array) -> Array:
    """A first `theta`: from the prior, or else from a Gaussian that roughly matches it."""
    if _can_draw_prior(target):
        return target.draw_prior(key)
    rough = jax.tree.map(jnp.asarray, target.structure.prior)
    return rough.centre + rough.sd * jax.random.normal(key, (target.size,))


def log_start(target: Target, block: Array, points: Array) -> Array:
    """The log density of `draw_start` in one block, up to a constant."""
    if _can_draw_prior(target):
        return target.block_log_prior(block, points)
    rough = jax.tree.map(jnp.asarray, target.structure.prior)
    centre = rough.centre[target.blocks][block]
    sd = rough.sd[target.blocks][block]
    return -(((points - centre[:, None]) / sd[:, None]) ** 2).sum(0) / 2


def _can_draw_prior(target: Target) -> bool:
    return not target.density.outline.undrawable
