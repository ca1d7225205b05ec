"""Coordinates for a non-centred hierarchy, in which SMC's proposals need only one shape.

Where rows see only `scale * effect`, an effect with many rows lies on a thin, curved ridge.
Centring it, by multiplying it by the scale, straightens the ridge, but makes a funnel where the
scale is small. So each effect is multiplied by `sqrt(1 + information * scale**2)`, which is how far
its rows narrow its prior at that scale. Points are `[width, n]`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pp_bandits.kernels.linalg import matmul
from pp_bandits.model.hierarchy import LearnedScale
from pp_bandits.model.target import Target

LEAST_VARIANCE_LEFT = 1e-6


def can_centre(target: Target, learned: LearnedScale) -> bool:
    """Whether it is one number, which multiplies its effects and is no other scale's effect."""
    (scale,) = (site.span for site in target.sites if site.name == learned.scale)
    is_an_effect = any(other.effects == learned.scale for other in target.scales)
    return scale.stop - scale.start == 1 and not (learned.is_centred or is_an_effect)


def scale_powers(target: Target) -> Array | None:
    """The matrix that takes a point to the log of each effect's scale, if any can be centred."""
    spans = {site.name: site.span for site in target.sites}
    scales = [learned for learned in target.scales if can_centre(target, learned)]
    if not scales:
        return None
    powers = np.zeros((target.size, target.size))
    for learned in scales:
        powers[spans[learned.effects], spans[learned.scale]] = -learned.power
    return jnp.asarray(powers, float)


def fully_centred(powers: Array, points: Array) -> Array:
    return points * jnp.exp(matmul(powers, points))


class Centring(NamedTuple):
    powers: Array
    information: Array
    """What the rows say of each centred effect, as a precision. It is 0 for other coordinates."""

    @classmethod
    def fitted(cls, target: Target, powers: Array, points: Array, variances: Array) -> "Centring":
        """`variances` are those of the fully centred points, each given all the others."""
        squared_scale = jnp.exp(2 * matmul(powers, points)).mean(1)
        without_rows = jnp.asarray(target.structure.prior.sd) ** 2 * squared_scale
        left = (variances / without_rows).clip(LEAST_VARIANCE_LEFT, 1)
        information = (1 / left - 1) / squared_scale
        return cls(powers, jnp.where(powers.any(1) & jnp.isfinite(information), information, 0))

    def apply(self, points: Array) -> Array:
        return points * jnp.exp(self._log_factors(points))

    def undo(self, centred: Array) -> Array:
        return centred * jnp.exp(-self._log_factors(centred))

    def log_jacobian(self, points: Array) -> Array:
        return self._log_factors(points).sum(0)

    def _log_factors(self, points: Array) -> Array:
        log_squared_scale = 2 * matmul(self.powers, points)
        return jnp.logaddexp(0, jnp.log(self.information)[:, None] + log_squared_scale) / 2
