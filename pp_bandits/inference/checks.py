"""Estimate an approximation's errors without NUTS: by importance sampling, and by a search.

Half of the draws are spread wider than the approximation, or its missing tails would go unseen.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, nn

from pp_bandits.inference import modes
from pp_bandits.inference.base import Sample
from pp_bandits.inference.posterior import Posterior
from pp_bandits.inference.weights import log_densities
from pp_bandits.kernels.random import fork
from pp_bandits.model.rows import Rows
from pp_bandits.model.target import Target

IN_A_FIT, IN_A_LOOP = (2400, 16), (800, 6)
"""How many draws, and how many searches for another mode."""
FIT_LIMIT, LOOP_LIMIT = 0.15, 0.25
FEWEST_EFFECTIVE = 0.02
APART_SDS, NEGLIGIBLE_VARIANCE = 3.0, 0.1


class Errors(NamedTuple):
    """Each latent value's error of the mean in sds, then of the log sd, as `[2, values]`."""

    size: Array
    se: Array
    effective: Array
    """The share of the draws that the weights leave."""
    other_mode: Array

    @property
    def too_large_for_a_fit(self) -> Array:
        """The burden of proof is on the fit."""
        return self._blind | ~(self.size + 2 * self.se < FIT_LIMIT).all()

    @property
    def too_large_for_a_loop(self) -> Array:
        """The burden of proof is on the check, which is made in each of many runs."""
        return self._blind | ~(self.size - 3 * self.se < LOOP_LIMIT).all()

    @property
    def _blind(self) -> Array:
        return self.other_mode | ~(self.effective > FEWEST_EFFECTIVE)

    def in_words(self) -> str:
        if self.other_mode:
            return "the posterior has another mode"
        if not self.effective > FEWEST_EFFECTIVE:
            return "it is too far off for importance sampling to measure"
        shift, width = self.size.max(1)
        return (
            f"means are off by up to about {shift:.2f} sd and sds by {math.expm1(width):.0%} "
            f"(standard error up to {self.se.max():.2f})"
        )


def estimate(
    posterior: Posterior, target: Target, rows: Rows, key: Array, draws: int, searches: int
) -> Errors:
    own = posterior.draws(fork(key, 0), draws)
    centre, spread = own.mean(0, keepdims=True), 1 + 1.5 / math.sqrt(target.size)
    thetas = own.at[draws // 2 :].set(centre + spread * (own[draws // 2 :] - centre))
    both = jnp.concatenate([thetas, centre + (thetas - centre) / spread])
    narrow, wide = jax.vmap(cast(Any, posterior.log_prob))(both).reshape(2, -1)
    proposal = jnp.logaddexp(narrow, wide - target.size * math.log(spread))
    truth = log_densities(target.structure, rows, thetas)
    true_weights, own_weights = (
        nn.softmax(jnp.where(jnp.isnan(each), -jnp.inf, each) - proposal)[:, None]
        for each in (truth, narrow)
    )

    values = jnp.hstack([v.reshape(draws, -1) for v in jax.vmap(target.constrain)(thetas).values()])
    values = jnp.nan_to_num(values - values[:1], posinf=0, neginf=0)

    def moments(weights: Array) -> tuple[Array, ...]:
        """The mean and variance, and each draw's influence on the mean and on the log sd."""
        mean = (weights * values).sum(0, keepdims=True)
        squares = (jnp.sqrt(weights) * (values - mean)) ** 2
        variance = squares.sum(0, keepdims=True) + 1e-30
        return mean, variance, weights * (values - mean), (squares / variance - weights) / 2

    true, ours = moments(true_weights), moments(own_weights)
    sd = jnp.sqrt(true[1])
    # Both sides use the same draws, so most of their noise cancels.
    size = jnp.abs(jnp.vstack([(ours[0] - true[0]) / sd, jnp.log(ours[1] / true[1]) / 2]))
    influence = jnp.stack([(ours[2] - true[2]) / sd, ours[3] - true[3]])
    other_mode = jnp.array(False)
    if not (target.structure.convex or target.scales):
        other_mode = _has_other_mode(target, rows, own, fork(key, 1), searches)
    effective = 1 / (true_weights**2).sum() / draws
    return Errors(size, jnp.sqrt((influence**2).sum(1)), effective, other_mode)


def _has_other_mode(target: Target, rows: Rows, draws: Array, key: Array, searches: int) -> Array:
    """Whether the draws miss the best mode, or a second one would add to the variance."""
    found = modes.search_widely(target.structure, rows, key, searches, tolerance=0.2, max_steps=60)
    mass = jax.vmap(lambda each: each.log_determinant())(found.gaussian) - found.energy
    mass = jnp.where(found.converged, mass, -jnp.inf)
    best = jax.tree.map(lambda each: each[mass.argmax()], found.gaussian)
    apart = jnp.abs(found.gaussian.mean[:, 0] - best.mean) / best.sd[None]
    distance = apart.max(-1)
    added = jnp.exp(mass - mass.max()) * distance**2
    missed = (jnp.abs(draws.mean(0) - best.centre) > APART_SDS * draws.std(0)).any()
    second = ((distance > APART_SDS) & (added > NEGLIGIBLE_VARIANCE)).any()
    return found.converged.any() & (missed | second)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class CheckedSample(Sample):
    errors: Errors
