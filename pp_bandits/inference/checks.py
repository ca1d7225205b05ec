"""Estimate an approximation's errors without NUTS: by importance sampling, and by a search.

Half of the draws are spread wider than the approximation, or its missing tails would go unseen.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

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


class Effort(NamedTuple):
    draws: int
    searches: int
    """For another mode."""


IN_A_FIT = Effort(draws=2400, searches=16)
IN_A_LOOP = Effort(draws=800, searches=6)
FIT_LIMIT = 0.15
LOOP_LIMIT = 0.25
"""The largest errors that pass, of a mean in sds and of a log sd."""
FEWEST_EFFECTIVE = 0.02
APART_SDS = 3.0
"""Modes nearer than this count as one."""
NEGLIGIBLE_VARIANCE = 0.1
"""As a share of the best mode's: what another may add and be ignored."""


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


class _Moments(NamedTuple):
    """Under some weights, `[1, values]`; and each draw's influence on them, `[draws, values]`."""

    mean: Array
    variance: Array
    influence_on_mean: Array
    influence_on_log_sd: Array

    @classmethod
    def of(cls, values: Array, weights: Array) -> "_Moments":
        mean = (weights * values).sum(0, keepdims=True)
        squares = (jnp.sqrt(weights) * (values - mean)) ** 2
        variance = squares.sum(0, keepdims=True) + 1e-30
        return cls(
            mean=mean,
            variance=variance,
            influence_on_mean=weights * (values - mean),
            influence_on_log_sd=(squares / variance - weights) / 2,
        )


def estimate(
    posterior: Posterior, target: Target, rows: Rows, key: Array, draws: int, searches: int
) -> Errors:
    """Weigh one set of draws to the true posterior and to this one, and compare their moments."""
    assert posterior.log_prob is not None
    plain = posterior.draws(fork(key, 0), draws)
    centre = plain.mean(0, keepdims=True)
    stretch = 1 + 1.5 / math.sqrt(target.size)
    half = draws // 2
    thetas = plain.at[half:].set(centre + stretch * (plain[half:] - centre))

    unstretched = centre + (thetas - centre) / stretch
    log_probs = jax.vmap(posterior.log_prob)(jnp.concatenate([thetas, unstretched]))
    log_narrow, log_wide = log_probs.reshape(2, -1)
    log_proposal = jnp.logaddexp(log_narrow, log_wide - target.size * math.log(stretch))

    def weights_for(log_density: Array) -> Array:
        known = jnp.where(jnp.isnan(log_density), -jnp.inf, log_density)
        return nn.softmax(known - log_proposal)[:, None]

    sites = jax.vmap(target.constrain)(thetas)
    values = jnp.hstack([site.reshape(draws, -1) for site in sites.values()])
    values = jnp.nan_to_num(values - values[:1], posinf=0, neginf=0)
    true_weights = weights_for(log_densities(target.structure, rows, thetas))
    true = _Moments.of(values, true_weights)
    approximate = _Moments.of(values, weights_for(log_narrow))

    # Both sides use the same draws, so most of their noise cancels.
    sd = jnp.sqrt(true.variance)
    shift = (approximate.mean - true.mean) / sd
    log_sd_ratio = jnp.log(approximate.variance / true.variance) / 2
    on_shift = (approximate.influence_on_mean - true.influence_on_mean) / sd
    on_log_sd_ratio = approximate.influence_on_log_sd - true.influence_on_log_sd

    other_mode = jnp.array(False)
    if not (target.structure.convex or target.scales):
        other_mode = _has_other_mode(target, rows, plain, fork(key, 1), searches)
    return Errors(
        size=jnp.abs(jnp.vstack([shift, log_sd_ratio])),
        se=jnp.sqrt((jnp.stack([on_shift, on_log_sd_ratio]) ** 2).sum(1)),
        effective=1 / (true_weights**2).sum() / draws,
        other_mode=other_mode,
    )


def _has_other_mode(target: Target, rows: Rows, draws: Array, key: Array, searches: int) -> Array:
    """Whether the draws miss the best mode, or a second one would add to the variance."""
    optima = modes.search_widely(target.structure, rows, key, searches, tolerance=0.2, max_steps=60)
    log_mass = jax.vmap(lambda each: each.log_determinant())(optima.gaussian) - optima.energy
    log_mass = jnp.where(optima.converged, log_mass, -jnp.inf)
    best = jax.tree.map(lambda each: each[log_mass.argmax()], optima.gaussian)
    distance = (jnp.abs(optima.gaussian.mean[:, 0] - best.mean) / best.sd[None]).max(-1)
    added_variance = jnp.exp(log_mass - log_mass.max()) * distance**2
    misses_best = (jnp.abs(draws.mean(0) - best.centre) > APART_SDS * draws.std(0)).any()
    has_second = ((distance > APART_SDS) & (added_variance > NEGLIGIBLE_VARIANCE)).any()
    return optima.converged.any() & (misses_best | has_second)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class CheckedSample(Sample):
    errors: Errors
