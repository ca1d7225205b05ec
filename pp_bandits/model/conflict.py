"""Notice data that lie far outside the prior."""

import jax.numpy as jnp
from jax import Array, nn

from pp_bandits.internals.programs import kernel
from pp_bandits.model.structure import BetaArms
from pp_bandits.model.target import Target

FAR_SDS = 4.5
FAR_BEYOND_DRAWS = 1.3
DRAWS_FOR_CONFLICTS = 9


def can_conflict(target: Target) -> bool:
    structure = target.structure
    is_known = structure.convex or structure.starts is not None
    return is_known and not target.density.outline.undrawable


@kernel()
def conflicts(target: Target, thetas: Array) -> Array:
    """Whether most posterior draws put some parameter far out in its prior's tail.

    An arm with few rows is then held back by the prior, and may never be tried again.
    """
    structure = target.structure
    if isinstance(structure, BetaArms):
        # A Beta prior is a count of earlier successes, and is judged as such a count would be.
        chance = nn.sigmoid(thetas)
        shapes = jnp.asarray(structure.shapes)
        trials = shapes.sum(0, keepdims=True)
        surprise = jnp.abs(shapes[:1] - trials * chance)
        far = surprise > FAR_SDS * jnp.sqrt(trials * chance * (1 - chance) + 1)
        return (far.sum(0) > len(thetas) // 2).any().astype(jnp.int32)
    centre = structure.prior.centre[None]
    reach = FAR_SDS * structure.prior.sd[None]
    offset = thetas - centre
    if structure.starts is not None:
        # A heavy-tailed prior reaches farther than its rough sd says, as its own draws show.
        bank = jnp.asarray(structure.starts) - centre
        extreme = jnp.where(offset > 0, bank.max(0, keepdims=True), -bank.min(0, keepdims=True))
        reach = jnp.maximum(reach, FAR_BEYOND_DRAWS * extreme)
    far = (jnp.abs(offset) > reach).sum(0) > len(thetas) // 2
    return far.any().astype(jnp.int32)
