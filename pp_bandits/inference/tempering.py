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

    def log_terms(self, points: Array) -> LogTerms:
        """At `points`, `[width, n]`. It reads every row."""
        if self.target.memory:
            earlier = self.target.remembered(replace(self.rows, count=self.first))
            previous = self._log_base(points) + self._log_likelihood(points, earlier)
            return self.log_terms_given(points, previous)
        # The rows before the split are read in long chunks. To fresh particles all rows are new,
        # and there may be many, so those go before it.
        split = jnp.where(self.is_fresh, self.rows.count, self.first)
        before = self._log_likelihood(points, replace(self.rows, count=split))
        after = self._log_likelihood(points, self.rows, split)
        return _checked(
            previous=self._log_base(points) + jnp.where(self.is_fresh, 0, before),
            increment=jnp.where(self.is_fresh, before, after) + self._log_prior_ratio(points),
        )

    def log_terms_given(self, points: Array, previous: Array) -> LogTerms:
        """The same where `previous` is known, so that only the new rows need be read."""
        if self.target.memory:  # Old rows leave or fade too, so the whole posterior is read again.
            prior = self.target.block_log_prior(self.block, points)
            likelihood = self._log_likelihood(points, self.target.remembered(self.rows))
            return _checked(previous=previous, increment=prior + likelihood - previous)
        likelihood = self._log_likelihood(points, self.rows, self.first)
        return _checked(previous=previous, increment=likelihood + self._log_prior_ratio(points))

    def _log_likelihood(self, points: Array, rows: Rows, first: Array | None = None) -> Array:
        return self.target.block_log_likelihood(self.block, points, rows, first)

    def _log_prior_ratio(self, points: Array) -> Array | float:
        """What fresh particles lack of the prior, if they could not be drawn from it."""
        if _can_draw_prior(self.target):
            return 0.0
        return self.target.block_log_prior(self.block, points) - self._log_base(points)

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


def _checked(*, previous: Array, increment: Array) -> LogTerms:
    is_possible = jnp.isfinite(previous + increment)
    return LogTerms(previous=previous, increment=jnp.where(is_possible, increment, IMPOSSIBLE))


def _can_draw_prior(target: Target) -> bool:
    return not target.density.outline.undrawable
