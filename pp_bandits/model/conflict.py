"""Notice data that lie far outside the prior."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from pp_bandits.model.target import Target

FAR_SDS, FAR_BEYOND_DRAWS = 4, 1.3


def can_conflict(target: Target) -> bool:
    return bool(_nuisance(target).any())


def conflicts(target: Target, thetas: Array) -> Array:
    """Whether posterior draws put a parameter that values no arm far out in its prior's tail.

    Such a parameter, like a learned noise, has then soaked up what the others could not reach, and
    the arms are barely learned. Where the arms' own parameters move far, nothing is lost.
    """
    prior, starts = target.structure.prior, jnp.asarray(target.structure.starts)
    centre = prior.mean[0]
    offset = jnp.median(thetas, 0) - centre
    extreme = jnp.where(offset > 0, starts.max(0) - centre, centre - starts.min(0))
    far = jnp.abs(offset) > jnp.maximum(FAR_SDS * prior.sd, FAR_BEYOND_DRAWS * extreme)
    return (far & _nuisance(target)).any().astype(jnp.int32)


def _nuisance(target: Target) -> np.ndarray:
    mask = np.zeros(target.size, bool)
    if target.structure.starts is not None and not target.density.outline.undrawable:
        valued = target.density.sites_read_by("value")
        for site in target.sites:
            mask[site.span] = site.name not in valued
    return mask
