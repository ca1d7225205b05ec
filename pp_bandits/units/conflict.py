"""Notice rewards that the user's prior rules out, even where the posterior stays near that prior.

A learned noise may be so large that the rows hardly move a narrow prior. So they are held against
what the prior predicts of them (Box 1980).
"""

import jax.numpy as jnp
from jax import Array

from pp_bandits.model.conflict import FAR_SDS
from pp_bandits.units.estimate import Units
from pp_bandits.units.summary import LeastSquares


def contradicts(fits: LeastSquares, units: Units) -> Array:
    """Whether some block's least squares lies far out in its prior predictive distribution."""
    _, width = fits.information.shape
    # Each slope of the reward measures one mixture of the weights, with an error of its own.
    mixtures = jnp.eye(width)[None] + fits.slopes[..., :-1]
    surprise = fits.slopes[..., -1] - (mixtures * units.origin[None, None]).sum(-1)
    prior_sd = jnp.linalg.norm(mixtures * units.scale[:, None], axis=-1)
    error = units.block_noise[:, None] / jnp.sqrt(fits.information)
    return (abs(surprise) > FAR_SDS * jnp.hypot(prior_sd, error)).any()
