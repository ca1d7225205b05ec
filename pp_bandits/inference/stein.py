"""Whether a chain's draws follow the density that it ran on, by Stein's identity.

Under the density, each coordinate's score has mean 0, and its product with the distance from any
fixed centre has mean -1. This sees a kernel that is right on easy densities but not on this one.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pp_bandits.model.derivatives import LogDensity

MEMORY = 2000
"""In draws."""
SHORTEST_BATCH, MOST_BATCHES, FEWEST_BATCHES = 12, 32, 16
TOLERANCE, STANDARD_ERRORS = 0.1, 4.5
"""The tolerance is in sds of a term: a mean that is 0.1 sd off, or an sd that is 7% off."""


class Residuals(NamedTuple):
    """Sums over batches of draws, `[2, size]`, of the two terms whose mean should be 0."""

    batches: Array
    means: Array
    squared_means: Array
    mean_squares: Array

    @classmethod
    def none(cls, size: int) -> "Residuals":
        zeros = jnp.zeros((2, size))
        return cls(jnp.zeros(()), zeros, zeros, zeros)

    @classmethod
    def of(cls, log_density: LogDensity, positions: Array, centre: Array) -> "Residuals":
        """The centre must owe little to these positions, unless they are many."""

        def terms_at(position: Array) -> Array:
            score = jax.grad(log_density)(position)
            return jnp.stack([score, 1 + score * (position - centre)])

        batches = min(max(len(positions) // SHORTEST_BATCH, 1), MOST_BATCHES)
        terms = lax.map(terms_at, positions[len(positions) % batches :])
        terms = terms.reshape(batches, -1, *terms.shape[1:])
        means = terms.mean(1)
        return cls(
            batches=jnp.full((), batches, float),
            means=means.sum(0),
            squared_means=(means**2).sum(0),
            mean_squares=(terms**2).mean(1).sum(0),
        )

    def then(self, later: "Residuals", draws: int) -> "Residuals":
        """With those of so many later draws. One that overflowed must not blind the check."""
        kept = math.exp(-draws / MEMORY)
        is_finite = jnp.isfinite(later.mean_squares).all()
        both: Residuals = jax.tree.map(
            lambda old, new: jnp.where(is_finite, kept * old + new, old), self, later
        )
        return both

    def show_bias(self) -> Array:
        mean = self.means / self.batches
        error = jnp.sqrt((self.squared_means / self.batches - mean**2).clip(0) / (self.batches - 1))
        allowed = TOLERANCE * jnp.sqrt(self.mean_squares / self.batches) + STANDARD_ERRORS * error
        return (self.batches >= FEWEST_BATCHES) & (abs(mean) > allowed).any()
