"""Recognise a learned hierarchy, whose joint mode says little about its posterior."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pp_bandits.model import sites
from pp_bandits.model.analysis import degree, run_now
from pp_bandits.model.target import Target


@functools.lru_cache(maxsize=32)
def learned_scale(target: Target) -> str | None:
    """The name of a site whose spread is set by another latent site, if there is one."""
    if target.glm or len(target.sites) < 2:
        return None

    def spread(name: str, theta: Array, *data: Array) -> Array:
        prior = sites.base(target.trace(theta, *data)[0][name]["fn"])
        return getattr(prior, "scale", getattr(prior, "scale_tril", jnp.ones(())))

    for site in target.sites:
        if degree(functools.partial(spread, site.name), *target.probe):
            return site.name

    # Non-centred: growing the scale and shrinking its effects leaves the likelihood as it was.
    theta, *data = target.probe
    pairs = list(itertools.permutations(target.sites, 2))
    points = np.tile(theta, (len(pairs), 3, 1))
    for (_, grown, balanced), (scale, effects) in zip(points, pairs, strict=True):
        grown[scale.span] = balanced[scale.span] = theta[scale.span] + math.log(2)
        balanced[effects.span] /= 2
    likelihood = jax.vmap(
        jax.vmap(lambda point: target.log_likelihood(point, *map(jnp.asarray, data)))
    )
    for (same, grown, balanced), (_, effects) in zip(
        run_now(likelihood, points), pairs, strict=True
    ):
        if np.abs(balanced - same).max() < 1e-3 * np.abs(grown - same).max():
            return effects.name
    return None
